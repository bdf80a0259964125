"""Reading Pauli terms such as "X0 Z3", and the number that goes with each."""

import re
import reprlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tenferro_jax._ops.core.arguments import numeric
from tenferro_jax._ops.core.primitive import whole
from tenferro_jax._ops.statevector.states import wire_list
from tenferro_jax._plan.shapes import check_ordered
from tenferro_jax._plan.statevector.records import Gate, Kind

_FACTOR = re.compile(r"\s*([IXYZixyz])\s*([0-9]{1,9})")
Y_PHASES = 1, -1j, -1, 1j  # by the number of Ys, since Y is -i Z X


def term_list(op: str, paulis: Any) -> tuple[str, ...]:
    check_ordered(op, "paulis", paulis)
    terms = tuple(paulis) if np.iterable(paulis) else None
    if terms is None or not all(isinstance(term, str) for term in terms):
        raise TypeError(
            f'{op}: paulis must be a list of strings such as "X0 Z3", got {reprlib.repr(paulis)}'
        )
    return terms


def read_term(op: str, name: str, term: str, qubits: int) -> Gate:
    """As the record of a rotation about it."""
    name = f"{name} = {str(term)!r}"
    if rest := _FACTOR.sub(" ", term).strip():
        raise ValueError(
            f"{op}: {name} is not a product of I, X, Y and Z on numbered wires, "
            f'such as "X0 Z3"; cannot read {rest!r}'
        )
    factors = _FACTOR.findall(term.upper())
    wires = wire_list(op, name, [int(wire) for _, wire in factors], qubits)
    letters = {wire: x for (x, _), wire in zip(factors, wires, strict=True) if x != "I"}
    kind = Kind.ROTATION if set(letters.values()) - {"Z"} else Kind.PARITY
    return Gate(kind, tuple(letters), letters="".join(letters.values()))


def number_for_each(op: str, name: str, numbers: Any, terms: int) -> jax.Array:
    if isinstance(numbers, list | tuple):
        try:
            numbers = jnp.asarray(numbers)
        except (TypeError, ValueError, OverflowError) as error:
            raise TypeError(f"{op}: {name} must be numbers: {error}") from None
    array = whole(numeric(op, name, numbers))
    if array.shape != (terms,):
        raise ValueError(
            f"{op}: {name} must have an entry for each of the {terms} terms, "
            f"got the shape {array.shape}"
        )
    return array
