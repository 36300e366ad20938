"""From a step number to its batch: the order of the samples, their seeds, and the data workers."""
