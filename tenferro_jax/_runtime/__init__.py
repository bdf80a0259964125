"""Compiling kernels, caching them, and turning a plan into XLA custom calls."""
