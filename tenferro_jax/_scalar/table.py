"""The scalar ops. Each row gives an op's dtypes, CUDA code, name in jax.lax and derivatives.

A row is all that `fuse` needs. The functions named in the CUDA code are in math.cuh, or are
CUDA's own. Derivatives follow JAX's conventions, at ties and for complex numbers too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tenferro_jax._scalar.dtypes import real_dtype
from tenferro_jax._scalar.expr import OPS, Expr, Rule, ScalarOp

FLOAT, INEXACT, REAL, NUMBER, ORDERED, ANY = "f", "fc", "if", "ifc", "bif", "bifc"


def _op(name: str, kinds: str, cuda: str, *derivatives: Rule, **more: Any) -> ScalarOp:
    OPS[name] = ScalarOp(name, kinds, cuda, derivatives, **more)
    return OPS[name]


def _function(name: str, kinds: str, slope: Callable[[Expr, Expr], Expr]) -> ScalarOp:
    """A function of one argument, whose derivative is slope(argument, result)."""
    return _op(name, kinds, name + "({0})", lambda dot, y, x: dot * slope(x, y))


def _linear(name: str, kinds: str, cuda: str, transpose: Rule, **more: Any) -> ScalarOp:
    return _op(name, kinds, cuda, lambda dot, *_: OPS[name](dot), transposes=(transpose,), **more)


def _comparison(name: str, kinds: str, symbol: str) -> ScalarOp:
    return _op(name, kinds, f"{{0}} {symbol} {{1}}", None, None, result=_boolean)


def _extremum(name: str, cuda: str) -> ScalarOp:
    def share(dot: Expr, result: Expr, own: Expr, other: Expr) -> Expr:
        wins, ties = (eq(x, result).astype(dot.dtype) for x in (own, other))
        return dot * (wins / (1 + ties))

    return _op(name, ANY, cuda, share, lambda dot, z, x, y: share(dot, z, y, x))


def _shift(name: str, within: str, beyond: str) -> ScalarOp:
    """C++ leaves undefined a shift that is negative or `beyond` the width."""
    cuda = f"wrapping({{1}}) < 8 * sizeof({{0}}) ? {{type}}({within}) : {beyond}"
    return _op(name, "i", cuda, None, None)


def _boolean(_: np.dtype) -> np.dtype:
    return np.dtype(bool)


def _same(dot: Expr, *_: Expr) -> Expr:
    return dot


def _negated(dot: Expr, *_: Expr) -> Expr:
    return -dot


def _nonzero(x: Expr) -> Expr:
    return select(eq(x, 0), 1, x)


def _abs_tangent(dot: Expr, y: Expr, x: Expr) -> Expr:
    if x.dtype.kind != "c":
        return select(x >= 0, dot, -dot)
    return real(dot) * (real(x) / _nonzero(y)) + imag(dot) * (imag(x) / _nonzero(y))


# Arithmetic.
add = _op("add", NUMBER, "plus({0}, {1})", _same, _same, transposes=(_same, _same))
# A sum of which one term is +0 at every point. It needs no arithmetic, so it suits any dtype.
disjoint_add = replace(add, cuda="{0} | {1}")
sub = _op("sub", NUMBER, "minus({0}, {1})", _same, _negated, transposes=(_same, _negated))
mul = _op(
    "mul",
    NUMBER,
    "times({0}, {1})",
    lambda dot, z, x, y: dot * y,
    lambda dot, z, x, y: x * dot,
    transposes=(lambda ct, x, y: ct * y, lambda ct, x, y: x * ct),
)
div = _op(
    "div",
    NUMBER,
    "divide({0}, {1})",
    lambda dot, z, x, y: dot / y,
    lambda dot, z, x, y: dot * -(z / y),
    transposes=(lambda ct, x, y: ct / y, None),
)
rem = _op(
    "rem",
    REAL,
    "remainder_of({0}, {1})",
    _same,
    lambda dot, z, x, y: dot * -(sign(x / y) * floor(abs_(x / y))),
)
neg = _linear("neg", NUMBER, "negate({0})", _negated)
abs_: ScalarOp = _op("abs", NUMBER, "magnitude({0})", _abs_tangent, result=real_dtype)
sign: ScalarOp = _op("sign", NUMBER, "sign({0})", None)
maximum = _extremum("max", "maximum({0}, {1})")
minimum = _extremum("min", "minimum({0}, {1})")
clamp = _op(
    "clamp",
    ANY,
    "minimum(maximum({1}, {0}), {2})",
    lambda dot, y, lower, x, upper: select(eq(y, lower) & ne(x, lower) & ne(y, upper), dot, 0),
    lambda dot, y, lower, x, upper: select(eq(y, x) & ne(x, lower) & ne(x, upper), dot, 0),
    lambda dot, y, lower, x, upper: select(eq(y, upper) & ne(x, upper), dot, 0),
)
floor: ScalarOp = _op("floor", FLOAT, "floor({0})", None)
ceil = _op("ceil", FLOAT, "ceil({0})", None)
round_ = _op("round", FLOAT, "round({0})", None)  # halves go away from zero

# Types and complex parts. A cast's result type is set by Expr.astype.
cast = _op(
    "convert_element_type",
    ANY,
    "cast<{type}>({0})",
    lambda dot, y, x: dot.astype(y.dtype),
    transposes=(lambda ct, x: ct.astype(x.dtype),),
)
# From float32 to a half type, but rounded only when it is stored, which is after any reduction.
deferred_cast: ScalarOp = replace(
    cast, derivatives=(lambda dot, y, x: Expr(deferred_cast, y.dtype, (dot,)),)
)
conj: ScalarOp = _linear("conj", "c", "conjugate_if<true>({0})", lambda ct, x: conj(ct))
real: ScalarOp = _linear("real", "c", "{0}.re", lambda ct, x: complex_(ct, 0), result=real_dtype)
imag: ScalarOp = _linear("imag", "c", "{0}.im", lambda ct, x: complex_(0, -ct), result=real_dtype)
complex_: ScalarOp = _op(
    "complex",
    FLOAT,
    "{type}{{{0}, {1}}}",
    lambda dot, *_: complex_(dot, 0),
    lambda dot, *_: complex_(0, dot),
    transposes=(lambda ct, *_: real(ct), lambda ct, *_: -imag(ct)),
    result=lambda dtype: np.result_type(dtype, np.complex64),
)
stop_gradient = _op("stop_gradient", ANY, "{0}", None)

# Logic.
eq: ScalarOp = _comparison("eq", ANY, "==")
ne: ScalarOp = _comparison("ne", ANY, "!=")
lt, le = _comparison("lt", ORDERED, "<"), _comparison("le", ORDERED, "<=")
gt, ge = _comparison("gt", ORDERED, ">"), _comparison("ge", ORDERED, ">=")
is_finite = _op("is_finite", FLOAT, "isfinite({0})", None, result=_boolean)
_op("bitwise_and", "bi", "{0} & {1}", None, None)
_op("bitwise_or", "bi", "{0} | {1}", None, None)
_op("bitwise_xor", "bi", "{0} ^ {1}", None, None)
_op("bitwise_not", "bi", "invert({0})", None)
_shift("shift_left", "wrapping({0}) << {1}", "0")
_shift("shift_right_logical", "wrapping({0}) >> {1}", "0")
_shift("shift_right_arithmetic", "{0} >> {1}", "-({0} < 0)")
select: ScalarOp = _op(
    "select",
    ANY,
    "{0} ? {1} : {2}",
    None,
    lambda dot, z, which, *_: select(which, dot, 0),
    lambda dot, z, which, *_: select(which, 0, dot),
    transposes=(
        None,
        lambda ct, which, *_: select(which, ct, 0),
        lambda ct, which, *_: select(which, 0, ct),
    ),
)

# Analytic functions.
exp: ScalarOp = _function("exp", INEXACT, lambda x, y: y)
expm1 = _function("expm1", INEXACT, lambda x, y: y + 1)
log: ScalarOp = _op("log", INEXACT, "log({0})", lambda dot, y, x: dot / x)
log1p = _op("log1p", INEXACT, "log1p({0})", lambda dot, y, x: dot / (x + 1))
sin: ScalarOp = _function("sin", INEXACT, lambda x, y: cos(x))
cos: ScalarOp = _function("cos", INEXACT, lambda x, y: -sin(x))
tanh = _function("tanh", INEXACT, lambda x, y: (1 + y) * (1 - y))
sqrt = _function("sqrt", INEXACT, lambda x, y: 0.5 / y)
rsqrt: ScalarOp = _function("rsqrt", INEXACT, lambda x, y: -0.5 * (y / x))
pow_: ScalarOp = _op(
    "pow",
    INEXACT,
    "pow({0}, {1})",
    lambda dot, z, x, y: dot * (y * pow_(x, select(eq(x, 0) & eq(y, 0), 1, y - 1))),
    lambda dot, z, x, y: dot * (log(_nonzero(x)) * z),
)
tan = _function("tan", INEXACT, lambda x, y: 1 + y * y)
sinh: ScalarOp = _function("sinh", INEXACT, lambda x, y: cosh(x))
cosh: ScalarOp = _function("cosh", INEXACT, lambda x, y: sinh(x))
asin = _function("asin", FLOAT, lambda x, y: rsqrt((1 - x) * (1 + x)))
acos = _function("acos", FLOAT, lambda x, y: -rsqrt((1 - x) * (1 + x)))
atan = _function("atan", FLOAT, lambda x, y: 1 / (1 + x * x))
asinh = _function("asinh", FLOAT, lambda x, y: 1 / cosh(y))
acosh = _function("acosh", FLOAT, lambda x, y: 1 / sinh(y))
atanh = _function("atanh", FLOAT, lambda x, y: 1 / ((1 - x) * (1 + x)))
cbrt = _function("cbrt", FLOAT, lambda x, y: 1 / (3 * (y * y)))
exp2 = _function("exp2", FLOAT, lambda x, y: y * float(np.log(2)))
erf = _function("erf", FLOAT, lambda x, y: exp(-(x * x)) * float(2 / np.sqrt(np.pi)))
erfc = _function("erfc", FLOAT, lambda x, y: exp(-(x * x)) * float(-2 / np.sqrt(np.pi)))
logistic = _op("logistic", FLOAT, "1 / (1 + exp(-{0}))", lambda dot, y, x: dot * (y * (1 - y)))
atan2 = _op(
    "atan2",
    FLOAT,
    "atan2({0}, {1})",
    lambda dot, z, y, x: dot * (x / (x * x + y * y)),
    lambda dot, z, y, x: dot * (-y / (x * x + y * y)),
)

# The ways to combine the terms of a reduction or the updates of a scatter.
COMBINERS = {"add": add, "mul": mul, "max": maximum, "min": minimum}


def identity(combine: str, dtype: np.dtype) -> Any:
    """What a reduction of nothing gives."""
    if combine in ("add", "mul"):
        return int(combine == "mul")
    if dtype.kind == "b":
        return combine == "min"
    if dtype.kind == "i":
        return np.iinfo(dtype).max if combine == "min" else np.iinfo(dtype).min
    return np.inf if combine == "min" else -np.inf
