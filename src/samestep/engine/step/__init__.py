"""One training step, eager or as a CUDA graph."""
