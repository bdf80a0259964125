"""A tree of block tensors and arrays as one .npz file. docs/sparse.md has the layout."""

import io
import json
import os
import shutil
import uuid
import zipfile
from contextlib import suppress
from typing import IO, Any

import jax
import numpy as np

from tenferro_jax._plan.tables import Table, distinct_rows
from tenferro_jax.sparse._buffers.conversion import NarrowingError, check_stored_dtype
from tenferro_jax.sparse._legs import (
    ChargeRule,
    Leg,
    fusion_of,
    is_flipped,
    leg_of,
    sectors_of,
    shared_symmetry,
    symmetry_of,
)
from tenferro_jax.sparse._operators import values_of
from tenferro_jax.sparse._plan.fusing import fused_leg
from tenferro_jax.sparse._sectors import Sectors
from tenferro_jax.sparse._structure import Structure, structure_of_blocks
from tenferro_jax.sparse._symmetry import parse_symmetry
from tenferro_jax.sparse._tensor import BlockTensor

File = str | os.PathLike[str] | IO[bytes]

_VERSION, _VERSION_NAME, _TREE_NAME = 1, "tenferro_jax_format", "tree"
_SAVE, _LOAD = "sparse.save", "sparse.load"
_ZIP_START = b"PK\x03\x04"


