"""Between a tensor's buffer and what users have: blocks by their keys, and dense arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from tenferro_jax._ops.core.arguments import as_array, check_dtype, numeric
from tenferro_jax._ops.grouped.functions import of_one_dtype
from tenferro_jax._ops.linalg.conventions import constant, namespace, nan_where
from tenferro_jax.sparse._plan.dense import plan_from_dense, plan_to_dense
from tenferro_jax.sparse._run import HOST, TRACED, run, run_on, runner_for
from tenferro_jax.sparse._run.traced import joined
from tenferro_jax.sparse._run.values import InNumPy, Values, canonical_copy, is_in_host_memory
from tenferro_jax.sparse._structure import Key, Structure, structure_of_blocks

_ROUNDINGS = 128  # of the largest entry, that a gate made by a dense decomposition may have outside


class NarrowingError(ValueError):
    pass


def check_stored_dtype(holder: str, dtype: DTypeLike) -> None:
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise NarrowingError(
            f"{holder} holds {dtype}, which JAX would narrow. First call "
            "jax.config.update('jax_enable_x64', True)."
        )


def given_values(op: str, name: str, array: Any) -> Values:
    """`jnp.asarray` would compile a program for each size of NumPy array."""
    if type(array) is np.ndarray and array.dtype.isnative and array.dtype.char in "fdFD":
        values = InNumPy(canonical_copy(array))
        if runner_for(values) is not TRACED:
            return values
        with jax.ensure_compile_time_eval():
            array = jax.device_put(values.for_numpy().reshape(array.shape))
    return Values(numeric(op, name, array))


def of_blocks(
    op: str, blocks: Mapping[Any, Any], sectors: Sequence[Mapping[Any, int]] | None
) -> tuple[Any, Structure]:
    """The flat array, and its structure."""
    if not isinstance(blocks, Mapping):
        raise TypeError(
            f"{op}: blocks must map tuples of sectors to arrays, got {type(blocks).__name__}"
        )
    arrays: dict[Key, Any] = {
        key: x if isinstance(x, np.ndarray) else as_array(op, f"block {key!r}", x)
        for key, x in blocks.items()
    }
    for key, x in arrays.items():
        check_dtype(op, f"block {key!r}", x.dtype)
    structure = structure_of_blocks(op, {key: x.shape for key, x in arrays.items()}, sectors)
    ordered = [arrays[key] for key in structure.keys]
    if not ordered:
        return np.zeros(0, np.float32), structure  # so that it widens no sum
    if not all(isinstance(x, np.ndarray) or is_in_host_memory(x) for x in ordered):
        return joined(of_one_dtype(list(map(jnp.asarray, ordered)))), structure
    # Joined on the host, they take one transfer and leave XLA nothing to compile.
    flat = np.concatenate(ordered, axis=None, dtype=jnp.result_type(bool, *ordered))
    committed = next((x for x in ordered if getattr(x, "committed", False)), None)
    return flat if committed is None else jax.device_put(flat, *committed.devices()), structure


def block_at(op: str, values: Values, structure: Structure, key: Any) -> jax.Array:
    axes = structure.axes
    if len(axes) == 1 and (not isinstance(key, tuple) or _is_among(key, axes[0].positions)):
        key = (key,)
    rank, length = len(axes), len(key) if isinstance(key, tuple) else -1
    if length < rank or (length > rank and not structure.coupling):
        raise KeyError(f"{op}: a key must hold a sector for each of {rank} axes, got {key}")
    for axis, (label, known) in enumerate(zip(key, axes, strict=False)):
        if not _is_among(label, known.positions):
            raise KeyError(f"{op}: axis {axis} has the sectors {list(known.labels)}, got {label!r}")
    if key[rank:] not in (trees := structure.trees_at(key[:rank]) or [()]):
        raise KeyError(
            f"{op}: the sectors {key[:rank]} must be followed by the inner spins of one of their "
            f"fusion trees, {trees}; got {key}"
        )
    shape = tuple(x[x.positions[label]][1] for label, x in zip(key, axes, strict=False))
    if key not in structure.places:
        return InNumPy(np.zeros(shape, jax.dtypes.canonicalize_dtype(values.dtype))).for_jax()
    return values.pieces([shape], structure.places[key])[0]


def _is_among(label: Any, positions: Mapping[Any, int]) -> bool:
    try:
        return label in positions
    except TypeError:  # a slice, say
        return False


def to_dense(values: Values, structure: Structure) -> jax.Array:
    return run(plan_to_dense, (structure,), values)[1].for_jax(structure.shape)


def of_dense(op: str, array: Any, structure: Structure, drops: bool) -> Values:
    """If it `drops`, entries outside the blocks may be anything."""
    dense = given_values(op, "array", array)
    if dense.shape != structure.shape:
        raise ValueError(f"{op}: array must have shape {structure.shape}, got {dense.shape}")
    if structure.has_spins and dense.dtype.kind not in "fc":
        dense = Values(dense.for_jax().astype(float))
    runner = HOST if isinstance(dense, InNumPy) else runner_for(dense)
    (values,) = run_on(runner, plan_from_dense, (structure,), [dense])[1]
    if drops or structure.size == np.prod(dense.shape):
        return values

    if runner is TRACED and isinstance(array := dense.for_jax(), jax.core.Tracer):
        if array.dtype.kind not in "fc":
            raise TypeError(
                f"{op}: a traced array of {array.dtype} cannot be checked for entries outside the "
                "blocks. Pass project=True to drop any."
            )
        again = to_dense(Values(constant(values.for_jax())), structure)
        return Values(nan_where(_stray(constant(array), again, structure).any(), values.for_jax()))

    entries = dense.for_numpy()
    own = [values]
    if runner is not HOST:  # those may be traced, even if the array is not
        own = run_on(HOST, plan_from_dense, (structure,), [InNumPy(entries)])[1]
    kept = run_on(HOST, plan_to_dense, (structure,), own)[1][0].for_numpy()
    if len(strays := np.flatnonzero(_stray(entries, kept, structure))):
        raise ValueError(_message(op, structure, strays[0], entries[strays[0]], kept[strays[0]]))
    return values


@np.errstate(all="ignore")
def _stray(array: Any, kept: Any, structure: Structure) -> Any:
    """The entries that the blocks do not give back. A NaN in the blocks shows by itself."""
    xp, is_lost = namespace(array), (array != kept) & (kept == kept)
    if array.dtype.kind not in "fc":
        return is_lost
    largest = xp.where(xp.isfinite(abs(array)), abs(array), 0).max()
    roundings = _ROUNDINGS
    if symmetry := structure.symmetry:  # the projection rounds once for each state of a multiplet
        charges = [q for sectors in structure.axes for q in sectors.labels]
        roundings = int(symmetry.dimensions(charges).max(initial=roundings))
    return is_lost & ~(abs(array - kept) <= roundings * jnp.finfo(array.dtype).eps * largest)


def _message(op: str, structure: Structure, place: int, entry: Any, kept: Any) -> str:
    index = list(map(int, np.unravel_index(place, structure.shape)))
    if structure.has_spins:
        return (
            f"{op}: array is not invariant: the entry {index} is {entry}, but {kept} in its "
            f"projection on {structure}. Along each leg the sectors ascend, then the multiplets, "
            "then m from -j. Check that order and the legs' directions, or pass project=True to "
            "keep the invariant part."
        )
    key = tuple(
        x.labels[x.sizes.cumsum().searchsorted(i, "right")]
        for x, i in zip(structure.axes, index, strict=True)
    )
    return (
        f"{op}: the entry {index} is {entry}, but lies in the block {key}, which {structure} "
        "lacks. Each axis must have its sectors in ascending order, here "
        f"{[list(x.labels) for x in structure.axes]}. Check that order and the charge, or pass "
        "project=True to drop such entries."
    )
