"""Fermionic expressions, compared with symmray's, and whole networks, with free fermions."""

import jax
import numpy as np

from fuzz.call import FLOATS, Draw
from fuzz.fermions.free import free_circuit
from fuzz.fermions.networks import MODES, expression
from fuzz.fermions.operations import OPERATIONS
from fuzz.fermions.tensors import SYMMETRIES, Maker

LONGEST_SECTOR = 12
_ROUNDINGS = 2000


def check_fermions(
    number: int, longest: int = LONGEST_SECTOR, transformed: float = 0.3
) -> tuple[str, str | None]:
    """What a number draws, and what is wrong with it. A share of networks is `transformed`."""
    draw = Draw(number, longest)
    maker = Maker(draw, draw.choice(SYMMETRIES), draw.choice(FLOATS))
    mode = draw.choice(MODES) if draw.chance(transformed) else None
    texts, tolerance = [f"{maker.symmetry} {maker.dtype}"], _ROUNDINGS * np.finfo(maker.dtype).eps
    with jax.enable_x64(True):
        checks = expression(maker, mode), draw.choice([*OPERATIONS, free_circuit])(maker)
        for text, found, expected in (each for check in checks for each in check):
            texts.append(text)
            if np.shape(found) != np.shape(expected):
                return "; ".join(texts), f"shape {np.shape(found)}, not {np.shape(expected)}"
            error, size = (np.abs(x).max(initial=0) for x in (found - expected, expected))
            if not error <= tolerance * max(size, 1):
                return "; ".join(texts), f"an error of {error:.3g} in values up to {size:.3g}"
    return "; ".join(texts), None