def save(file: File, tree: Any) -> None:
    """Writes lists, tuples and dicts of block tensors, legs, structures, arrays and plain values.

    A path is used as it is given. Its old content stays until the new is complete on the disk.
    """
    if not isinstance(file, str | os.PathLike):
        _check_file(_SAVE, file, "write")
        return _write(file, tree)
    path = os.path.realpath(file)
    if os.path.exists(path) and not os.path.isfile(path):  # a device would be replaced too
        raise ValueError(f"{_SAVE}: the path must name a regular file, got {os.fspath(file)!r}")
    draft = os.path.join(os.path.dirname(path), f".{uuid.uuid4().hex}.part")
    try:
        with open(draft, "xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            _write(stream, tree)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(draft, path)
    except OSError as error:  # which would name the draft
        raise OSError(error.errno, f"{_SAVE}: {error.strerror or error}", os.fspath(file)) from None
    finally:
        with suppress(OSError):
            os.remove(draft)


def load(file: File) -> Any:
    """What `save` wrote. It runs no code from the file, and raises rather than narrow a dtype."""
    if not isinstance(file, str | os.PathLike):
        _check_file(_LOAD, file, "read")
        return _read(file, "the file")
    with open(file, "rb") as stream:
        return _read(stream, repr(os.fspath(file)))


def _check_file(op: str, file: Any, method: str) -> None:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise TypeError(f"{op}: file must be a path or a binary file, got {type(file).__name__}")


def _write(stream: IO[bytes], tree: Any) -> None:
    with zipfile.ZipFile(stream, "w") as archive:
        writer = _Writer(archive)
        writer.member(np.array(_VERSION), _VERSION_NAME)
        text = json.dumps(writer.node(tree))
        writer.member(np.frombuffer(text.encode(), np.uint8), _TREE_NAME)


class _Writer:
    """Each array is written as it is met, so the host holds one at a time."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def member(self, array: np.ndarray, name: str | None = None) -> str:
        name = name or f"array{len(self._archive.filelist)}"
        with self._archive.open(f"{name}.npy", "w", force_zip64=True) as stream:
            np.lib.format.write_array(stream, array, allow_pickle=False)
        return name

    def node(self, x: Any) -> Any:
        if isinstance(x, np.ndarray | np.number | np.bool_) and not np.ma.isMaskedArray(x):
            return {"numpy" if isinstance(x, np.ndarray) else "scalar": self._array(x)}
        if x is None or isinstance(x, bool | int | float | str):
            return x
        match x:
            case complex():
                return {"complex": [x.real, x.imag]}
            case list() | tuple():
                return {"list" if isinstance(x, list) else "tuple": list(map(self.node, x))}
            case dict():
                return {"dict": [list(map(self.node, item)) for item in x.items()]}
            case jax.Array():
                return {"jax": self._array(x)}
            case Leg():
                return {"leg": self._leg(x)}
            case Structure():
                return {"structure": self._structure(x)}
            case BlockTensor():
                values = values_of(_SAVE, "a tensor", x)
                data = values.for_numpy() if values.is_plain("fdFD") else x.data
                return {"tensor": [self._structure(x.structure), self._array(data)]}
        raise TypeError(
            f"{_SAVE}: the tree may hold lists, tuples, dicts, block tensors, legs, structures, "
            f"arrays, numbers, strings and None; got {type(x).__name__}"
        )

    def _array(self, x: Any) -> list[str]:
        if isinstance(x, jax.core.Tracer):
            raise TypeError(f"{_SAVE}: it needs the values, so call it outside jit and grad")
        if not (jax.dtypes.issubdtype(x.dtype, np.number) or x.dtype == bool):
            raise TypeError(
                f"{_SAVE}: an array must hold numbers, got {x.dtype}. For a random key, save "
                "jax.random.key_data(key)."
            )
        array = np.asarray(x)
        is_numpys = array.dtype.type.__module__ == "numpy"  # and not bfloat16, say
        return [self.member(array if is_numpys else array.view(f"u{array.itemsize}")), x.dtype.name]

    def _leg(self, leg: Leg) -> dict[str, Any]:
        fields = {"sectors": sectors_of(leg), "dual": leg.dual}
        fields |= {"symmetry": leg.symmetry, "fermionic": leg.fermionic}
        if is_flipped(leg):
            fields["flipped"] = True
        if fusion := fusion_of(leg):
            fields["parts"] = list(map(self._leg, fusion.parts))
            fields["combinations"] = self.member(fusion.combinations.values)
        return fields

    def _structure(self, x: Structure) -> dict[str, Any]:
        fields: dict[str, Any] = {"blocks": self.member(x.indices.values)}
        if symmetry := x.rule.symmetry if x.rule else x.bond_symmetry:
            fields |= {"symmetry": symmetry.name, "fermionic": symmetry.fermionic}
        if x.rule:
            return fields | {"legs": list(map(self._leg, x.rule.legs)), "charge": x.rule.charge}
        return fields | {"sectors": self.node(list(x.sectors))}


def _read(stream: IO[bytes], name: str) -> Any:
    start = stream.read(len(_ZIP_START))
    stream.seek(-len(start), os.SEEK_CUR)
    if not _ZIP_START.startswith(start):
        raise ValueError(f"{_LOAD}: {name} was not written by {_SAVE}: it is not an .npz file")
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise ValueError(f"{_LOAD}: {name} is truncated: its list of arrays is missing") from None
    except (NotImplementedError, ValueError) as error:
        raise ValueError(f"{_LOAD}: {name} is damaged: {error!r}") from error
    with archive:
        if f"{_VERSION_NAME}.npy" not in archive.namelist():
            raise ValueError(
                f"{_LOAD}: {name} was not written by {_SAVE}: it has no format version"
            )
        reader = _Reader(archive, name)
        try:
            if (version := int(reader.member(_VERSION_NAME))) <= _VERSION:
                return reader.node(json.loads(reader.member(_TREE_NAME).tobytes()))
        except NarrowingError as error:
            raise ValueError(f"{_LOAD}: {error}") from None
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:
            raise ValueError(f"{_LOAD}: {name} is damaged: {error!r}") from error
    raise ValueError(
        f"{_LOAD}: {name} has the newer format version {version}, and this tenferro-jax reads up "
        f"to {_VERSION}. Upgrade tenferro-jax."
    )


def _require(condition: Any, what: str) -> None:
    if not condition:
        raise ValueError(what)


class _Reader:
    """It checks all that a kernel would trust."""

    def __init__(self, archive: zipfile.ZipFile, file_name: str) -> None:
        self._archive, self._file_name = archive, file_name

    def member(self, name: str) -> np.ndarray:
        with self._archive.open(f"{name}.npy") as stream:
            array = np.lib.format.read_array(stream, allow_pickle=False)
            _require(not stream.read(1), f"{name} is too long")  # the end has the checksum
        return array

    def node(self, x: Any) -> Any:
        if not isinstance(x, dict):
            return x
        ((kind, content),) = x.items()
        match kind:
            case "complex":
                return complex(*content)
            case "list" | "tuple":
                return (list if kind == "list" else tuple)(map(self.node, content))
            case "dict":
                return {self.node(key): self.node(value) for key, value in content}
            case "numpy":
                return self._array(*content)
            case "scalar":
                return self._array(*content)[()]
            case "jax":
                return jax.device_put(self._array_for_jax(*content))
            case "leg":
                return self._leg(content)
            case "structure":
                return self._structure(content)
        _require(kind == "tensor", f"a node of the kind {kind!r}")
        return BlockTensor(self._array_for_jax(*content[1]), self._structure(content[0]))

    def _array(self, name: str, dtype: str) -> np.ndarray:
        array = self.member(name)
        if np.dtype(dtype).type.__module__ != "numpy" and array.dtype.kind == "u":
            array = array.view(dtype)
        _require(array.dtype.name == dtype, f"{name} is not {dtype}")
        return array

    def _array_for_jax(self, name: str, dtype: str) -> np.ndarray:
        check_stored_dtype(self._file_name, dtype)
        return self._array(name, dtype).astype(dtype, copy=False)

    def _positions(self, name: str, axes: tuple[Sectors, ...]) -> Table:
        rows = self.member(name)
        _require(rows.shape[1:] == (len(axes),), f"{name} has the wrong shape")
        _require(((rows >= 0) & (rows < list(map(len, axes)))).all(), f"{name} is out of range")
        _require(len(distinct_rows(rows)[0]) == len(rows), f"{name} repeats a row")
        return Table(rows)

    def _leg(self, fields: dict[str, Any]) -> Leg:
        sectors = {tuple(q) if isinstance(q, list) else q: n for q, n in fields["sectors"]}
        leg = Leg(sectors, fields["dual"], fields["symmetry"], fields["fermionic"])
        fusion = fusion_of(self._fused(leg, fields)) if "parts" in fields else None
        return leg_of(sectors_of(leg), leg.dual, symmetry_of(leg), fusion, "flipped" in fields)

    def _fused(self, leg: Leg, fields: dict[str, Any]) -> Leg:
        parts = tuple(map(self._leg, fields["parts"]))
        shared_symmetry(_LOAD, "parts", list(map(symmetry_of, (leg, *parts))))
        rows = self._positions(fields["combinations"], tuple(map(sectors_of, parts)))
        fused = fused_leg(_LOAD, parts, rows)[0]
        _require(
            (fused.sectors, fused.dual) == (leg.sectors, leg.dual), "a leg differs from its parts"
        )
        return fused

    def _structure(self, fields: dict[str, Any]) -> Structure:
        name, rule = fields.get("symmetry"), None
        symmetry = parse_symmetry(_LOAD, name, fields["fermionic"]) if name else None
        if symmetry and "legs" in fields:
            legs = tuple(map(self._leg, fields["legs"]))
            shared_symmetry(_LOAD, "legs", [symmetry, *map(symmetry_of, legs)])
            rule = ChargeRule(symmetry, legs, symmetry.parse_total(_LOAD, fields["charge"]))
            axes, symmetry = tuple(map(sectors_of, legs)), None
        else:
            axes = structure_of_blocks(_LOAD, {}, self.node(fields["sectors"])).axes
        indices = self._positions(fields["blocks"], axes)
        _require(Structure.of(axes, indices.values).indices == indices, "blocks are out of order")
        _require(not rule or rule.allows(indices.values).all(), "a block breaks the charge rule")
        return Structure(axes, indices, rule, None, symmetry)
