"""Requests to the shards: channels, routing, and the one loop that reconnects and retries."""
