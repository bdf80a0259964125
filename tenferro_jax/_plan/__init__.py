"""Pure functions from shapes to frozen plans and their cost. No JAX, no CUDA."""
