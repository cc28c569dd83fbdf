"""The store interface, its settings and its adapters. `stepwire` exports the public names."""
