"""Bad input is refused at trace time, with the op, the argument, what was wanted and what came."""
# ruff: noqa: E501 (a table reads best with one case on a line)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj

A, B = np.ones((2, 3)), np.ones((3, 4))
PLAIN = ((1,), (0,)), ((), ())

REFUSED = [
    (lambda: tj.transpose(A, (0,)), ValueError, r"transpose: axes must name all 2 axes of x, got \(0,\)"),
    (lambda: tj.transpose(A, (0, 2)), ValueError, r"transpose: axes .* rank 2, got \(0, 2\)"),
    (lambda: tj.transpose(A, (1, -1)), ValueError, "transpose: axes must not name an axis twice"),
    (lambda: tj.transpose(A, (0.0, 1)), TypeError, "transpose: axes must be static integers"),
    (lambda: tj.transpose(A, conj="yes"), TypeError, "transpose: conj must be True or False"),
    (lambda: tj.transpose([[1.0]]), TypeError, "transpose: x must be an array .* got list"),
    (lambda: tj.transpose(np.array(["a"])), TypeError, "transpose: x is not of a type"),
    (lambda: tj.transpose(jnp.ones(2, jnp.int4)), TypeError, "transpose: x .* whole bytes, got int4"),
    (lambda: tj.transpose(jax.random.key(0)), TypeError, "transpose: x .* whole bytes, got key"),
    (lambda: tj.matmul(A.astype("float16"), B), TypeError, "matmul: a .* bool, int32, .*complex128; got float16"),
    (lambda: tj.matmul(A, A), ValueError, r"matmul: b must have 3 rows .* got shape \(2, 3\)"),
    (lambda: tj.matmul(A, 2.0), ValueError, "matmul: a and b must have an axis"),
    (lambda: tj.matmul(np.ones((2, 2, 3)), np.ones((5, 3, 4))), ValueError, "matmul: .* extent 2 .* got 5 in b"),
    (lambda: tj.matmul(A, B, precision="best"), ValueError, "matmul: precision must be .* got 'best'"),
    (lambda: tj.vdot(A, B), ValueError, "vdot: b must have 6 elements"),
    (lambda: tj.tensordot(A, B, 3), ValueError, "tensordot: axes must be from 0 to 2"),
    (lambda: tj.tensordot(A, B, 1.5), TypeError, "tensordot: axes must be an integer or a pair"),
    (lambda: tj.tensordot(A, B, (0, 0)), ValueError, r"tensordot: the contracted axes of b .* \[2\].* got \[3\]"),
    (lambda: tj.dot_general(A, B, PLAIN[0]), TypeError, "dot_general: dimension_numbers must be"),
    (lambda: tj.dot_general(A, B, (PLAIN[0],) * 2), ValueError, "dot_general: dimension_numbers for lhs .* twice"),
    (lambda: tj.dot_general(A[:, :1], B, PLAIN), ValueError, "dot_general: the contracted axes of rhs"),
    (lambda: tj.contract("ik,kj", A, B, conj=True), TypeError, "contract: conj must be a pair"),
    (lambda: tj.contract("ik,kj", A, B, beta=2), ValueError, "contract: beta scales `into`"),
    (lambda: tj.contract("ik,kj", A, B, alpha=A), ValueError, r"contract: alpha must have shape \(\)"),
    (lambda: tj.contract("ik,kj", A, B, alpha=None), TypeError, "contract: alpha must be .* got NoneType"),
    (lambda: tj.contract("ik,kj", A, B, into=A), ValueError, r"contract: into .* \(2, 4\), got \(2, 3\)"),
    (lambda: tj.contract("ik", A, B), ValueError, "contract: the subscripts describe 1 operands, got 2"),
    (lambda: tj.contract(A, B, "ik,kj"), TypeError, "contract: subscripts must be a string"),
    (lambda: tj.einsum("ij"), ValueError, "einsum: the subscripts describe 1 operands, got 0"),
    (lambda: tj.einsum("ijk", A), ValueError, r"einsum: operand 0 must have 3 axes .* \(2, 3\)"),
    (lambda: tj.einsum("i..j", A), ValueError, r"einsum: subscripts must hold .* got '\.'"),
    (lambda: tj.einsum("ij->i->j", A), ValueError, "einsum: subscripts must hold"),
    (lambda: tj.einsum("ii", A), ValueError, "einsum: the axes labelled 'i' in operand 0 .* 2 and 3"),
    (lambda: tj.einsum("ij,ij", A, B), ValueError, r"einsum: label 'i' must have extent 2 \(as in operand 0\)"),
    (lambda: tj.einsum("ij->k", A), ValueError, "einsum: the output's label 'k' must occur"),
    (lambda: tj.einsum("ij->ii", A), ValueError, "einsum: the output may hold label 'i' once"),
    (lambda: tj.einsum(A), TypeError, "einsum: expected a subscript string"),
    (lambda: tj.einsum(A, [[0], 1]), TypeError, "einsum: .* argument 1 must be a sequence of hashable"),
    (lambda: tj.einsum(A, [0, "j"]), TypeError, "einsum: an implicit output needs labels that can be sorted"),
    (lambda: tj.einsum("ij,jk", A, B, optimize="quick"), ValueError, "einsum: optimize must name .* 'quick'"),
    (lambda: tj.einsum("ij,jk", A, B, optimize=3), TypeError, "einsum: optimize must be an optimizer"),
    (lambda: tj.einsum("ij,jk", A, B, optimize=[(0, 2)]), ValueError, "einsum: step 0 of the path"),
    (lambda: tj.einsum("ij,jk", A, B, optimize=[]), ValueError, "einsum: the path .* leaves 2"),
    (lambda: tj.tensordot(*[np.ones((1,) * 33)] * 2, 0), ValueError, "tensordot: the result .* 64 axes, got 66"),
]  # fmt: skip


@pytest.mark.parametrize(("call", "error", "message"), REFUSED, ids=[row[2] for row in REFUSED])
def test_refused(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_symbolic_shapes_are_refused():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), "float32")
    with pytest.raises(TypeError, match="transpose: x must have a fixed shape"):
        jax.eval_shape(tj.transpose, x)
