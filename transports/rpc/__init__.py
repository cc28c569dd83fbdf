"""tcp://HOST:PORT, the RPC transport."""
