"""A split that starts from an earlier one, in the sectors of which little is kept."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from tenferro_jax._ops.core.portable import cast
from tenferro_jax._ops.linalg.conventions import Leading, constant, leading_of
from tenferro_jax._ops.linalg.primitive import decompose, leading
from tenferro_jax._ops.linalg.truncation import Options, Tolerances, kept_counts
from tenferro_jax._plan.linalg.choose import plan_leading
from tenferro_jax._plan.linalg.library import SubspaceIteration
from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.target import target_for
from tenferro_jax._runtime.device import target_capability
from tenferro_jax.sparse._buffers.factoring import SplitRequest
from tenferro_jax.sparse._plan.splitting import Cut, bond_matrices, plan_matrices
from tenferro_jax.sparse._run import TRACED, run_on
from tenferro_jax.sparse._run.values import Values
from tenferro_jax.sparse._structure import Structure


def guessed_spectra(request: SplitRequest, dtype: Any, left: Structure, values: Values) -> Any:
    """What `factor` is to find its spectra by, from an earlier left factor. None if it is no help.

    An iteration finds only the kept values, which is too few for multiplets and for broadening.
    """
    structure, cut, _, caps, options, tolerances = request
    is_exact = isinstance(tolerances.multiplet, float) and not tolerances.multiplet
    if options.method not in ("svd", "eigh") or options.broadening is not None or not is_exact:
        return None
    if not (left.rule and structure.rule) or len(left.axes) != len(cut.left):
        return None
    *rows, bond = map(cut.left.index, (*cut.rows, len(structure.axes)))
    if [left.rule.legs[i] for i in rows] != [structure.rule.legs[i] for i in cut.rows]:
        return None

    own = Cut(tuple(rows), (bond,), (), ())
    charges, shapes, _ = bond_matrices(left, own)
    (matrices,) = run_on(TRACED, plan_matrices, (left, own), [values])[1]
    pieces = matrices.pieces(list(map(tuple, shapes.T.tolist()))) if charges else []
    given = dict(zip(charges, pieces, strict=True))
    charges, shapes, _ = bond_matrices(structure, cut)
    guesses = [
        cast(constant(given[q]), dtype)
        if q in given
        and given[q].shape == (m, cap)
        and _iterates(Stack(options.method, 1, m, n, dtype), cap)
        else None
        for q, (m, n), cap in zip(charges, shapes.T.tolist(), caps, strict=True)
        if m * n
    ]
    return None if all(x is None for x in guesses) else partial(_spectra, guesses)


def _iterates(stack: Stack, cap: int) -> bool:
    if not 0 < cap < stack.shorter:
        return False
    plan = plan_leading(stack, cap, True, True, target_for(target_capability()))
    return isinstance(plan.steps[0].kernel, SubspaceIteration)


def _spectra(
    guesses: Sequence[jax.Array | None],
    blocks: Sequence[jax.Array],
    caps: Sequence[int],
    options: Options,
    tolerances: Tolerances,
    _: None,
) -> tuple[list[Leading], list[Any]]:
    """The other sectors are decomposed together. A norm stands for the values that are unseen."""
    kind, others = options.method, [a for a, x in zip(blocks, guesses, strict=True) if x is None]
    whole, found, values = iter(decompose(kind, others) if others else ()), [], []
    for a, cap, guess in zip(blocks, caps, guesses, strict=True):
        own = (
            leading_of(kind, next(whole), min(a.shape))
            if guess is None
            else leading(kind, a, cap, guess)
        )
        found.append(own)
        values.append(own.s if guess is None else jnp.append(own.s, own.rest))
    counts = kept_counts(jnp.concatenate(values), list(map(len, values)), caps, options, tolerances)
    return found, list(jnp.asarray(counts, "i4"))
