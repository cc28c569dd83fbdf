"""The checkpoint format: a manifest, and parts that are safetensors files."""
