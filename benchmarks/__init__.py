"""Measures samestep beside its peers: `python -m benchmarks`, and `python -m benchmarks.gpu`."""

from benchmarks import simulation

# This is the first of our code that a spawned child runs, and the last before it imports torch.
simulation.follow_parent()
