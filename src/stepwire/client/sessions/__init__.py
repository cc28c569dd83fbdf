"""A rank's session, with a module for each mode."""
