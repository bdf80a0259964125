"""Many matrix products of unequal sizes in one launch."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from tenferro_jax._ops.core.arguments import check_dtype, numeric, weak_if_promoted_so
from tenferro_jax._ops.core.precision import compute_type
from tenferro_jax._ops.core.scaling import Scaling, conjugation
from tenferro_jax._ops.grouped.primitive import bind_grouped
from tenferro_jax._ops.indexing.structural import cast
from tenferro_jax._plan.grouped.jobs import LONGEST_SIDE, Jobs
from tenferro_jax._plan.problem import OUT
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax._plan.tables import LARGEST_OFFSET


class GemmJob(NamedTuple):
    """The product of an m by k block and a k by n block. Offsets count elements."""

    m: int
    n: int
    k: int
    lhs_offset: int
    rhs_offset: int
    out_offset: int


def grouped_gemm(
    lhs: ArrayLike,
    rhs: ArrayLike,
    jobs: Iterable[GemmJob] | np.ndarray,
    *,
    out_size: int | None = None,
    conj: tuple[bool, bool] = (False, False),
    alpha: ArrayLike = 1,
    beta: ArrayLike | None = None,
    into: ArrayLike | None = None,
    precision: PrecisionLike = None,
) -> jax.Array:
    """Multiplies packed row-major blocks of two flat buffers into a third.

    Each output block becomes `alpha` times the sum of its jobs' products, plus `beta * into`. What
    no job writes is `beta * into`, or zero. Input blocks may overlap; output blocks must be the
    same or apart.

    Args:
        jobs: `GemmJob`s, or a NumPy array with a row of the same six integers for each.
        out_size: by default that of `into`, or else just enough for the jobs.
        conj, alpha, beta, into: as in `contract`.
        precision: as in `contract`, but TF32 is never used.
    """
    op = "grouped_gemm"
    compute_type(op, precision)
    operands = {"lhs": numeric(op, "lhs", lhs, "fc"), "rhs": numeric(op, "rhs", rhs, "fc")}
    scaling = Scaling(op, operands, alpha, beta, into)
    check_dtype(op, "the result", scaling.dtype, "fc")
    arrays = scaling.arrays
    for name in ("lhs", "rhs", "into"):
        if name in arrays and arrays[name].ndim != 1:
            raise ValueError(
                f"{op}: {name} must be a flat buffer, got shape {arrays[name].shape}. "
                "Flatten it with reshape(-1)."
            )

    table = _job_table(op, jobs)
    ends = table.offsets + table.block_sizes
    if out_size is None:
        out_size = arrays["into"].size if "into" in arrays else int(ends[OUT].max(initial=0))
    elif not isinstance(out_size, int | np.integer):
        raise TypeError(f"{op}: out_size must be a static integer, got {out_size!r}")
    elif out_size < 0:
        raise ValueError(f"{op}: out_size must not be negative, got {out_size}")
    shape = (int(out_size),)
    rest = scaling.operands(shape)
    sizes = {"lhs": arrays["lhs"].size, "rhs": arrays["rhs"].size, "the result": shape[0]}
    _check_places(op, table, ends, sizes)
    (result,) = bind_grouped(
        [arrays["lhs"]],
        [arrays["rhs"]],
        *rest,
        jobs=table,
        shapes=[shape],
        dtype=scaling.dtype,
        conj=conjugation(op, conj),
    )
    return weak_if_promoted_so(result, scaling.given)


def grouped_matmul(
    lhs_blocks: Iterable[ArrayLike], rhs_blocks: Iterable[ArrayLike]
) -> list[jax.Array]:
    """`[a @ b for a, b in zip(lhs_blocks, rhs_blocks)]` for matrices, which are read in place.

    All results have one dtype: that to which all the blocks promote.
    """
    op = "grouped_matmul"
    lhs = matrix_list(op, "lhs_blocks", lhs_blocks)
    rhs = matrix_list(op, "rhs_blocks", rhs_blocks)
    if len(lhs) != len(rhs):
        raise ValueError(
            f"{op}: rhs_blocks must hold {len(lhs)} matrices as lhs_blocks does, got {len(rhs)}"
        )
    if not lhs:
        return []
    for i, (a, b) in enumerate(zip(lhs, rhs, strict=True)):
        if a.shape[1] != b.shape[0]:
            raise ValueError(
                f"{op}: rhs_blocks[{i}] must have {a.shape[1]} rows to match lhs_blocks[{i}] of "
                f"shape {a.shape}, got shape {b.shape}"
            )
    shapes = [(a.shape[0], b.shape[1]) for a, b in zip(lhs, rhs, strict=True)]
    sides = *np.transpose(shapes), [a.shape[1] for a in lhs]
    jobs = Jobs.of(sides, (0, 0, 0), np.arange(len(lhs)))
    return bind_grouped(lhs, rhs, jobs=jobs, shapes=shapes, dtype=jnp.result_type(lhs[0], rhs[0]))


def matrix_list(op: str, name: str, blocks: Any) -> list[jax.Array]:
    check_ordered(op, name, blocks)
    if not np.iterable(blocks):
        raise TypeError(f"{op}: {name} must be a list of matrices, got {type(blocks).__name__}")
    arrays = [numeric(op, f"{name}[{i}]", block, "fc") for i, block in enumerate(blocks)]
    for i, x in enumerate(arrays):
        if x.ndim != 2 or max(x.shape) > LONGEST_SIDE:
            raise ValueError(
                f"{op}: {name}[{i}] must be a matrix with sides below 2^31, got shape {x.shape}"
            )
    return of_one_dtype(arrays)


def of_one_dtype(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    dtype = jnp.result_type(bool, *arrays)
    return [x if x.dtype == dtype else cast(x, dtype) for x in arrays]


def _job_table(op: str, jobs: Any) -> Jobs:
    if isinstance(jobs, GemmJob | jax.core.Tracer) or not np.iterable(jobs):
        raise TypeError(f"{op}: jobs must be a static sequence of GemmJobs, got {jobs!r}")
    rows = np.asarray(jobs) if isinstance(jobs, np.ndarray | jax.Array) else list(jobs)
    try:
        values = np.array(rows)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.dtype.kind != "i" or values.shape[1:] != (6,):  # the slow way finds the culprit
        values = np.array([_integers(op, i, job) for i, job in enumerate(rows)], object)
    values = values.reshape(-1, 6)
    if isinstance(jobs, set | frozenset) and len(set(values[:, -1])) < len(values):
        check_ordered(op, "jobs, of which some add up in turn,", jobs)

    limits = np.repeat([LONGEST_SIDE, LARGEST_OFFSET], 3)
    if len(wrong := np.argwhere((values < 0) | (values > limits))):
        i, field = wrong[0]
        raise ValueError(
            f"{op}: {GemmJob._fields[field]} of job {i} must be from 0 to {limits[field]}, "
            f"got {values[i, field]}"
        )
    return Jobs.of(values.T[:3], values.T[3:])


def _integers(op: str, position: int, job: Any) -> GemmJob:
    check_ordered(op, f"job {position}", job)
    try:
        return GemmJob(*map(operator.index, job))
    except TypeError:
        raise TypeError(
            f"{op}: job {position} must be a GemmJob of six static integers, got {job!r}"
        ) from None


def _check_places(op: str, jobs: Jobs, ends: np.ndarray, sizes: dict[str, int]) -> None:
    def described(i: int) -> str:
        return f"job {i}, {GemmJob(*jobs.values[:6, i].tolist())},"

    if len(wrong := np.argwhere(list(sizes.values()) < ends.T)):
        i, tensor = wrong[0]
        name, size = list(sizes.items())[tensor]
        raise ValueError(
            f"{op}: {described(i)} is out of bounds: it needs {ends[tensor, i]} elements of "
            f"{name}, which has {size}"
        )
    if pair := jobs.overlap():
        first, second = sorted(pair)
        raise ValueError(
            f"{op}: the outputs of {described(first)} and {described(second)} partly overlap. "
            "Jobs that add up must have the same out_offset, m and n."
        )
