"""The native table and its settings. The public names are exported by `stepwire` itself."""
