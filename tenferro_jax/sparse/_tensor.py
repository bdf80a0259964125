"""`BlockTensor`: a structure and a buffer. Its methods check their arguments, and run a recipe.

Pickles of earlier releases name the class here, so it must stay in this module.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from numbers import Number, Real
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from tenferro_jax._ops.core.arguments import as_dtype, axis_list, check_dtype, flag
from tenferro_jax._plan.vectors import Function
from tenferro_jax.sparse import _symmray
from tenferro_jax.sparse._buffers import arithmetic, conversion
from tenferro_jax.sparse._charges import rule_of_product
from tenferro_jax.sparse._legs import Leg
from tenferro_jax.sparse._pickling import fields_of, public, state_of
from tenferro_jax.sparse._plan.copies import plan_transpose
from tenferro_jax.sparse._plan.vectors import plan_norm, plan_projection, plan_sum
from tenferro_jax.sparse._run import run
from tenferro_jax.sparse._run.values import InNumPy, Values, is_concrete, scalar_for_jax
from tenferro_jax.sparse._structure import Key, Structure
from tenferro_jax.sparse._symmetry import Charge


def _comparing(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "BlockTensor", other: Any) -> Any:
        if isinstance(other, BlockTensor):
            return compare(self._number().for_jax(()), other._number().for_jax(()))
        is_number = isinstance(other, Number | np.ndarray | jax.Array)
        return compare(self._number().for_jax(()), other) if is_number else NotImplemented

    return method


@public
@jax.tree_util.register_pytree_node_class
class BlockTensor:
    """A tensor whose axes are cut into labelled sectors, and of which some blocks are stored.

    It is a pytree: `data`, one flat buffer, is its leaf, and `structure` is static.
    """

    __slots__ = ("_values", "structure")
    __iter__ = None  # or Python would index it by 0, 1, ...
    __array_ufunc__ = None  # so that a NumPy scalar times a tensor comes here

    def __init__(self, data: ArrayLike, structure: Structure) -> None:
        """A tensor with new values in the `structure` of another."""
        _check_structure("BlockTensor", structure)
        self._values, self.structure = (
            conversion.given_values("BlockTensor", "data", data),
            structure,
        )
        if (shape := self._values.shape) != (structure.size,):
            raise ValueError(
                f"BlockTensor: data must have shape ({structure.size},) for {structure}, "
                f"got {shape}"
            )

    @property
    def data(self) -> jax.Array:
        values = self._values = self._values.as_leaf()
        return values.for_jax()

    @data.setter
    def data(self, value: Any) -> None:
        self._values = Values(value)

    def __getstate__(self) -> dict[str, Any]:
        """A JAX array is stored as NumPy's, since its own pickle names a private function."""
        values = self._values
        if type(values) is Values and not is_concrete(self.data):
            return state_of(data=self.data, structure=self.structure)
        return state_of(values=values.for_numpy().reshape(values.shape), structure=self.structure)

    def __setstate__(self, state: Any) -> None:
        fields = state[1] if isinstance(state, tuple) else state
        data, values, self.structure = fields_of(fields, "data", "values", "structure")
        given = conversion.given_values
        self._values = Values(data) if values is None else given("pickle", "data", values)

    def __copy__(self) -> Self:
        return self._of(self._values, self.structure)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        values = self._values  # an eager op's result never changes, and is never donated
        own = Values(deepcopy(self.data, memo)) if type(values) is Values else values
        return self._of(own, self.structure)

    def tree_flatten(self) -> tuple[tuple[jax.Array], Structure]:
        return (self.data,), self.structure

    @classmethod
    def tree_unflatten(cls, structure: Structure, leaves: Sequence[Any]) -> Self:
        return cls._of(Values(leaves[0]), structure)  # a leaf may be anything

    @classmethod
    def _of(cls, values: Values, structure: Structure) -> Self:
        tensor = object.__new__(cls)
        tensor._values, tensor.structure = values, structure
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
        return cls(*conversion.of_blocks("BlockTensor.from_blocks", blocks, sectors))

    @classmethod
    def from_dense(cls, array: ArrayLike, structure: Structure, *, project: bool = False) -> Self:
        """The blocks of `structure`, cut out of an array that is laid out as by `todense`.

        An entry outside them, unless it is a rounding error, raises; if traced, it gives NaN.

        Args:
            project: drops such entries.
        """
        op = "BlockTensor.from_dense"
        _check_structure(op, structure)
        drops = flag(op, "project", project)
        return cls._of(conversion.of_dense(op, array, structure, drops), structure)

    @classmethod
    def from_symmray(cls, array: Any) -> Self:
        """A `symmray.AbelianArray`'s blocks, with its duals, charge and fused legs."""
        blocks, sectors = _symmray.blocks_and_sectors(array)
        bare = cls.from_blocks(blocks, sectors=sectors)
        return cls._of(bare._values, bare.structure.under(_symmray.rule_of(array)))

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
        return len(self.structure.axes)

    @property
    def dtype(self) -> np.dtype:
        return self._values.dtype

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
        return conversion.block_at(op, values_of(op, "the tensor", self), self.structure, key)

    def blocks(self) -> dict[Key, jax.Array]:
        values, structure = values_of("BlockTensor.blocks", "the tensor", self), self.structure
        arrays = values.pieces(structure.block_shapes()) if structure.keys else []
        return dict(zip(structure.keys, arrays, strict=True))

    def todense(self) -> jax.Array:
        """Each axis has its sectors in the order of their labels."""
        values = values_of("BlockTensor.todense", "the tensor", self)
        return conversion.to_dense(values, self.structure)

    def transpose(self, *axes: Any) -> Self:
        """As `sparse.transpose`. The axes come as one list, or one by one."""
        op, rank = "sparse.transpose", self.ndim
        values = values_of(op, "x", self)
        check_dtype(op, "x", values.dtype)
        is_list = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        given = axes[0] if is_list else axes or None
        order = axis_list(op, "axes", range(rank)[::-1] if given is None else given, rank)
        if len(order) != rank:
            raise ValueError(f"{op}: axes must name all {rank} axes of x, got {given}")
        structure, result = run(plan_transpose, (self.structure, order), values)
        return self._of(result, structure)

    @property
    def T(self) -> Self:
        return self.transpose()

    def project(self, structure: Structure) -> Self:
        """The tensor in another structure: new blocks are zero, and those it lacks are lost."""
        op = "BlockTensor.project"
        _check_structure(op, structure)
        values = values_of(op, "the tensor", self)
        if structure == self.structure:
            return self
        return self._of(run(plan_projection, (op, self.structure, structure), values)[1], structure)

    def astype(self, dtype: DTypeLike) -> Self:
        op, values = "BlockTensor.astype", self._values
        wanted = as_dtype(op, "dtype", float if dtype is None else dtype)
        check_dtype(op, "dtype", wanted)
        if wanted.kind in ("c", self.dtype.kind):
            return self._of(arithmetic.mapped("cast", values, wanted), self.structure)
        return self._of(Values(self.data.astype(dtype)), self.structure)

    def conj(self) -> Self:
        """It also flips every leg, and negates the charge."""
        return self._of(arithmetic.conjugated(self._values), self.structure.conjugate)

    @property
    def real(self) -> Self:
        return self._of(arithmetic.part_of("cast", self._values), self.structure)

    @property
    def imag(self) -> Self:
        return self._of(arithmetic.part_of("imag", self._values), self.structure)

    def norm(self) -> jax.Array:
        """The Frobenius norm."""
        values = values_of("BlockTensor.norm", "the tensor", self)
        return scalar_for_jax(run(plan_norm, (self.structure.size,), values)[1])

    def _combined(self, op: str, function: Function, other: Any) -> Self:
        if not isinstance(other, BlockTensor):
            return NotImplemented
        a, b = values_of(op, "the tensor", self), values_of(op, "the tensor", other)
        arithmetic.check_promotion(a, b)
        structure, values = run(plan_sum, (op, function, self.structure, other.structure), a, b)
        return self._of(values, structure)

    def __add__(self, other: "BlockTensor") -> Self:
        return self._combined("BlockTensor +", "add", other)

    def __radd__(self, zero: int) -> Self:
        """So that `sum` takes tensors."""
        return self if type(zero) is int and zero == 0 else NotImplemented

    def __sub__(self, other: "BlockTensor") -> Self:
        return self._combined("BlockTensor -", "subtract", other)

    def __neg__(self) -> Self:
        return self._of(arithmetic.mapped("negative", self._values), self.structure)

    def __mul__(self, factor: "ArrayLike | Self") -> Self:
        if isinstance(factor, BlockTensor) and factor.ndim and not self.ndim:
            return factor * self
        return self._scaled("BlockTensor *", "multiply", factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self._scaled("BlockTensor /", "divide", divisor)

    def _scaled(self, op: str, function: Function, scalar: Any) -> Self:
        structure = self.structure
        if isinstance(scalar, BlockTensor) and not scalar.ndim:
            if scalar.structure.rule:  # it may carry a charge
                named = {"the tensor": structure, "the scalar": scalar.structure}
                axes = tuple(range(self.ndim))
                structure = structure.under(rule_of_product(op, named, [axes, ()], axes))
            scalar = scalar._number()
        return self._of(arithmetic.with_scalar(op, function, self._values, scalar), structure)

    def __pow__(self, exponent: float) -> Self:
        """Of a vector's entries, such as singular values. A negative power leaves zeros zero."""
        if self.ndim > 1:
            raise TypeError(f"BlockTensor **: the tensor must be a vector, got shape {self.shape}")
        if not isinstance(exponent, Real):
            raise TypeError(f"BlockTensor **: the power must be a static number, got {exponent!r}")
        power = int(exponent) if exponent % 1 == 0 and exponent >= 0 else float(exponent)
        return self._scaled("BlockTensor **", "power", power)

    def __rtruediv__(self, numerator: ArrayLike) -> Self:
        if self.ndim > 1:
            raise TypeError(f"BlockTensor /: the divisor must be a vector, got shape {self.shape}")
        return self**-1 * numerator

    def _number(self) -> Values:
        if self.ndim:
            raise TypeError(
                f"only a BlockTensor of rank 0 is a number, got shape {self.shape}. To compare "
                "tensors, use (x - y).norm()."
            )
        values = values_of("BlockTensor", "the tensor", self)
        return values if self.structure.size else InNumPy(np.zeros(1, values.dtype))

    def item(self) -> Any:
        """The value of a tensor of rank 0."""
        return self._number().for_numpy().item()

    def __bool__(self) -> bool:
        return bool(self.item())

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
        values = self._values
        held = values.for_jax() if type(values) is Values else values
        return f"BlockTensor({getattr(held, 'dtype', held)}, {self.structure})"


tensor_of = BlockTensor._of


def values_of(op: str, name: str, x: Any) -> Values:
    """Of an argument that must be one block tensor."""
    if not isinstance(x, BlockTensor):
        raise TypeError(
            f"{op}: {name} must be a BlockTensor, got {type(x).__name__}. "
            "Make one with BlockTensor.from_blocks."
        )
    values = x._values
    if values.shape != (x.structure.size,):
        raise ValueError(
            f"{op}: the data of {name} must have shape ({x.structure.size},), got "
            f"{values.shape}. Use jax.vmap on a stack of tensors."
        )
    return values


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
