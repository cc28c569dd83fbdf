"""Brings the shards of a session's tables back to one step."""
