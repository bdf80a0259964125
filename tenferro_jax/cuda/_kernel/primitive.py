"""The JAX primitive behind `Kernel`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from tenferro_jax._ops.core.primitive import bind, define_batching, result_like
from tenferro_jax._runtime.device import current_target
from tenferro_jax._runtime.fences import ffi_call, map_rows
from tenferro_jax._runtime.nested_slices import register_lowerings
from tenferro_jax.cuda._kernel.arguments import PerBatch
from tenferro_jax.cuda._kernel.eager import (
    has_direct_stream,
    interpret_now,
    launch_now,
    only_device,
)
from tenferro_jax.cuda._kernel.interpreter.run import call_back
from tenferro_jax.cuda._kernel.launch import UserLaunch

VMAP_METHODS = "sequential", "sequential_unrolled", "expand_dims", "broadcast_all"

kernel_p = Primitive("tenferro_kernel")
kernel_p.multiple_results = True


@lru_cache(maxsize=256)
def eager_program(launch: UserLaunch) -> Callable[..., Any]:
    """JAX's own cache of eager programs would keep thousands of kernels loaded."""

    def tenferro_kernel(*operands: jax.Array) -> Any:
        return kernel_p.bind(*operands, launch=launch, vmap_method=None)

    return jax.jit(tenferro_kernel)


def _eagerly(*operands: jax.Array, launch: UserLaunch, vmap_method: str | None) -> Any:
    if (device := only_device(operands)) is not None:
        if launch.interpreted:
            return interpret_now(launch, operands, device)
        if has_direct_stream(device):
            return launch_now(launch, operands)
    with jax.disable_jit(False):
        return eager_program(launch)(*operands)


def _result_types(*operands: Any, launch: UserLaunch, vmap_method: str | None) -> list[Any]:
    likes = [operands[result] if isinstance(result, int) else result for result in launch.results]
    return [result_like(operands, like.shape, like.dtype) for like in likes]


def _custom_call(launch: UserLaunch, results: list[Any], *operands: jax.Array) -> Any:
    aliases = {r: position for position, r in enumerate(launch.results) if isinstance(r, int)}
    scratch = [jax.ShapeDtypeStruct((nbytes,), np.uint8) for nbytes in launch.scratch]
    fenced = ffi_call("tenferro_launch", results + scratch, input_output_aliases=aliases)
    return fenced(*operands, **launch.payload(current_target()))[: len(results)]


def _unreachable(launch: UserLaunch, results: list[Any], *operands: jax.Array) -> Any:
    """Only CUDA has this target, so another platform refuses the program if it gets here."""
    return ffi_call("tenferro_launch", results)(*operands, op=launch.program.name)


def _lower(call: Callable[..., Any], context: Any, operands: Any, launch: UserLaunch) -> Any:
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in context.avals_out]
    with jax.enable_x64(True):  # the results keep their dtypes under either setting
        rule = mlir.lower_fun(partial(call, launch, results), multiple_results=True)
        return rule(context, *operands)


def _on_cuda(context: Any, *operands: Any, launch: UserLaunch, vmap_method: str | None) -> Any:
    return _lower(call_back if launch.interpreted else _custom_call, context, operands, launch)


def _elsewhere(context: Any, *operands: Any, launch: UserLaunch, vmap_method: str | None) -> Any:
    if launch.interpreted:
        return _lower(call_back, context, operands, launch)
    # An export lowers each branch of `platform_dependent` for all its platforms.
    if "cuda" in (platforms := context.module_context.platforms):
        return _lower(_unreachable, context, operands, launch)
    raise RuntimeError(
        f"{launch.program.name} is a CUDA kernel, and cannot run on the platform "
        f"{', '.join(platforms)}. Put its arrays on a CUDA device, or add a fallback with "
        "jax.lax.platform_dependent. To test it with no GPU, call it under tj.cuda.interpret() "
        "or set TENFERRO_INTERPRET=1."
    )


def _no_derivative(*_: Any, launch: UserLaunch, vmap_method: str | None) -> Any:
    raise TypeError(
        f"{launch.program.name} is a raw kernel, which has no derivative. Give it one with "
        "jax.custom_vjp or jax.custom_jvp."
    )


def _batch(
    size: int,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    launch: UserLaunch,
    vmap_method: str | None,
) -> Any:
    def call(operands: Sequence[jax.Array], launch: UserLaunch) -> Any:
        return bind(kernel_p, *operands, launch=launch, vmap_method=vmap_method)

    if vmap_method is None:
        raise NotImplementedError(
            f"{launch.program.name}: under vmap, a kernel needs a vmap_method. 'sequential' "
            f"suits every kernel; the others are {', '.join(map(repr, VMAP_METHODS[1:]))}."
        )
    mapped = {i: jnp.moveaxis(operands[i], d, 0) for i, d in enumerate(dims) if d is not None}
    if vmap_method.startswith("sequential"):
        unroll = vmap_method.endswith("unrolled")
        results = map_rows(lambda *rows: call(rows, launch), operands, mapped, unroll)
    else:
        if size != 1 and not any(
            isinstance(x, PerBatch) for x in (*launch.arguments, *launch.grid)
        ):
            raise ValueError(
                f"{launch.program.name}: with vmap_method={vmap_method!r} one launch covers the "
                "batch, but nothing tells the kernel its size. Wrap the grid's extent or a count "
                "in tj.cuda.PerBatch, or use vmap_method='sequential'."
            )
        for i, (x, operand) in enumerate(zip(operands, launch.operands, strict=True)):
            if i not in mapped:
                whole = operand.updated or vmap_method == "broadcast_all"
                mapped[i] = jax.lax.broadcast(x, (size if whole else 1,))
        results = call([mapped[i] for i in range(len(operands))], launch.batched(size))
    return results


kernel_p.def_impl(_eagerly)
kernel_p.def_abstract_eval(_result_types)
register_lowerings(kernel_p, _on_cuda, _elsewhere)
ad.primitive_jvps[kernel_p] = _no_derivative
define_batching(kernel_p, _batch)
