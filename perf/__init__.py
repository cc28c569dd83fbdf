"""Benchmarks: stepwire beside its fastest peers. See docs/performance.md."""
