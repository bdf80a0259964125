"""The structure that legs allow, and the legs of a sum or a contraction."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tenferro_jax._plan.cache import planned
from tenferro_jax._plan.problem import Labels
from tenferro_jax._plan.tables import distinct_rows, join
from tenferro_jax.sparse._legs import (
    ChargeRule,
    Leg,
    are_duals,
    as_charge,
    flows,
    moduli,
    parse_charge,
    reduced,
)
from tenferro_jax.sparse._structure import Sectors, Structure

_MOST_BLOCKS = 1 << 24


def structure(legs: Sequence[Leg], charge: Any = 0) -> Structure:
    """Every block in which the plain legs' charges, less the dual legs', sum to `charge`.

    For a product of groups the charge is a tuple, or 0 for the neutral one.
    """
    op = "sparse.structure"
    if not isinstance(legs, Sequence) or not all(isinstance(leg, Leg) for leg in legs):
        raise TypeError(f"{op}: legs must be a list of sparse.Leg, got {legs!r}")
    symmetry = legs[0].symmetry if legs else "U1"
    if others := [leg.symmetry for leg in legs if leg.symmetry != symmetry]:
        raise ValueError(
            f"{op}: the legs must share a symmetry, got {symmetry!r} and {others[0]!r}"
        )
    if type(charge) is int and charge == 0:
        charge = as_charge(symmetry, 0)
    rule = ChargeRule(symmetry, tuple(legs), parse_charge(op, "charge", symmetry, charge))
    return _whole_structure(op, rule)


@planned
def _whole_structure(op: str, rule: ChargeRule) -> Structure:
    return structure_under(rule, _allowed(op, rule))


def structure_under(rule: ChargeRule, indices: np.ndarray) -> Structure:
    return Structure.of((tuple(leg.sectors.items()) for leg in rule.legs), indices).under(rule)


def _allowed(op: str, rule: ChargeRule) -> np.ndarray:
    """Extends keys leg by leg, keeping only those that the remaining legs can complete."""
    symmetry, width = rule.symmetry, len(moduli(rule.symmetry))

    def sums(totals: np.ndarray, steps: np.ndarray) -> np.ndarray:
        return reduced(symmetry, totals[:, None] + steps).reshape(-1, width)

    def among(totals: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        numbers = distinct_rows(np.concatenate([totals, wanted]))[1]
        return np.flatnonzero(np.isin(numbers[: len(totals)], numbers[len(totals) :]))

    needed = [np.reshape(rule.charge, (1, width))]  # the totals after each leg that can succeed
    for leg in reversed(rule.legs):
        needed.insert(0, distinct_rows(sums(needed[0], -flows(leg)))[0])
    totals = np.zeros((1, width), np.int64)
    totals = totals[among(totals, needed[0])]
    keys, states = np.zeros((len(totals), 0), np.int64), np.zeros(len(totals), np.int64)
    for leg, wanted in zip(rule.legs, needed[1:], strict=True):
        following = sums(totals, flows(leg))
        kept = among(following, wanted)
        before, sector = np.divmod(kept, max(len(leg.sectors), 1))
        if np.bincount(before, minlength=len(totals))[states].sum() > _MOST_BLOCKS:
            raise ValueError(f"{op}: the legs allow over {_MOST_BLOCKS:,} blocks. Use fewer legs.")
        totals, after = distinct_rows(following[kept])
        key, step = join(states, before)
        keys, states = np.column_stack([keys[key], sector[step]]), after[step]
    return keys


_SECTOR_ADVICE = (
    " If they differ only in sectors that hold no block, as symmray's may, give both tensors the "
    "whole legs with x.project(sparse.structure(legs, x.charge))."
)
_GRADIENT_ADVICE = (
    " conj() flips the legs. To conjugate only the values, as a step along a gradient g needs, "
    "write jax.tree.map(jnp.conj, g)."
)


def _advice(a: Leg, b: Leg) -> str:
    return _SECTOR_ADVICE * (a.dual == b.dual and a.sectors.keys() != b.sectors.keys())


def _obeys(structure: Structure, rule: ChargeRule) -> bool:
    axes = tuple(tuple(leg.sectors.items()) for leg in rule.legs)
    return structure.axes == axes and bool(rule.allows(structure.indices.values).all())


def rule_of_sum(
    op: str, first: Structure, second: Structure, union: Structure
) -> ChargeRule | None:
    """Bare labels take the other tensor's legs, if those allow their blocks."""
    a, b = first.rule, second.rule
    if a is None or b is None:
        return rule if (rule := a or b) and _obeys(union, rule) else None
    advice = _GRADIENT_ADVICE * (a == b.conjugated())
    differences = [
        f"axis {axis} is {x} in the first and {y} in the second.{advice or _advice(x, y)}"
        for axis, (x, y) in enumerate(zip(a.legs, b.legs, strict=True))
        if not are_duals(x, y.conj())
    ]
    if a.charge != b.charge:
        differences.append(f"their charges are {a.charge!r} and {b.charge!r}.{advice}")
    if differences:
        raise ValueError(
            f"{op}: the tensors must have the same legs and charge, but {differences[0]}"
        )
    return a


