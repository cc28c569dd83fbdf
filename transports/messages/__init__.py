"""Whole messages over any URL, for a server with its own loop."""
