"""The CUDA side of tenferro-jax."""

from tenferro_jax._runtime.compiler import cache_info

__all__ = ["cache_info"]
