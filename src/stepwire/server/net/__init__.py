"""The server's loop, its connections, and the dispatch of their frames."""
