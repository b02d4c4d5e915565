"""The benchmark suite. `python -m bench` runs it; docs/benchmarking.md describes it."""
