"""The contexts that `check_op` tries, with operands that are made from the caller's."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from tenferro_jax.cuda._kernel.agreement import is_inexact
from tenferro_jax.testing import _contexts as contexts
from tenferro_jax.testing._contexts import ROWS, Context, replaced

# Positive factors below 1 keep most inputs valid: sorted, definite, or within [-1, 1].
_FACTORS = 0.875, 1, 0.75


class Case(NamedTuple):
    kind: str
    context: Context
    operands: Sequence[np.ndarray]


def _stack(x: np.ndarray, may_roll: bool) -> np.ndarray:
    if is_inexact(x):
        return np.stack([(x * factor).astype(x.dtype) for factor in _FACTORS])
    return np.stack([np.roll(x, (row - 1) * may_roll) for row in range(ROWS)])


def cases(xs: Sequence[np.ndarray], results: Sequence[Any]) -> Iterator[Case]:
    """The first is the plain call under `jit`."""
    plain = Context("", lambda fn, _, *xs: fn(*xs))
    yield Case("jit", plain, xs)
    yield Case("donated", plain, xs)

    # Beside floats, integers are likely to be offsets or sizes, and only the given ones are valid.
    stacks = [_stack(x, may_roll=not any(map(is_inexact, xs))) for x in xs]
    read = [i for i, x in enumerate(xs) if x.size]
    written = [j for j, y in enumerate(results) if y.size]
    pairs = [(i, j) for i, j in product(read, written) if xs[i].dtype == results[j].dtype]
    last = np.array(ROWS - 1, np.int32)

    for i in read:
        operands = replaced(xs, i, stacks[i])
        yield Case("slice", contexts.from_a_stack(i, 1), operands)
        yield Case("slice", contexts.from_a_stack(i, None), [*operands, last])
        longer = np.concatenate([xs[i].ravel()[-1:], xs[i].ravel()])
        yield Case("unaligned", contexts.unaligned(i, 1, xs[i].shape), replaced(xs, i, longer))
    for j in written:
        stack = np.ones((ROWS, *results[j].shape), results[j].dtype)
        yield Case("stack", contexts.into_a_stack(j, 1), [*xs, stack])
    for i, j in pairs:
        shape = xs[i].shape if xs[i].size >= results[j].size else results[j].shape
        operands = replaced(xs, i, np.stack([np.resize(row, shape) for row in stacks[i]]))
        # XLA folds only aligned slices into a call. Row 0 is one whatever its length.
        for rows in ((0, 0), (0, 1), None):
            yield Case("stack", contexts.within_a_stack(i, j, xs[i].shape, rows), operands)

    if xs:
        yield Case("scan", contexts.scanned(range(len(xs)), None), stacks)
    for i, j in pairs:
        if is_inexact(xs[i]) and xs[i].shape == results[j].shape:
            others = [k for k in range(len(xs)) if k != i]
            yield Case("carry", contexts.scanned(others, (i, j)), replaced(stacks, i, xs[i]))

    if xs:
        yield Case("vmap", contexts.mapped([0] * len(xs)), stacks)
    for i in read:
        axes = replaced([None] * len(xs), i, xs[i].ndim)
        yield Case("vmap", contexts.mapped(axes), replaced(xs, i, np.moveaxis(stacks[i], 0, -1)))
