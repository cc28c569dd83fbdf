"""The files of `stepwire export` and `stepwire import`, as docs/exports.md gives them."""
