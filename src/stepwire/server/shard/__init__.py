"""A shard's tables and sessions, and the only code that changes them."""
