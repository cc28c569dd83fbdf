"""The modules that read tables, and what stands in for their weights."""
