"""Validation: the pass over a dataset, and the files that are written from it."""
