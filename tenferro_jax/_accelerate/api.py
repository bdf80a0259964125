"""`accelerate`: one line that moves a JAX function to our kernels."""

import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any, Literal, ParamSpec, TypeVar

import jax

from tenferro_jax._accelerate.dicts import order_kept, order_restored
from tenferro_jax._accelerate.judge import MIN_BYTES, Rules
from tenferro_jax._accelerate.rewrite import Rewriter
from tenferro_jax._ops.core.arguments import byte_limit, flag
from tenferro_jax._ops.core.pytrees import hides_tracer, is_hashable, packed, split_arrays, unpacked
from tenferro_jax._runtime.nested_slices import INLINE

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def accelerate(
    fn: Callable[Arguments, Result],
    *,
    min_bytes: int = MIN_BYTES,
    decompositions: bool = True,
    precision: Literal["emulated"] | None = None,
) -> Callable[Arguments, Result]:
    """Returns `fn`, with our contractions, permutations and decompositions where they pay.

    Each product keeps its precision, dtype and sharding. `explain` on the result lists what was
    rewritten, what was left to XLA, and why.

    `fn` is traced and compiled as under `jax.jit`. Arrays are traced; any other argument, a Python
    number too, reaches `fn` as it is, and a new value traces it again. A change inside an object
    or a closure is not seen.

    Args:
        min_bytes: a product or permutation that reads and writes less than this is left to XLA.
        decompositions: whether to rewrite SVD and QR. The signs and phases of singular vectors may
            differ from JAX's on a GPU, as JAX's own do between platforms.
        precision: "emulated" lets products that ask for full single precision be emulated on the
            tensor cores, as in `contract`. Those that allow TF32 keep it, since it is faster.
    """
    if not callable(fn):
        raise TypeError(
            f"accelerate: fn must be a function, got {type(fn).__name__}. "
            "Write accelerate(f)(x), not accelerate(f(x))."
        )
    min_bytes = byte_limit("accelerate", "min_bytes", min_bytes)
    if precision not in (None, "emulated"):
        raise ValueError(
            f"accelerate: precision must be None or 'emulated', got {precision!r}. "
            "For any other, call fn under jax.default_matmul_precision."
        )
    decompositions = flag("accelerate", "decompositions", decompositions)
    rewriter = Rewriter(Rules(min_bytes, decompositions, emulates=precision is not None))

    def original(arguments: Any) -> Any:
        args, kwargs = order_restored(arguments)
        results = order_kept(fn(*args, **kwargs))
        _refuse_hidden_arrays(results, arguments)
        return results

    unhashable: set[type] = set()

    def rewritten(arguments: Any) -> Any:
        arguments = unpacked(arguments)
        _warn_of_retracing(arguments, unhashable)
        return packed(rewriter.call(original, arguments, is_program=True))

    rewritten.__name__ = getattr(fn, "__name__", "accelerated")
    compiled = jax.jit(rewritten, inline=INLINE)

    # A jitted function's attributes, such as `lower`, would describe the original.
    @wraps(fn, updated=())
    def accelerated(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return order_restored(unpacked(compiled(packed(order_kept((args, kwargs))))))

    return accelerated


def _refuse_hidden_arrays(results: Any, arguments: Any) -> None:
    given = split_arrays(arguments)[1].leaves
    for leaf in split_arrays(results)[1].leaves:
        if hides_tracer(leaf, trusted=given):
            raise TypeError(
                f"accelerate: fn returned arrays inside an object of type {type(leaf).__name__}, "
                "which is no pytree. Return the arrays, or register the class with jax.tree_util."
            )


def _warn_of_retracing(arguments: Any, seen: set[type]) -> None:
    """Not the first time, since under an outer `jit` there is no second."""
    kinds = {type(x) for x in split_arrays(arguments)[1].leaves if not is_hashable(x)}
    for kind in kinds & seen:
        warnings.warn(
            f"accelerate: an argument of type {kind.__name__} is unhashable, so every call "
            "compiles fn again. Make it hashable, as a frozen dataclass is, or close over it.",
            stacklevel=1,
        )
    seen |= kinds
