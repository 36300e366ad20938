"""Optimisers, their rates, and what surrounds an update."""
