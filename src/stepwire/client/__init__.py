"""The client. Its public names are exported by `stepwire` itself."""
