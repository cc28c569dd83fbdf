"""The format of the write-ahead log, and the data directory that holds it."""
