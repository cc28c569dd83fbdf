"""The optimizer, its session and its checkpoints."""
