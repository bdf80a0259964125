"""A user's kernel, which reads its input backwards so that any overlap shows."""

from typing import Any

import numpy as np

import tenferro_jax as tj
from fuzz.call import Call, Draw, Operand

_SOURCE = """
template <class T>
__global__ void mirror(const T* x, T* sum, T* twice, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  if (sum) sum[i] += x[n - 1 - i];
  if (twice) twice[i] = 2 * x[n - 1 - i];
}"""


def users_kernel(draw: Draw, dtype: str) -> Call:
    dtype = np.finfo(dtype).dtype.name
    kernel = tj.cuda.Kernel(_SOURCE, f"mirror<{'float' if dtype == 'float32' else 'double'}>")
    (size,) = shape = draw.shape(1, 1)
    updates, creates = draw.choice([(True, False), (False, True), (True, True)])
    method = draw.choice(["sequential", "sequential_unrolled"])

    def run(x: Any, y: Any = None) -> tuple[Any, ...]:
        written = tj.cuda.InOut(y) if updates else None, tj.cuda.Out.like(x) if creates else None
        results = kernel(x, *written, size, grid=-(-size // 256), block=256, vmap_method=method)
        return results if updates and creates else (results,)

    def expected(x: Any, y: Any = 0) -> tuple[Any, ...]:
        return (y + x[::-1],) * updates + (2 * x[::-1],) * creates

    operands = (Operand(shape, dtype),) * (1 + updates)
    text = f"cuda.Kernel {updates=} {creates=} {method}"
    return Call(text, operands, run, expected, differentiable=False)
