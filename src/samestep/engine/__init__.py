"""The training loop, the step, and evaluation."""
