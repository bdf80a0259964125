"""Krylov solvers for linear maps on arrays and on block tensors."""

from tenferro_jax.krylov._solvers import Eigenpair, Exponential, eigs, eigsh, expm_multiply

__all__ = ["Eigenpair", "Exponential", "eigs", "eigsh", "expm_multiply"]
