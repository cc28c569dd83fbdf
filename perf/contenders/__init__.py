"""Each module runs one system on one workload, checks its table, and prints the step times."""
