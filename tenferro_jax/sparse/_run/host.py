"""Steps in NumPy, for concrete tensors on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tenferro_jax._ops.linalg.conventions import (
    adjoint,
    hermitian_part,
    scale_of,
    with_positive_diagonal,
    with_signs_fixed,
)
from tenferro_jax._plan.linalg.problem import Kind, Stack
from tenferro_jax._plan.tuning import SparseModel
from tenferro_jax._scalar import real_dtype
from tenferro_jax.sparse._plan.steps import (
    BlockStep,
    Copy,
    Decompose,
    Entrywise,
    InnerProduct,
    Multiply,
    Norm,
    Ones,
    Recipe,
)
from tenferro_jax.sparse._run.elementwise import FUNCTIONS
from tenferro_jax.sparse._run.host_copy import HostCopy
from tenferro_jax.sparse._run.runner import StepByStep
from tenferro_jax.sparse._run.values import InNumPy, Values

_REUSED_BYTES = 30 << 20


class HostRunner:
    # Each product is a call from Python, so small blocks are fused sooner than on a GPU.
    model = SparseModel(
        launch=1e-5, moved_element=4e-9, job=4e-6, multiply_add=1e-10, tile=(1, 1, 1), is_eager=True
    )
    wrap = InNumPy

    def take(self, values: Values) -> np.ndarray:
        return values.for_numpy()

    def compile(self, recipe: Recipe, dtypes: Sequence[np.dtype]) -> StepByStep:
        # Once glibc has seen so large a block freed, it reuses smaller ones rather than unmap them.
        np.empty(_REUSED_BYTES, np.uint8)
        return _Quietly(recipe, _function_for)


class _Quietly(StepByStep):
    """JAX does not warn of infinities and NaN."""

    __call__ = np.errstate(all="ignore")(StepByStep.__call__)


def _function_for(step: BlockStep) -> Callable[..., list[np.ndarray]]:
    if isinstance(step, Copy):
        return partial(HostCopy.run, HostCopy(step.moves, step.size))
    return partial(_BY_TYPE[type(step)], step)


def _multiply(step: Multiply, lhs: np.ndarray, rhs: np.ndarray) -> list[np.ndarray]:
    dtype = np.result_type(lhs, rhs)
    lhs, rhs, result = np.asarray(lhs, dtype), np.asarray(rhs, dtype), np.empty(step.size, dtype)
    (lhs_flipped, rhs_flipped), written = step.transposed, -1
    batches = [()] * step.sides.shape[1] if step.batches is None else step.batches[:, None].tolist()
    places = (step.offsets * dtype.itemsize).tolist()
    signs = [False] * len(batches) if step.negated is None else step.negated.tolist()
    jobs = zip(batches, signs, *step.sides.tolist(), *places, strict=True)
    for batch, is_negated, m, n, k, a, b, c in jobs:
        left = np.ndarray((*batch, k, m) if lhs_flipped else (*batch, m, k), dtype, lhs, a)
        right = np.ndarray((*batch, n, k) if rhs_flipped else (*batch, k, n), dtype, rhs, b)
        left, right = left.mT if lhs_flipped else left, right.mT if rhs_flipped else right
        target = np.ndarray((*batch, m, n), dtype, result, c)
        if c == written:
            (np.subtract if is_negated else np.add)(target, left @ right, target)
        elif target.size:
            np.matmul(left, right, target)
            written = c
            if is_negated:
                np.negative(target, target)
    return [result]


def _ones(step: Ones, like: np.ndarray) -> list[np.ndarray]:
    return [np.ones(step.size, real_dtype(like.dtype))]


def _map(step: Entrywise, *operands: np.ndarray) -> list[np.ndarray]:
    result = FUNCTIONS[step.function](*operands)
    dtype = step.dtype or result.dtype
    return [np.ascontiguousarray(result if dtype.kind == "c" else result.real, dtype)]


def _dot(step: InnerProduct, first: np.ndarray, second: np.ndarray) -> list[np.ndarray]:
    return [np.vdot(first, second).reshape(1)]


def _norm(step: Norm, x: np.ndarray) -> list[np.ndarray]:
    return [np.reshape(length_of(x), 1)]


def length_of(x: Any) -> Any:
    """Where the squares may have overflowed or underflowed, it scales them and sums again."""
    info = np.finfo(x.dtype)
    if info.tiny < (square := np.vdot(x, x).real) * info.eps**2 < np.inf:
        return np.sqrt(square)
    scale = scale_of(x, 0)[0]
    return scale * np.linalg.norm(x / scale)


def _decompose(step: Decompose, x: np.ndarray) -> list[np.ndarray]:
    pieces = np.split(x, np.cumsum([m * n for m, n in step.shapes])[:-1])
    factors = map(partial(_factors, step.kind), map(np.reshape, pieces, step.shapes))
    return [np.concatenate(each, axis=None) for each in zip(*factors, strict=True)]


def _factors(kind: Kind, a: Any) -> Sequence[Any]:
    if not np.isfinite(a).all():
        types = Stack(kind, 1, a.shape[0], a.shape[1], a.dtype).factor_types()
        return [np.full(shape, np.nan, dtype) for shape, dtype in types]
    linalg: Any = np.linalg  # the helpers are annotated for JAX
    if kind == "qr":
        return with_positive_diagonal(*linalg.qr(a))
    if kind == "eigh":
        w, v = linalg.eigh(hermitian_part(a))
        return w, with_signs_fixed(v, adjoint(v))[0]
    u, s, vh = linalg.svd(a, full_matrices=False)
    u, vh = with_signs_fixed(u, vh)
    return u, abs(s), vh


_BY_TYPE: dict[type[BlockStep], Callable[..., list[np.ndarray]]] = {
    Multiply: _multiply,
    Ones: _ones,
    Entrywise: _map,
    InnerProduct: _dot,
    Norm: _norm,
    Decompose: _decompose,
}
