"""The adapter for transports that are written in Python."""
