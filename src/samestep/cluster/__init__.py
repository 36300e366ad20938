"""Several processes: finding each other, working together, and ending together."""
