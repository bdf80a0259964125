"""Speeding up programs that were not written for this package."""

from tenferro_jax._interop.accelerate import accelerate
from tenferro_jax._interop.libraries import autoray_backend, name_the_backend

__all__ = ["accelerate", "autoray_backend"]

name_the_backend()
