"""Read-only copies: of a leader's shard, or of a checkpoint."""
