"""The checks behind `stepwire doctor`. Nothing here is public."""
