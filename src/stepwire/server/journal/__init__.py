"""Keeps a shard's changes, and gives them back to it after a restart."""
