"""Where samestep 0.1 had `Order`. Nothing in the package imports it from here."""

from samestep.loading.order import Order

__all__ = ["Order"]
