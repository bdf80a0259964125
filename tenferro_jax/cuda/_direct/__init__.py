"""Our kernels, launched straight on XLA's stream with no XLA program round them."""
