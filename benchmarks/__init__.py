"""Measures samestep beside its peers. `python -m benchmarks --help` lists the measures."""
