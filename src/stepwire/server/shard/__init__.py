"""The tables that a server holds, on the data path."""
