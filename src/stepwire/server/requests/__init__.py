"""The control operations: every request that is off the data path."""
