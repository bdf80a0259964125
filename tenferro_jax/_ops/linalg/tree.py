"""The QR or SVD of a tall matrix, from the QRs of its blocks of rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tenferro_jax._ops.linalg.conventions import adjoint, times, with_signs_fixed
from tenferro_jax._ops.linalg.primitive import decompose
from tenferro_jax._plan.linalg.library import TreeOfQrs


def tree_of_qrs(tree: TreeOfQrs, a: jax.Array) -> Sequence[jax.Array]:
    """The leaves' triangles form the root, which may be a tree in turn."""
    stack = tree.stack
    batch, side, is_wide = stack.batch, stack.shorter, stack.rows < stack.columns
    a = adjoint(a.reshape(stack.shape)) if is_wide else a.reshape(stack.shape)
    a = jnp.pad(a, [(0, 0), (0, tree.count * tree.leaf_rows - stack.longer), (0, 0)])

    q, r = decompose("qr", [a.reshape(batch, -1, tree.leaf_rows, side)])[0]
    first, *others = decompose(stack.kind, [r.reshape(batch, -1, side)])[0]
    u = times(q, first.reshape(r.shape)).reshape(batch, -1, side)[:, : stack.longer]
    if stack.kind == "qr":
        return u, *others
    s, vh = others
    u, vh = with_signs_fixed(adjoint(vh), adjoint(u)) if is_wide else with_signs_fixed(u, vh)
    return u, s, vh
