"""Benchmarks: stepwire beside its fastest peers. See docs/reference/performance.md."""
