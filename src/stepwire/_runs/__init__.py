"""Which run owns a table, and how a run gets its tables: by an upload, or from a checkpoint."""
