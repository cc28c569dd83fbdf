"""The files of `stepwire export` and `stepwire import`, as docs/guides/exports.md gives them."""
