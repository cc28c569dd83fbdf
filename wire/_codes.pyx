"""Error codes and frame operations. Both are declared in _codes.pxd."""
