"""Reads tables while they are trained, and installs others in their place."""
