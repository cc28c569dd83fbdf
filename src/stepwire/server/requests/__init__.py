"""Each operation decodes its request, reads the shard or has it apply a change, and replies."""
