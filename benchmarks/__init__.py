"""Times tenferro-jax, XLA and PyTorch side by side. Run `python -m benchmarks --help`."""
