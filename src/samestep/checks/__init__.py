"""The examinations of `samestep check`."""
