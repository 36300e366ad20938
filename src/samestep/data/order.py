"""The path by which the tests of stored runs import the data order. Nothing else may use it."""

from samestep.loading.order import Order

__all__ = ["Order"]
