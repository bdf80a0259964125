"""Pairs, shaped to reach each of the planner's strategies, and permutations."""

from functools import partial
from string import ascii_letters
from typing import Any

import autograd.numpy as anp
import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj
from fuzz import reference
from fuzz.call import FLOATS, HALVES, INTEGERS, Call, Draw, Operand, Shape, single

_DTYPES = *HALVES, *FLOATS, *INTEGERS, "bool"


def _matrix_sides(draw: Draw) -> Shape:
    side = draw.scale**0.5
    m, n, k = (draw.size(side / 4, 1.25 * side) for _ in range(3))
    return draw.choice([1, 1, 1, 2]), m, n, k


def _sides(draw: Draw) -> Shape:
    """Batch, M, N and K."""
    scale, size = draw.scale, draw.size
    kind = draw.choice([*["skinny", "matrix", "medium"] * 3, *["long sum", "batch", "small"] * 2])
    if kind == "skinny":
        n, k = size(1, 64), size(1, 64)
        return 1, size(scale / 4, scale * 2) // max(n, k), n, k
    if kind == "long sum":
        m, n = size(1, 40), size(1, 40)
        return draw.choice([1, 1, 3]), m, n, size(scale / 4, scale) // max(m, n)
    if kind == "batch":
        m, n, k = size(1, 40), size(1, 40), size(1, 40)
        return max(2, size(scale / 4, scale) // max(m * k, n * k, m * n)), m, n, k
    if kind == "matrix":
        return _matrix_sides(draw)
    if kind == "medium":  # both memory and the tensor cores are busy: the streamed kernel
        n, k = size(48, 110), size(48, 110)
        return 1, 8 * scale // max(n, k), n, k
    return draw.choice([1, 1, 5]), size(1, 128), size(1, 64), draw.choice([0, *[size(1, 128)] * 4])


def _equation(draw: Draw, sides: Shape) -> tuple[str, list[Shape]]:
    """With the shapes of both operands and of the result."""
    labels, groups = iter(ascii_letters), []
    extents: dict[str, int] = {}
    for side in sides:
        rank = draw.choice([1, 1, 2, 2, 3, 6]) if side > 3 else 1
        own = {next(labels): n for n in (draw.factors(side, rank) if side else [0]) if n != 1}
        extents |= own
        groups.append("".join(own))
    batch, m, n, k = groups
    terms = [batch + m + k, batch + k + n, batch + m + n]
    if draw.chance(0.7):
        terms = ["".join(draw.shuffled(term)) for term in terms]
    return "{},{}->{}".format(*terms), [tuple(extents[label] for label in term) for term in terms]


def pair(draw: Draw, dtype: str) -> Call:
    if draw.chance(0.25):
        first, second = draw.choice([*HALVES * 4, *_DTYPES]), draw.choice(_DTYPES)
        return pair_of_dtypes(draw, first, draw.choice([first, second]))
    dtypes = [dtype, dtype]
    if draw.chance(0.15):
        dtypes[draw.integer(0, 1)] = draw.choice(["float32", "complex64", "int32", "bool"])
    elif draw.chance(0.05):
        dtypes = [dtype := draw.choice(["int32", "int64"])] * 2
    dtype = np.result_type(dtype, *(x for x in dtypes if np.dtype(x).kind in "fc")).name
    return _contract(draw, _sides(draw), dtypes, dtype)


def emulated(draw: Draw, dtype: str) -> Call:
    dtype = dtype if "complex" in dtype else "float32"
    precision = "3m" if dtype == "complex128" else "emulated"
    return _contract(draw, _matrix_sides(draw), [dtype] * 2, dtype, precision)


def _contract(
    draw: Draw, sides: Shape, dtypes: list[str], dtype: str, precision: str | None = None
) -> Call:
    spec, (*shapes, shape) = _equation(draw, sides)
    conj = draw.chance(0.3), draw.chance(0.3)
    scaling = [Operand((), dtype), Operand((), dtype), Operand(shape, dtype)]
    scaling = scaling[: draw.choice([0, 0, 1, 3, 3])]

    def run(lhs: Any, rhs: Any, *rest: Any) -> Any:
        keywords = dict(zip(("alpha", "beta", "into"), rest, strict=False))
        return tj.contract(spec, lhs, rhs, conj=conj, precision=precision, **keywords)

    def expected(lhs: Any, rhs: Any, alpha: Any = 1, beta: Any = 0, into: Any = 0) -> Any:
        factors = (anp.conj(x) if flag else x for x, flag in zip((lhs, rhs), conj, strict=True))
        return alpha * reference.einsum(spec, *factors) + beta * into

    operands = [*map(Operand, shapes, dtypes), *scaling]
    return single(f"contract {spec} {conj=} {precision=}", operands, run, expected)


def complex_tf32(draw: Draw, _: str) -> Call:
    """Of small whole numbers, which TF32 does not round."""
    spec, (*shapes, _shape) = _equation(draw, _matrix_sides(draw))
    conj = draw.chance(0.3), draw.chance(0.3)

    def run(*parts: Any) -> Any:
        a, b, c, d = (x.astype("float32") for x in parts)
        factors = jax.lax.complex(a, b), jax.lax.complex(c, d)
        return tj.contract(spec, *factors, conj=conj, precision="tensorfloat32")

    def expected(a: Any, b: Any, c: Any, d: Any) -> Any:
        left, right = (-1j if flag else 1j for flag in conj)
        return reference.einsum(spec, a + left * b, c + right * d)

    operands = [Operand(shape, "int8", (-20, 20)) for shape in shapes for _part in range(2)]
    return single(f"contract {spec} {conj=} in TF32", operands, run, expected, differentiable=False)


def pair_of_dtypes(draw: Draw, *dtypes: str) -> Call:
    """Its result must have the dtype of `jnp.einsum`'s, and its integers must wrap round alike."""
    spec, (*shapes, shape) = _equation(draw, _sides(draw))
    dtype = jax.eval_shape(
        partial(jnp.einsum, spec), *map(jax.ShapeDtypeStruct, shapes, dtypes)
    ).dtype
    # Integers overflow 16 bits and stay exact in the reference; float16 does not overflow.
    is_whole = dtype.kind in "biu"
    bounds = [(-100, 100) if is_whole else (-1, 1) if dtype == np.float16 else None for _ in dtypes]

    def run(lhs: Any, rhs: Any) -> Any:
        result = tj.einsum(spec, lhs, rhs)
        assert (result.shape, result.dtype) == (shape, dtype)
        return result

    operands = list(map(Operand, shapes, dtypes, bounds))
    return single(f"einsum {spec}", operands, run, partial(reference.einsum, spec))


def numpy_style(draw: Draw, dtype: str) -> Call:
    b, m, n, k = (max(1, side) for side in _sides(draw))
    numbers = ((1,), (1,)), ((0,), (0,))
    options: list[tuple[str, Any, str, list[Shape]]] = [
        ("matmul", tj.matmul, "bmk,kn->bmn", [(b, m, k), (k, n)]),
        ("tensordot", partial(tj.tensordot, axes=(1, 1)), "bkm,nk->bmn", [(b, k, m), (n, k)]),
        (
            "dot_general",
            partial(tj.dot_general, dimension_numbers=numbers),
            "bkm,bkn->bmn",
            [(b, k, m), (b, k, n)],
        ),
        ("vdot", tj.vdot, "mk,mk->", [(m, k), (m, k)]),
    ]
    name, run, spec, shapes = draw.choice(options)

    def expected(a: Any, b: Any) -> Any:
        return reference.einsum(spec, anp.conj(a) if name == "vdot" else a, b)

    return single(name, [Operand(shape, dtype) for shape in shapes], run, expected)


def transpose(draw: Draw, dtype: str) -> Call:
    shape = draw.shape(2, draw.choice([3, 5, 12]))
    axes, conj = draw.shuffled(range(len(shape))), draw.chance(0.3)
    if draw.chance(0.15):
        dtype = draw.choice(["int8", "int16", "int32", "bool"])

    def expected(x: Any) -> Any:
        return anp.transpose(anp.conj(x) if conj else x, axes)

    run = partial(tj.transpose, axes=axes, conj=conj)
    return single(f"transpose {axes} {conj=}", [Operand(shape, dtype)], run, expected)
