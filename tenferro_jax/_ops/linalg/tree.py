"""The QR or SVD of a tall matrix, from the QRs of its blocks of rows."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from tenferro_jax._ops.linalg.conventions import adjoint, times, with_signs_fixed
from tenferro_jax._ops.linalg.primitive import decompose
from tenferro_jax._plan.linalg.library import TreeOfQrs


def tree_of_qrs(tree: TreeOfQrs, a: jax.Array) -> Sequence[jax.Array]:
    """The leaves' triangles form the root, with the rows left over. It may be a tree in turn."""
    stack = tree.stack
    batch, side, is_wide = stack.batch, stack.shorter, stack.rows < stack.columns
    a = adjoint(a.reshape(stack.shape)) if is_wide else a.reshape(stack.shape)
    in_leaves, in_triangles = tree.count * tree.leaf_rows, tree.count * side

    q, r = decompose("qr", [a[:, :in_leaves].reshape(batch, -1, tree.leaf_rows, side)])[0]
    root = jnp.concatenate([r.reshape(batch, -1, side), a[:, in_leaves:]], 1)
    first, *others = decompose(stack.kind, [root])[0]
    joined = times(q, first[:, :in_triangles].reshape(r.shape))
    u = jnp.concatenate([joined.reshape(batch, -1, side), first[:, in_triangles:]], 1)
    if stack.kind == "qr":
        return u, *others
    s, vh = others
    u, vh = with_signs_fixed(adjoint(vh), adjoint(u)) if is_wide else with_signs_fixed(u, vh)
    return u, s, vh
