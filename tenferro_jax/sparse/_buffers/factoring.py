"""The two ways in which a tensor with legs is split. They share the truncation and the copies."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from tenferro_jax._ops.linalg.conventions import nonzero, scale_of
from tenferro_jax._ops.linalg.factoring import factor
from tenferro_jax._ops.linalg.truncation import Options, Tolerances, kept_counts
from tenferro_jax._plan.tables import Table, expand, starts_of
from tenferro_jax._scalar import real_dtype
from tenferro_jax.sparse._plan.splitting import (
    Cut,
    Storage,
    bond_matrices,
    plan_decomposition,
    plan_eigenvectors,
    plan_factors,
    plan_matrices,
)
from tenferro_jax.sparse._run import TRACED, Runner, run_on
from tenferro_jax.sparse._run.traced import joined
from tenferro_jax.sparse._run.values import InNumPy, Values
from tenferro_jax.sparse._structure import Structure


class SplitRequest(NamedTuple):
    structure: Structure
    cut: Cut
    sides: list[int]  # the values that each sector has
    caps: list[int]  # the most that it may keep
    options: Options
    tolerances: Tolerances


class SplitAnswer(NamedTuple):
    structures: Sequence[Structure]  # of the left factor, the values and the right factor
    buffers: tuple[Values, Values | None, Values]
    rank: Any
    discarded: Any


def with_static_bond(request: SplitRequest, x: Values) -> SplitAnswer:
    """Under a transform. Each sector has its cap, and what the cutoff drops is zero."""
    structure, cut, sides, caps, options, tolerances = request
    shapes = [(m, n) for m, n in bond_matrices(structure, cut).shapes.T.tolist() if m * n]
    (matrices,) = run_on(TRACED, plan_matrices, (structure, cut), [x])[1]
    own = [cap for cap, side in zip(caps, sides, strict=True) if side]
    found = factor(matrices.pieces(shapes), own, options, tolerances)
    operands = [Values(joined(found.lefts)), Values(joined(found.rights))]
    s = None if found.values is None else Values(joined(found.values))
    storage = Storage(tuple(caps), False, (False, False))
    structures, (left, right) = run_on(TRACED, plan_factors, (structure, cut, storage), operands)
    return SplitAnswer(structures, (left, s, right), found.rank, found.discarded)


def with_kept_bond(request: SplitRequest, x: Values, runner: Runner) -> SplitAnswer:
    """Eagerly. The host reads the values, which is the only wait, and decides what is kept."""
    structure, cut, sides, caps, options, _ = request
    method, nothing = options.method, np.zeros((), real_dtype(x.dtype))
    is_triangular, s = method in ("qr", "lq"), None
    if not any(sides):
        operands: list[Values] = [InNumPy(np.zeros(0, x.dtype))] * 2
        s = None if is_triangular else np.zeros(0, nothing.dtype)
        storage, discarded = Storage(tuple(caps), True, (False, False)), nothing
    elif is_triangular:
        arguments = structure, cut, method, options.normalize
        q, r = run_on(runner, plan_decomposition, arguments, [x])[1]
        operands, discarded = [q, r] if method == "qr" else [r, q], nothing
        storage = Storage(tuple(caps), True, (method == "lq",) * 2)
    else:
        # Past a sector's own cap, a larger value may give way to a smaller one.
        rank = options.bond if caps == sides and options.bond < sum(sides) else 0
        factors = run_on(runner, plan_decomposition, (structure, cut, method, False, rank), [x])[1]
        operands, storage, s, discarded = _truncated(request, factors, runner)
    structures, (left, right) = run_on(runner, plan_factors, (structure, cut, storage), operands)
    rank, discarded = jax.device_put([np.int32(sum(storage.counts)), discarded])
    return SplitAnswer(
        structures, (left, None if s is None else _beside(left, s), right), rank, discarded
    )


def _beside(factor: Values, s: np.ndarray) -> Values:
    if type(factor) is not Values:
        return InNumPy(s)
    data = factor.for_jax()
    is_placed = data.committed and len(data.devices()) == 1
    return Values(jax.device_put(s, data.sharding if is_placed else None))


@np.errstate(all="ignore")
def _truncated(
    request: SplitRequest, factors: Sequence[Values], runner: Runner
) -> tuple[list[Values], Storage, np.ndarray, Any]:
    """The operands of `plan_factors`, their storage, the kept values and the discarded share."""
    _, _, sides, caps, options, tolerances = request
    is_svd, (sectors, places) = options.method == "svd", expand(np.array(sides))
    values = factors[is_svd].for_numpy()
    if not is_svd:  # the largest magnitudes first; of two equal, the positive
        order = np.lexsort((-places, -abs(values), sectors))
        values = values[order]
    counts = kept_counts(values, sides, caps, options, tolerances)
    is_kept, squares = places < counts[sectors], np.square(values / (scale := scale_of(values, 0)))
    s, kept, dropped = values[is_kept], squares[is_kept].sum(), squares[~is_kept].sum()
    if options.normalize:
        s = s / scale / np.sqrt(nonzero(kept))

    if is_svd:
        vectors = [factors[0], factors[2]]
    else:
        chosen = Table([sectors[is_kept], (order - starts_of(sides)[sectors])[is_kept]])
        arguments = tuple(sides), chosen, factors[1].dtype.kind == "c"
        rows = run_on(runner, plan_eigenvectors, arguments, [factors[1]])[1]
        vectors = [rows[0], rows[-1]]
    weights = [InNumPy(np.asarray(power(s))) for power in options.powers if power.exponent]
    left, right = (bool(power.exponent) for power in options.powers)
    storage = Storage(tuple(counts.tolist()), is_svd, (not is_svd, False), (left, right))
    return [*vectors, *weights], storage, s, dropped / nonzero(kept + dropped)
