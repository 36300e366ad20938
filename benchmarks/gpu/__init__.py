"""The GPU tests and the GPU benchmark, in parts. `python -m benchmarks.gpu --help` lists them."""
