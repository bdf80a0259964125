"""`BlockTensor`: a structure and a buffer. Its methods check their arguments, and run a recipe.

Pickles of earlier releases name the class here, so it must stay in this module.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any, Self

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from tenferro_jax._ops.core.arguments import as_dtype, axis_list, check_dtype, flag
from tenferro_jax.sparse import _symmray
from tenferro_jax.sparse._buffers import arithmetic, conversion
from tenferro_jax.sparse._buffers.owing import with_signs, without_signs
from tenferro_jax.sparse._legs import Leg
from tenferro_jax.sparse._operators import TensorOperators, values_of
from tenferro_jax.sparse._pickling import fields_of, public, state_of
from tenferro_jax.sparse._plan.copies import plan_transpose
from tenferro_jax.sparse._plan.signs import reversal
from tenferro_jax.sparse._plan.vectors import plan_norm, plan_projection
from tenferro_jax.sparse._run import run
from tenferro_jax.sparse._run.values import Values, is_concrete, scalar_for_jax
from tenferro_jax.sparse._structure import Key, Structure
from tenferro_jax.sparse._symmetry import Charge


@public
@jax.tree_util.register_pytree_node_class
class BlockTensor(TensorOperators):
    """A tensor whose axes are cut into labelled sectors, and of which some blocks are stored.

    It is a pytree: `data`, one flat buffer, is its leaf, and `structure` is static.
    """

    __slots__ = ()
    __iter__ = None  # or Python would index it by 0, 1, ...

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
        if values is None:
            self._values = Values(data)
        else:
            conversion.check_stored_dtype("the pickled block tensor", values.dtype)
            self._values = conversion.given_values("pickle", "data", values)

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
    def zeros(cls, structure: Structure, dtype: DTypeLike = float) -> Self:
        dtype = checked_dtype("BlockTensor.zeros", structure, dtype, "bifc")
        return cls(np.zeros(structure.size, dtype), structure)

    @classmethod
    def random(cls, key: jax.Array, structure: Structure, dtype: DTypeLike = float) -> Self:
        """With standard normal entries in every block."""
        dtype = checked_dtype("BlockTensor.random", structure, dtype, "fc")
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

        An entry outside them, unless it is a rounding error, raises; if traced, it gives NaN. So
        does an array that is not invariant under SU(2).

        Args:
            project: drops such entries, and keeps the invariant part.
        """
        op = "BlockTensor.from_dense"
        _check_structure(op, structure)
        drops = flag(op, "project", project)
        return cls._of(conversion.of_dense(op, array, structure, drops), structure)

    @classmethod
    def from_symmray(cls, array: Any) -> Self:
        """symmray's abelian or fermionic array, with its duals, charge and fused legs."""
        blocks, sectors = _symmray.blocks_and_sectors(array)
        bare = cls.from_blocks(blocks, sectors=sectors)
        return cls._of(bare._values, bare.structure.under(_symmray.rule_of(array)))

    def to_symmray(
        self, symmetry: Any = None, duals: Sequence[bool] | None = None, charge: Any = None
    ) -> Any:
        """symmray's abelian or fermionic array. Only bare labels need the arguments.

        Args:
            symmetry: such as `"U1"`, or another array's `symmetry`.
            duals: for each axis, whether its charge flows in.
            charge: the total; by default that of the blocks.
        """
        return _symmray.symmray_array(self, symmetry, duals, charge)

    @property
    def legs(self) -> tuple[Leg, ...] | None:
        """None for a tensor that is made of bare labels."""
        return self.structure.legs

    @property
    def charge(self) -> Charge | None:
        return self.structure.charge

    def __getitem__(self, key: Any) -> jax.Array:
        """The block with a sector on each axis. One that is not stored is zeros.

        With SU(2), the inner spins of its fusion tree follow, as in `structure.keys`.
        """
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
        values, owed = without_signs(values_of(op, "x", self))
        check_dtype(op, "x", values.dtype)
        is_list = len(axes) == 1 and (axes[0] is None or np.iterable(axes[0]))
        given = axes[0] if is_list else axes or None
        order = axis_list(op, "axes", range(rank)[::-1] if given is None else given, rank)
        if len(order) != rank:
            raise ValueError(f"{op}: axes must name all {rank} axes of x, got {given}")
        structure, result = run(plan_transpose, (self.structure, order, owed), values)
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
        if wanted.kind != "f" and self.structure.coupling:
            raise TypeError(
                f"{op}: with SU(2) legs, dtype must be a float or complex one, since to round the "
                f"blocks does not round the dense entries; got {wanted}. Work on todense()."
            )
        return self._of(Values(self.data.astype(dtype)), self.structure)

    def conj(self) -> Self:
        """It flips every leg and negates the charge. Fermions take the signs of a reversal."""
        (values, owed), structure = without_signs(self._values), self.structure.conjugate
        values = arithmetic.conjugated(values)
        if (rule := self.structure.rule) and rule.symmetry.fermionic:
            rule.check_even("BlockTensor.conj", "the tensor")
            values = with_signs(values, structure, owed ^ reversal(tuple(range(self.ndim))))
        return self._of(values, structure)

    @property
    def real(self) -> Self:
        return self._of(arithmetic.part_of("cast", self._values), self.structure)

    @property
    def imag(self) -> Self:
        return self._of(arithmetic.part_of("imag", self._values), self.structure)

    def norm(self) -> jax.Array:
        """The Frobenius norm."""
        values = self._by_states("BlockTensor.norm")
        return scalar_for_jax(run(plan_norm, values.shape, values)[1])

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise TypeError("a BlockTensor is not an array; todense() makes one, with all its zeros")

    def __repr__(self) -> str:
        values = self._values
        held = values.for_jax() if type(values) is Values else values
        return f"BlockTensor({getattr(held, 'dtype', held)}, {self.structure})"


tensor_of = BlockTensor._of


def _check_structure(op: str, structure: Any) -> None:
    if not isinstance(structure, Structure):
        raise TypeError(
            f"{op}: structure must be that of a BlockTensor, or made by sparse.structure; "
            f"got {type(structure).__name__}"
        )


def checked_dtype(op: str, structure: Any, dtype: Any, kinds: str) -> np.dtype:
    _check_structure(op, structure)
    check_dtype(op, "dtype", wanted := as_dtype(op, "dtype", dtype), kinds)
    return jax.dtypes.canonicalize_dtype(wanted)
