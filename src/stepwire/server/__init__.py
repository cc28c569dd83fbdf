"""The parameter server. Its public names are exported by `stepwire` itself."""
