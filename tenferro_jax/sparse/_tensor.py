"""`BlockTensor`, and its arithmetic as a vector."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from numbers import Number, Real
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from tenferro_jax._ops.core.arguments import as_array, as_dtype, check_dtype, flag, numeric
from tenferro_jax._ops.grouped.functions import of_one_dtype
from tenferro_jax._ops.grouped.moves import move_blocks
from tenferro_jax._ops.linalg.conventions import namespace, nonzero
from tenferro_jax.sparse import _buffers, _layouts, _symmray
from tenferro_jax.sparse._buffers import (
    AnyArray,
    Deferred,
    as_leaf,
    block_list,
    can_pad,
    conjugate,
    for_jax,
    is_on_host,
    mapped,
    moved,
)
from tenferro_jax.sparse._charges import check_projection, rule_of_product, rule_of_sum
from tenferro_jax.sparse._legs import Charge, Leg
from tenferro_jax.sparse._structure import Key, Structure, structure_of_blocks

_real, _imaginary = operator.attrgetter("real"), operator.attrgetter("imag")


def _comparing(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "BlockTensor", other: Any) -> Any:
        if isinstance(other, BlockTensor):
            return compare(self._number(), other._number())
        is_number = isinstance(other, Number | np.ndarray | jax.Array)
        return compare(self._number(), other) if is_number else NotImplemented

    return method


@jax.tree_util.register_pytree_node_class
class BlockTensor:
    """A tensor whose axes are cut into labelled sectors, and of which some blocks are stored.

    It is a pytree: `data`, one flat buffer, is its leaf, and `structure` is static.
    """

    __slots__ = ("_buffer", "structure")
    __iter__ = None  # or Python would index it by 0, 1, ...
    __array_ufunc__ = None  # so that a NumPy scalar times a tensor comes here

    def __init__(self, data: ArrayLike, structure: Structure) -> None:
        """A tensor with new values in the `structure` of another."""
        _check_structure("BlockTensor", structure)
        self._buffer: Any
        self._buffer, self.structure = (
            as_leaf(_buffers.from_user("BlockTensor", "data", data)),
            structure,
        )
        if (shape := buffer_of(self).shape) != (structure.size,):
            raise ValueError(
                f"BlockTensor: data must have shape ({structure.size},) for {structure}, "
                f"got {shape}"
            )

    @property
    def data(self) -> jax.Array:
        leaf = self._buffer
        if isinstance(leaf, Deferred):
            leaf = self._buffer = for_jax(leaf.array)
        return leaf

    @data.setter
    def data(self, value: Any) -> None:
        self._buffer = value

    def __getstate__(self) -> tuple[None, dict[str, Any]]:
        return None, {"data": self.data, "structure": self.structure}

    def tree_flatten(self) -> tuple[tuple[jax.Array], Structure]:
        return (self.data,), self.structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Sequence[Any]) -> Self:
        tensor = object.__new__(cls)  # a leaf may be anything
        tensor.data, tensor.structure = leaves[0], structure
        return tensor

    @classmethod
    def zeros(cls, structure: Structure, dtype: DTypeLike = float) -> Self:
        dtype = _checked_dtype("BlockTensor.zeros", structure, dtype, "bifc")
        return cls(np.zeros(structure.size, dtype), structure)

    @classmethod
    def random(cls, key: jax.Array, structure: Structure, dtype: DTypeLike = float) -> Self:
        """With standard normal entries in every block."""
        dtype = _checked_dtype("BlockTensor.random", structure, dtype, "fc")
        return cls(jax.random.normal(key, (structure.size,), dtype), structure)

    @classmethod
    def from_blocks(
        cls,
        blocks: Mapping[Any, ArrayLike],
        *,
        sectors: Sequence[Mapping[Any, int]] | None = None,
    ) -> Self:
        """Packs `{(sector, ...): array}`. Sectors are any sortable labels; absent blocks are zero.

        Args:
            sectors: for each axis, `{sector: size}`. It adds those that no block has.
        """
        op = "BlockTensor.from_blocks"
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
            return cls(jnp.zeros(0, np.float32), structure)  # so that it widens no sum
        if all(isinstance(x, np.ndarray) or _buffers.is_in_host_memory(x) for x in ordered):
            return cls(_buffers.joined_on_the_host(ordered), structure)
        moves, shapes = _layouts.listing(structure).reversed(), [(structure.size,)]
        sources = of_one_dtype(list(map(jnp.asarray, ordered)))
        return cls(move_blocks(sources, moves, shapes)[0], structure)

    @classmethod
    def from_dense(cls, array: ArrayLike, structure: Structure, *, project: bool = False) -> Self:
        """The blocks of `structure`, cut out of an array that is laid out as by `todense`.

        An entry outside them, unless it is a rounding error, raises; if traced, it gives NaN.

        Args:
            project: drops such entries.
        """
        op = "BlockTensor.from_dense"
        _check_structure(op, structure)
        array = _buffers.from_user(op, "array", array)
        if array.shape != structure.shape:
            raise ValueError(f"{op}: array must have shape {structure.shape}, got {array.shape}")
        data = moved(array, _layouts.densifying(structure).reversed(), structure.size)
        if not flag(op, "project", project) and structure.size < array.size:
            data = _buffers.nothing_dropped(op, array, structure, data)
        return cls.tree_unflatten(structure, [as_leaf(data)])

    @classmethod
    def from_symmray(cls, array: Any) -> Self:
        """A `symmray.AbelianArray`'s blocks, with its duals, charge and fused legs."""
        blocks, sectors = _symmray.blocks_and_sectors(array)
        bare = cls.from_blocks(blocks, sectors=sectors)
        return cls.tree_unflatten(bare.structure.under(_symmray.rule_of(array)), [bare._buffer])

    def to_symmray(
        self, symmetry: Any = None, duals: Sequence[bool] | None = None, charge: Any = None
    ) -> Any:
        """A `symmray.AbelianArray`. Only a tensor of bare labels needs the arguments.

        Args:
            symmetry: such as `"U1"`, or another array's `symmetry`.
            duals: for each axis, whether its charge flows in.
            charge: the total; by default that of the blocks.
        """
        return _symmray.abelian_array(self, symmetry, duals, charge)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.structure.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return buffer_of(self).dtype

    @property
    def legs(self) -> tuple[Leg, ...] | None:
        """None for a tensor that is made of bare labels."""
        return self.structure.legs

    @property
    def charge(self) -> Charge | None:
        return self.structure.charge

    def __getitem__(self, key: Any) -> jax.Array:
        """The block with a sector on each axis. One that is not stored is zeros."""
        op = "BlockTensor[]"
        structure = block_tensor(op, "the tensor", self).structure
        sectors = structure.sectors
        if self.ndim == 1 and (not isinstance(key, tuple) or key in sectors[0]):
            key = (key,)
        if not isinstance(key, tuple) or len(key) != self.ndim:
            raise KeyError(
                f"{op}: a key must hold a sector for each of {self.ndim} axes, got {key}"
            )
        for axis, (label, known) in enumerate(zip(key, sectors, strict=True)):
            if label not in list(known):
                raise KeyError(f"{op}: axis {axis} has the sectors {list(known)}, got {label!r}")
        shape = [known[label] for label, known in zip(key, sectors, strict=True)]
        if key not in structure.numbers:
            return for_jax(np.zeros(shape, jax.dtypes.canonicalize_dtype(self.dtype)))
        start = int(structure.offsets[structure.numbers[key]])
        return for_jax(_values_of(self)[start : start + prod(shape)].reshape(shape))

    def blocks(self) -> dict[Key, jax.Array]:
        structure = block_tensor("BlockTensor.blocks", "the tensor", self).structure
        if not structure.keys:
            return {}
        if isinstance(values := _values_of(self), np.ndarray):
            arrays = jax.tree.map(for_jax, block_list(values, structure))
        elif _buffers.is_in_host_memory(values):  # there XLA would compile a kernel for each block
            pieces = block_list(np.asarray(values), structure)
            arrays = jax.device_put(pieces, *values.devices())
        else:
            arrays = block_list(values, structure)
        return dict(zip(structure.keys, arrays, strict=True))

    def todense(self) -> jax.Array:
        """Each axis has its sectors in the order of their labels."""
        structure = block_tensor("BlockTensor.todense", "the tensor", self).structure
        moves = _layouts.densifying(structure)
        buffer, size = operand_of(self), prod(self.shape)
        if is_on_host(buffer) or can_pad(buffer, result_size=size):
            return for_jax(moved(buffer, moves, size), self.shape)
        return move_blocks([self.data], moves, [self.shape])[0]

    def transpose(self, *axes: Any) -> "BlockTensor":
        """As `sparse.transpose`. The axes come as one list, or one by one."""
        from tenferro_jax.sparse._contract import transpose

        is_list = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        return transpose(self, axes[0] if is_list else axes or None)

    @property
    def T(self) -> "BlockTensor":
        return self.transpose()

    def project(self, structure: Structure) -> Self:
        """The tensor in another structure: new blocks are zero, and those it lacks are lost."""
        op = "BlockTensor.project"
        _check_structure(op, structure)
        check_projection(op, self.structure, structure)
        return self._projected(op, structure)

    def _projected(self, op: str, structure: Structure) -> Self:
        if structure == block_tensor(op, "the tensor", self).structure:
            return self
        moves = _layouts.projecting(op, self.structure, structure)
        return self.tree_unflatten(
            structure, [as_leaf(moved(operand_of(self), moves, structure.size))]
        )

    def _with(self, function: Callable[..., Any], *others: AnyArray) -> Self:
        """Elementwise, in plain jax.numpy so that XLA fuses a whole linear combination."""
        return self.tree_unflatten(
            self.structure, [as_leaf(mapped(function, operand_of(self), *others))]
        )

    def astype(self, dtype: DTypeLike) -> Self:
        op = "BlockTensor.astype"
        wanted = as_dtype(op, "dtype", float if dtype is None else dtype)
        check_dtype(op, "dtype", wanted)
        buffer = buffer_of(self)
        if wanted.kind in ("c", self.dtype.kind) and (is_on_host(buffer) or can_pad(buffer)):
            return self._with(_casting(wanted))
        return self.tree_unflatten(self.structure, [self.data.astype(dtype)])

    def conj(self) -> Self:
        """It also flips every leg, and negates the charge."""
        return self.tree_unflatten(self.structure.conjugate, [self._with(conjugate)._buffer])

    @property
    def real(self) -> Self:
        return self._with(_real)

    @property
    def imag(self) -> Self:
        return self._with(_imaginary)

    def norm(self) -> jax.Array:
        """The Frobenius norm."""
        return for_jax(
            _buffers.norm(operand_of(block_tensor("BlockTensor.norm", "the tensor", self)))
        )

    def _combined(self, op: str, combine: Callable[[Any, Any], Any], other: Any) -> Self:
        if not isinstance(other, BlockTensor):
            return NotImplemented
        structure = _structure_of_sum(op, self.structure, other.structure)
        return self._projected(op, structure)._with(
            combine, operand_of(other._projected(op, structure))
        )

    def __add__(self, other: "BlockTensor") -> Self:
        return self._combined("BlockTensor +", operator.add, other)

    def __radd__(self, zero: int) -> Self:
        """So that `sum` takes tensors."""
        return self if type(zero) is int and zero == 0 else NotImplemented

    def __sub__(self, other: "BlockTensor") -> Self:
        return self._combined("BlockTensor -", operator.sub, other)

    def __neg__(self) -> Self:
        return self._with(operator.neg)

    def __mul__(self, factor: "ArrayLike | Self") -> Self:
        if isinstance(factor, BlockTensor) and factor.ndim and not self.ndim:
            return factor * self
        return self._scaled("BlockTensor *", operator.mul, factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self._scaled("BlockTensor /", operator.truediv, divisor)

    def _scaled(self, op: str, combine: Callable[[Any, Any], Any], scalar: Any) -> Self:
        result = self._with(combine, _scalar(op, scalar))
        if isinstance(scalar, BlockTensor) and scalar.structure.rule:  # it may carry a charge
            named = {"the tensor": self.structure, "the scalar": scalar.structure}
            axes = tuple(range(self.ndim))
            result.structure = self.structure.under(rule_of_product(op, named, [axes, ()], axes))
        return result

    def __pow__(self, exponent: float) -> Self:
        """Of a vector's entries, such as singular values. A negative power leaves zeros zero."""
        if self.ndim > 1:
            raise TypeError(f"BlockTensor **: the tensor must be a vector, got shape {self.shape}")
        if not isinstance(exponent, Real):
            raise TypeError(f"BlockTensor **: the power must be a static number, got {exponent!r}")
        exponent = int(exponent) if exponent % 1 == 0 and exponent >= 0 else float(exponent)
        return self._with(_raising(exponent))

    def __rtruediv__(self, numerator: ArrayLike) -> Self:
        if self.ndim > 1:
            raise TypeError(f"BlockTensor /: the divisor must be a vector, got shape {self.shape}")
        return self**-1 * numerator

    def _number(self) -> jax.Array:
        if self.ndim:
            raise TypeError(
                f"only a BlockTensor of rank 0 is a number, got shape {self.shape}. To compare "
                "tensors, use (x - y).norm()."
            )
        return self.todense()

    def item(self) -> Any:
        """The value of a tensor of rank 0."""
        return np.asarray(self._number()).item()

    def __bool__(self) -> bool:
        return bool(self._number())

    __hash__ = object.__hash__
    __eq__, __ne__ = map(_comparing, (operator.eq, operator.ne))
    __lt__, __le__, __gt__, __ge__ = map(
        _comparing, (operator.lt, operator.le, operator.gt, operator.ge)
    )

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a BlockTensor is not an array; todense() makes one, with all its zeros")

    def __repr__(self) -> str:
        buffer = buffer_of(self)
        return f"BlockTensor({getattr(buffer, 'dtype', buffer)}, {self.structure})"


@lru_cache
def _casting(dtype: np.dtype) -> Callable[[Any], Any]:
    return lambda x: x.astype(dtype)


@lru_cache(typed=True)
def _raising(exponent: float) -> Callable[[Any], Any]:
    return lambda x: namespace(x).where(x == 0, exponent == 0, nonzero(x) ** exponent)


def vdot(a: BlockTensor, b: BlockTensor) -> jax.Array:
    """The sum of `conj(a) * b`, as a scalar array."""
    op = "sparse.vdot"
    a, b = block_tensor(op, "a", a), block_tensor(op, "b", b)
    # This checks them in the order that they were given. Unequal charges just give zero.
    _structure_of_sum(op, a.structure, b.structure, any_charges=True)
    return for_jax(_buffers.vdot(operand_of(a), operand_of(b._projected(op, a.structure))))


def _structure_of_sum(op: str, a: Structure, b: Structure, any_charges: bool = False) -> Structure:
    if a is b or a == b:
        return a
    union = _layouts.union(op, a, b)
    if any_charges and a.rule and b.rule:
        b = b.under(replace(b.rule, charge=a.rule.charge))
    return union.under(rule_of_sum(op, a, b, union))


def buffer_of(x: BlockTensor) -> AnyArray:
    return _buffers.held_by(x._buffer)


def operand_of(x: BlockTensor) -> AnyArray:
    """The buffer, for an op. A small one that must be padded stays so, for the next op."""
    if isinstance(x._buffer, np.ndarray):  # a leaf of the user's, who may yet change it
        return _buffers.canonical_copy(x._buffer)
    buffer = buffer_of(x)
    if (kept := _buffers.padded_if_small(buffer)) is not buffer:
        x._buffer = as_leaf(kept)
    return kept


def _values_of(x: BlockTensor) -> AnyArray:
    """In NumPy where that saves compiling."""
    buffer = operand_of(x) if isinstance(x._buffer, np.ndarray) else buffer_of(x)
    values = _buffers.in_numpy(buffer)
    return jnp.asarray(x.data) if values is None else values


def tensor_of(buffer: AnyArray, structure: Structure) -> BlockTensor:
    return BlockTensor.tree_unflatten(structure, [as_leaf(buffer)])


def block_tensor(op: str, name: str, value: Any) -> BlockTensor:
    if not isinstance(value, BlockTensor):
        raise TypeError(
            f"{op}: {name} must be a BlockTensor, got {type(value).__name__}. "
            "Make one with BlockTensor.from_blocks."
        )
    if np.shape(buffer_of(value)) != (value.structure.size,):
        raise ValueError(
            f"{op}: the data of {name} must have shape ({value.structure.size},), got "
            f"{np.shape(value.data)}. Use jax.vmap on a stack of tensors."
        )
    return value


def _check_structure(op: str, structure: Any) -> None:
    if not isinstance(structure, Structure):
        raise TypeError(
            f"{op}: structure must be that of a BlockTensor, or made by sparse.structure; "
            f"got {type(structure).__name__}"
        )


def _checked_dtype(op: str, structure: Any, dtype: Any, kinds: str) -> np.dtype:
    _check_structure(op, structure)
    check_dtype(op, "dtype", wanted := as_dtype(op, "dtype", dtype), kinds)
    return jax.dtypes.canonicalize_dtype(wanted)


def _scalar(op: str, value: Any) -> Any:
    if type(value) in (float, complex) or isinstance(value, np.inexact):
        return value
    if isinstance(value, BlockTensor) and not value.ndim:
        return value.todense()
    if getattr(value, "ndim", 0):
        raise TypeError(
            f"{op}: the other operand must be a scalar, got shape {np.shape(value)}. "
            "Multiply tensors with sparse.einsum."
        )
    return numeric(op, "the scalar", value)
