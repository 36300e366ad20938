"""Validation, its scores and its predictions."""
