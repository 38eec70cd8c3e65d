"""Benchmarks: `python -m perf` races cyops against its peers, `python -m perf.scaling` alone."""
