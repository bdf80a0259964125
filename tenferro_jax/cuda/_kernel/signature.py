"""What a kernel's parameters take: from the compiler for source, else from the PTX or cubin."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np

# As headers/signature.cuh numbers them. A plain char is signed, and as a pointer's target it
# stands for bytes of any kind.
_KINDS = (None, "bool", "int{}", "uint{}", "float{}", "bfloat16", "complex{}", "int8")
_CHAR = 7
TABLE = "tenferro_signature"  # the variable that holds it

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.DOTALL)
_PTX_ENTRY = re.compile(r"\.entry\s+([\w$%]+)\s*(?:\(([^)]*)\))?")
_ATTRIBUTE = re.compile(r"__\w+__|decltype")


@dataclass(frozen=True)
class Parameter:
    size: int  # of the value that is passed
    # None for PTX and cubins, which do not say. `dtype` is then only a hint.
    pointer: bool | None = None
    const: bool = False
    # Of the value, or of what a pointer points to; of the lanes for a vector; None for a struct.
    dtype: np.dtype | None = None
    lanes: int = 1
    alignment: int = 1  # that a pointer needs
    declaration: str = ""  # as the source has it, where it could be found

    def label(self, number: int) -> str:
        return f"parameter {number}" + f" (`{self.declaration}`)" * bool(self.declaration)


def reflected(table: bytes, declarations: list[str]) -> tuple[Parameter, ...]:
    rows = list(struct.iter_unpack("<6i", table))[1:]
    if len(declarations) != len(rows):  # macros or a parameter pack
        declarations = [""] * len(rows)
    parameters = []
    for row, declaration in zip(rows, declarations, strict=True):
        pointer, const, kind, width, size, alignment = row
        name = None if pointer and kind == _CHAR else _KINDS[kind]
        parameters.append(
            Parameter(
                size=8 if pointer else size,
                pointer=bool(pointer),
                const=bool(const),
                dtype=jnp.dtype(name.format(8 * width)) if name else None,
                lanes=size // width if name else 1,
                alignment=alignment if pointer else 1,
                declaration=declaration,
            )
        )
    return tuple(parameters)


def without_comments(text: str) -> str:
    """Strings go too."""
    return _COMMENT.sub(" ", text)


def declared_kernels(source: str) -> Iterator[tuple[str, list[str]]]:
    """Names and parameter declarations as written. They serve messages only, so may be wrong."""
    text = without_comments(source)
    for start in re.finditer(r"\b__global__\b", text):
        position = start.end()
        while call := re.compile(r"(\w+)\s*\(").search(text, position):
            declarations, position = _split_arguments(text, call.end())
            if not _ATTRIBUTE.fullmatch(call[1]):
                yield call[1], declarations
                break


def _split_arguments(text: str, start: int) -> tuple[list[str], int]:
    """The list that begins at `start`, and where its closing parenthesis ends."""
    parts, depth, position = [], 0, start
    for position in range(start, len(text)):
        if depth == 0 and text[position] in ",)":
            parts.append(" ".join(text[start:position].split()))
            start = position + 1
            if text[position] == ")":
                break
        depth += (text[position] in "(<[{") - (text[position] in ")>]}")
    return [part for part in parts if part not in ("", "void")], position + 1


def ptx_kernels(ptx: str) -> dict[str, tuple[Parameter, ...]]:
    return {
        name: tuple(_ptx_parameter(text) for text in parameters.split(",") if text.strip())
        for name, parameters in _PTX_ENTRY.findall(without_comments(ptx))
    }


def _ptx_parameter(text: str) -> Parameter:
    declaration = " ".join(text.split())
    kind = re.search(r"\.([busf])(8|16|32|64|128)\b", declaration)
    if kind is None:
        raise ValueError(f"cannot read the PTX parameter `{declaration}`")
    letter, width = kind[1], int(kind[2]) // 8
    if count := re.search(r"\[\s*(\d+)\s*\]", declaration):
        return Parameter(width * int(count[1]), declaration=declaration)
    hint = None if letter == "b" else np.dtype(f"{'f' if letter == 'f' else 'i'}{width}")
    return Parameter(width, dtype=hint, declaration=declaration)
