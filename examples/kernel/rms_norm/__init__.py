"""An example kernel: RMS normalisation with a gradient, under `jax.jit`."""

from functools import partial
from importlib.resources import files
from math import prod

import jax

import tenferro_jax as tj

EPSILON = 1e-6

_SOURCE = (files(__name__) / "kernels.cu").read_text()
_forward, _backward = tj.cuda.Kernel(_SOURCE, "forward"), tj.cuda.Kernel(_SOURCE, "backward")


def _by_rows(kernel: tj.cuda.Kernel, block: int, x: jax.Array, *others: jax.Array) -> jax.Array:
    if block % 32:
        raise ValueError(f"rms_norm: block must be a multiple of 32, got {block}")
    arguments = x, *others, tj.cuda.Out.like(x), x.shape[-1], EPSILON
    rows = tj.cuda.PerBatch(prod(x.shape[:-1]))
    return kernel(*arguments, grid=rows, block=block, vmap_method="broadcast_all")


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def rms_norm(x: jax.Array, block: int = 128) -> jax.Array:
    """Divides each row of a float32 array by its root mean square."""
    return _by_rows(_forward, block, x)


rms_norm.defvjp(
    lambda x, block: (rms_norm(x, block), x),
    lambda block, x, dy: (_by_rows(_backward, block, x, dy),),
)
