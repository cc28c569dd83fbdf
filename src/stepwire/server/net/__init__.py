"""The loop, its connections, and the dispatch of their frames. Nothing here knows a table."""
