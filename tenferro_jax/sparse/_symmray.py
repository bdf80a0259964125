"""Converting from and to symmray's abelian arrays. Only this needs symmray."""

from collections.abc import Mapping, Sequence
from typing import Any

from tenferro_jax.sparse._structure import Key


def _symmray(op: str) -> Any:
    try:
        import symmray
    except ImportError:
        raise ImportError(f"{op} needs symmray: pip install symmray") from None
    return symmray


def blocks_and_sectors(array: Any) -> tuple[Mapping[Key, Any], list[Mapping[Any, int]]]:
    op = "BlockTensor.from_symmray"
    if not isinstance(array, _symmray(op).AbelianArray) or array.fermionic:
        raise TypeError(
            f"{op}: array must be a symmray.AbelianArray, got {type(array).__name__}. "
            "Fermionic arrays are not supported, since their signs would be lost."
        )
    return array.blocks, [index.chargemap for index in array.indices]


def abelian_array(tensor: Any, symmetry: Any, duals: Sequence[bool], charge: Any) -> Any:
    op = "BlockTensor.to_symmray"
    symmray = _symmray(op)
    if len(duals) != tensor.ndim:
        raise ValueError(
            f"{op}: duals must have an entry for each of {tensor.ndim} axes, got {duals}"
        )
    indices = list(map(symmray.BlockIndex, tensor.structure.sectors, duals))
    array = symmray.AbelianArray(indices, charge, tensor.blocks(), symmetry)
    for key in tensor.structure.keys:
        if not array.is_valid_sector(key):
            raise ValueError(
                f"{op}: block {key!r} must have the total charge {array.charge!r} with the duals "
                f"{tuple(duals)}, but does not"
            )
    return array
