"""Every scalar op by every dtype, against its twin in jax.lax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import tenferro_jax as tj
from tenferro_jax._ops.elementwise import FROM_TABLE
from tenferro_jax._scalar import OPS, table
from tests.backends import on_kernels, portably
from tests.reference import DTYPES, FLOATS, assert_close, assert_same_bits, random, special_values

# These rows take their types in other ways, and have tests of their own.
SCALAR_OPS = {name: op for name, op in OPS.items() if op not in (table.cast, table.select)}
MATRIX = [
    (name, dtype) for name, op in SCALAR_OPS.items() for dtype in DTYPES if dtype.kind in op.kinds
]

NUMPY_TWINS = {
    "div": np.divide,
    "pow": np.power,
    "expm1": lambda z: np.exp(z) - 1,
    "rsqrt": lambda z: 1 / np.sqrt(z),
    **{
        name: getattr(np, name)
        for name in ["abs", "sign", "exp", "log", "log1p", "sin", "cos", "tanh", "sqrt"]
    },
}


def clamped(lower, x, upper):
    return lax.min(lax.max(x, lower), upper)


def by_real_part(prefers, x, y):
    return jnp.where(x == y, (x + y) / 2, jnp.where(prefers(x.real, y.real), x, y))


BY_REAL_PART = {
    "max": partial(by_real_part, lax.gt),
    "min": partial(by_real_part, lax.lt),
    "clamp": lambda lower, x, upper: by_real_part(lax.lt, by_real_part(lax.gt, x, lower), upper),
}


def matches(actual, expected, roundings):
    """Where values agree to rounding, with the same NaNs, infinities and signs of zero."""
    if actual.dtype.kind not in "fc":
        return actual == expected
    finite_parts = [np.where(np.isfinite(x), np.abs(x), 0) for x in (expected.real, expected.imag)]
    bound = roundings * np.finfo(actual.dtype).eps * np.maximum(*finite_parts)
    result = np.ones(actual.shape, bool)
    for a, e in ((actual.real, expected.real), (actual.imag, expected.imag)):
        close = (a == e) | (np.abs(a - e) <= bound + np.finfo(a.dtype).tiny)
        signs_agree = (np.signbit(a) == np.signbit(e)) | (e != 0) | (actual.dtype.kind == "c")
        result &= (close & signs_agree) | (np.isnan(a) & np.isnan(e))
    return result


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("name", "dtype"), MATRIX, ids=str)
def test_special_values(name, dtype):
    arity, twin = OPS[name].arity, getattr(lax, name)
    values = special_values(dtype)[:: 5 if arity == 3 and dtype.kind == "c" else 1]
    operands = [x.ravel() for x in np.meshgrid(*[values] * arity)]
    actual = on_kernels(tj.fuse(twin), *operands)
    expected = portably(clamped if name == "clamp" and dtype.kind == "c" else twin, *operands)
    assert actual.dtype == expected.dtype
    right = matches(actual, expected, 16)
    if dtype.kind == "c" and name in NUMPY_TWINS:
        # Where XLA gives NaN, C's value is right too.
        from_c = NUMPY_TWINS[name](*operands).astype(actual.dtype)
        right |= np.isnan(expected) & matches(actual, from_c, 16)
    if (
        dtype.kind == "c" and name == "mul"
    ):  # whether inf - inf arises depends on fused multiply-adds
        right |= np.isinf(np.abs(operands[0]) * np.abs(operands[1])) & ~np.isfinite(actual)
    if dtype.kind == "c" and name == "pow":  # no standard fixes it there, or a phase of 1e26
        right |= ~np.all([np.abs(x) < 10 for x in operands], axis=0) | (operands[0] == 0)
    if name == "exp2":  # XLA rounds x log(2) first
        right |= matches(actual, np.exp2(operands[0]), 4)
    wrong = [(*(x[i] for x in operands), actual[i], expected[i]) for i in np.flatnonzero(~right)]
    assert not wrong, (
        f"{len(wrong)} wrong; arguments, ours and lax's: {np.array(wrong[:8]).tolist()}"
    )


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", ["rsqrt", "log", "log1p"])
def test_the_sign_of_zero_picks_the_side_of_a_branch_cut(run, name, dtype):
    z = np.array([complex(-4, 0.0), complex(-4, -0.0)], dtype)
    above, below = run(getattr(tj, name), z)
    assert_close(above, NUMPY_TWINS[name](z[0]), 1e-6)
    assert above.imag != 0 and below == above.conj()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [row for row in MATRIX if row[1] in FLOATS[1::2] and any(OPS[row[0]].derivatives)],
    ids=str,
)
def test_first_and_second_derivatives(rng, name, dtype):
    operands = [random(rng, 40, dtype) / 4 for _ in range(OPS[name].arity)]
    if name in ("log", "sqrt", "rsqrt", "pow"):
        operands[0] += 1
    if name in ("max", "min"):
        operands[0][:5] = operands[1][:5]
    # JAX's own rule for clamp ignores bounds that cross.
    twin = clamped if name == "clamp" else getattr(lax, name)
    if dtype.kind == "c":  # not every version of JAX differentiates these
        twin = BY_REAL_PART.get(name, twin)

    def derivatives(fn, xs):
        gradient = jax.grad(lambda xs: jnp.sum(jnp.abs(fn(*xs) + 0.5) ** 2))
        return jax.jvp(gradient, [xs], [[x + 1 for x in xs]])

    ours = tj.fuse(getattr(lax, name))
    assert_close(
        on_kernels(partial(derivatives, ours), operands),
        portably(partial(derivatives, twin), operands),
        1e-9,
    )


@pytest.mark.parametrize("name", FROM_TABLE)
def test_public_functions_take_exactly_the_dtypes_of_their_twins(run, rng, name):
    function, arity = FROM_TABLE[name]
    twin = getattr(lax, {"maximum": "max", "minimum": "min"}.get(name, name))
    for dtype in DTYPES:
        operands = [random(rng, 5, dtype) for _ in range(arity)]
        try:
            expected = jax.eval_shape(twin, *operands)
        except TypeError:
            with pytest.raises(TypeError, match=f"{name}: .* must have one of the dtypes"):
                function(*operands)
        else:
            assert tj.capabilities()[name][dtype.name] == expected.dtype.name
    operands = [np.abs(random(rng, 5)) for _ in range(arity)]
    assert_close(run(getattr(tj, name), *operands), portably(twin, *operands))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_cast(run, source):
    x = special_values(source)
    if source.kind == "f":
        x = np.append(
            x, np.array([2**31, -(2**31), 2**31 - 128, 2**63, -(2**63), -(2**64)], source)
        )
    actual = run(tj.fuse(lambda x: [tj.cast(x, dtype) for dtype in DTYPES]), x)
    expected = portably(lambda x: [lax.convert_element_type(x, dtype) for dtype in DTYPES], x)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == theirs.dtype and matches(ours, theirs, 0).all()


@pytest.mark.parametrize(
    ("shapes", "dtypes"),
    [
        (((3, 1, 5), (4, 1)), ("float32", "complex64")),
        (((), (2049,)), ("float64", "int32")),
        (((7, 300), (300,)), ("bool", "int64")),
        (((0, 3), (1, 3)), ("float32", "float32")),
        (((), ()), ("int32", "float32")),
        (((2, 1) * 5 + (1,) * 54, (1, 2) * 5 + (1,) * 54), ("float32", "float64")),
    ],
)
def test_broadcasting_and_promotion(run, rng, shapes, dtypes):
    x, y = map(partial(random, rng), shapes, dtypes)
    assert_close(run(tj.add, x, y), portably(jnp.add, x, y), 1e-6)


@pytest.mark.sanitize
@pytest.mark.parametrize("start", [0, 1])
def test_long_arrays_of_single_bytes_aligned_or_not(rng, start):
    x, y = random(rng, 20_011 + start, "bool"), random(rng, 20_011, "bool")
    assert_same_bits(on_kernels(lambda x, y: tj.maximum(x[start:], y), x, y), x[start:] | y)


def test_compare_select_clamp_and_conj(run, rng):
    def program(compare, select, clamp, conj, x, y, z):
        results = [compare(x, y, direction) for direction in ("eq", "ne", "lt", "le", "gt", "ge")]
        return (
            results,
            select(results[2], x, z),
            select(results[2], 0, y),
            clamp(x, -1, y),
            conj(z),
            conj(y),
        )

    def compare(x, y, direction):
        return getattr(lax, direction)(*jnp.broadcast_arrays(x.astype(y.dtype), y))

    operands = (
        np.arange(-2, 3, dtype="int32"),
        np.array([[-1], [0.5]], "float32"),
        random(rng, 5, "complex64"),
    )
    actual = run(partial(program, tj.compare, tj.select, tj.clamp, tj.conj), *operands)
    assert_close(
        actual, portably(partial(program, compare, jnp.where, jnp.clip, jnp.conj), *operands), 0
    )


@pytest.mark.parametrize("x64", [False, True])
def test_python_scalars_stay_weak(run, x64):
    x = np.arange(3, dtype="float32")
    with jax.enable_x64(x64):
        assert_same_bits(run(lambda x: tj.mul(x, tj.add(1.0, 2)), x), 3 * x)
