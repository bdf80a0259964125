"""Decompositions and functions of matrices, in stacks of equal ones or lists of unequal ones."""

from tenferro_jax._ops.linalg.functions import (
    eigh,
    eigvalsh,
    grouped_eigh,
    grouped_qr,
    grouped_svd,
    hermitian_function,
    polar,
    qr,
    svd,
    svdvals,
)

__all__ = [
    "eigh",
    "eigvalsh",
    "grouped_eigh",
    "grouped_qr",
    "grouped_svd",
    "hermitian_function",
    "polar",
    "qr",
    "svd",
    "svdvals",
]
