"""Saves and restores a job: its dense state, its tables, and the directory that has them."""
