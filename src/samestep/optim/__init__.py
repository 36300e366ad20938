"""Optimisers, their learning rates, and what surrounds an update."""