@planned
def check_projection(op: str, source: Structure, result: Structure) -> None:
    """Blocks may be left out, but not because the charges would forbid them."""
    a, b = source.rule, result.rule
    if a is None or b is None or len(a.legs) != len(b.legs):
        return
    if a.symmetry == b.symmetry:
        legs = (Leg(x.sectors, y.dual, y.symmetry) for x, y in zip(a.legs, b.legs, strict=True))
        if replace(b, legs=tuple(legs)).allows(source.indices.values).all():
            return
    elif set(source.keys) <= set(result.keys):
        return
    raise ValueError(
        f"{op}: the tensor's blocks would be lost, since it has the charge {a.charge!r} and the "
        f"duals {[x.dual for x in a.legs]}, and the structure has {b.charge!r} and "
        f"{[x.dual for x in b.legs]}. Use sparse.structure(x.legs, x.charge)."
    )


def rule_of_product(
    op: str, structures: Mapping[str, Structure], terms: Sequence[Labels], output: Labels
) -> ChargeRule | None:
    """None if an operand has bare labels, or a label neither joins two legs nor just stays.

    A vector of bare labels, such as singular values, only scales the leg that has its label.
    """
    rules = [x.rule for x in structures.values() if x.rule]
    if not rules or any(len(x.axes) > 1 and not x.rule for x in structures.values()):
        return None
    symmetry = rules[0].symmetry
    if others := [rule.symmetry for rule in rules if rule.symmetry != symmetry]:
        raise ValueError(
            f"{op}: the tensors must share a symmetry, got {symmetry} and {others[0]}."
        )

    ends: dict[int, list[tuple[str, Leg]]] = defaultdict(list)
    weights: list[tuple[int, Sectors]] = []
    for (name, x), labels in zip(structures.items(), terms, strict=True):
        if x.legs is None:
            weights += zip(labels, x.axes, strict=True)
        for axis, (label, leg) in enumerate(zip(labels, x.legs or (), strict=False)):
            ends[label].append((f"axis {axis} of {name}", leg))
    for label, pair in ends.items():
        if len(pair) == 2 and label not in output and not are_duals(pair[0][1], pair[1][1]):
            (first, a), (second, b) = pair
            raise ValueError(
                f"{op}: contracted legs must be each other's conj(), but {first} is {a} and "
                f"{second} is {b}.{_advice(a, b.conj())}"
            )
    if any(len(each) + (label in output) != 2 for label, each in ends.items()):
        return None
    for label, sectors in weights:
        if label not in ends or not dict(sectors).items() <= ends[label][0][1].sectors.items():
            return None
    charge = as_charge(symmetry, sum(np.atleast_1d(rule.charge) for rule in rules))
    return ChargeRule(symmetry, tuple(ends[label][0][1] for label in output), charge)
