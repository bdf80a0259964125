"""A network as a straight-line program, in which each value is a sum of products of two others.

Derivatives and batches of such a program are such programs again, with at most twice its products.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.network.tree import FusedStem
from tenferro_jax._plan.problem import ComputeType, Labels
from tenferro_jax._scalar import real_dtype

VALUE_NAME = "value{}"  # of its buffer in a plan


class Value(NamedTuple):
    """A product is summed over the labels that its value lacks, and spread over the others."""

    labels: Labels
    dtype: np.dtype
    products: tuple[tuple[int, int], ...] = ()  # of earlier values; none for an operand


@dataclass(frozen=True)
class Network:
    extents: tuple[int, ...]  # by label
    values: tuple[Value, ...]  # the operands first
    results: tuple[int, ...]
    compute: ComputeType

    def __repr__(self) -> str:
        products = sum(len(value.products) for value in self.values)
        return f"<{products} products of {self.operand_count} operands>"

    @property
    def operand_count(self) -> int:
        return sum(not value.products for value in self.values)

    def shape(self, value: Value) -> tuple[int, ...]:
        return tuple(self.extents[label] for label in value.labels)

    def needed_outside(self, numbers: Collection[int]) -> list[int]:
        """Those of these values that are results, or that another value reads."""
        others = (value for number, value in enumerate(self.values) if number not in numbers)
        needed = {*self.results, *(x for value in others for pair in value.products for x in pair)}
        return [number for number in numbers if number in needed]

    def depending_on(self, operands: Iterable[int]) -> set[int]:
        """These operands, and every value that they go into."""
        found = set(operands)
        for number, value in enumerate(self.values):
            if any(a in found or b in found for a, b in value.products):
                found.add(number)
        return found

    def batched(self, size: int, dims: Sequence[int | None]) -> "Network":
        """A value that depends on a mapped operand is mapped along its first axis."""
        label = len(self.extents)
        values: list[Value] = []
        for position, value in enumerate(self.values):
            mapped = any(label in values[x].labels for pair in value.products for x in pair)
            dim = 0 if mapped else None if value.products else dims[position]
            if dim is not None:
                value = value._replace(labels=(*value.labels[:dim], label, *value.labels[dim:]))
            values.append(value)
        return replace(self, extents=(*self.extents, size), values=tuple(values))


def needed_for(
    values: Sequence[Value], wanted: Iterable[int], given: Collection[int] = ()
) -> tuple[list[int], list[int]]:
    """What `wanted` starts from, be it operands or `given`, and what is computed on the way."""
    needed, operands, computed = set(wanted), [], []
    for number in reversed(range(len(values))):
        if number not in needed:
            continue
        if number in given or not values[number].products:
            operands.append(number)
        else:
            computed.append(number)
            needed.update(*values[number].products)
    return operands[::-1], computed[::-1]


class Builder:
    """Adds values to a network's, and cuts new networks out of them all."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.values = list(network.values)
        self.shape = network.shape
        self.one: int | None = None  # an operand, if a value needs it; the caller supplies it
        self.stems: list[FusedStem] = []

    def add(self, value: Value) -> int:
        self.values.append(value)
        return len(self.values) - 1

    def like(self, model: int, products: Iterable[tuple[int, int]] = ()) -> int:
        return self.add(self.values[model]._replace(products=tuple(products)))

    def times_one(self, value: int, dtype: np.dtype) -> tuple[int, int]:
        """The product by which a lone value enters a sum of this dtype."""
        if self.one is None:
            self.one = self.add(Value((), real_dtype(dtype)))
        return value, self.one

    def extract(
        self, results: Sequence[int], given: Collection[int] = ()
    ) -> tuple[Network, list[int]]:
        """What computes `results` with `given` as operands too, and its operands' numbers here."""
        operands, computed = needed_for(self.values, results, given)
        new = {old: position for position, old in enumerate(operands + computed)}
        values = [self.values[number]._replace(products=()) for number in operands]
        for labels, dtype, products in (self.values[number] for number in computed):
            values.append(Value(labels, dtype, tuple((new[a], new[b]) for a, b in products)))
        renumbered = tuple(new[number] for number in results)
        return replace(self._network, values=tuple(values), results=renumbered), operands

    def add_tangents(self, moving: Iterable[int]) -> dict[int, int]:
        """The tangent of every value that has one. Those of the `moving` operands are operands."""
        tangents = {operand: self.like(operand) for operand in moving}
        for number, value in enumerate(self._network.values):
            products = [(tangents[a], b) for a, b in value.products if a in tangents]
            products += [(a, tangents[b]) for a, b in value.products if b in tangents]
            if products:
                tangents[number] = self.like(number, products)
        return tangents

    def add_cotangents(self, linear: Iterable[int], seeds: Mapping[int, int]) -> dict[int, int]:
        """The cotangent of every value that has one, given the operands that hold the results'."""
        values = self._network.values
        linear = self._network.depending_on(linear)
        reached = linear.intersection(seeds)
        uses: Counter[int] = Counter()
        for number in reversed(range(len(values))):
            if number in reached:
                factors = [x for pair in values[number].products for x in pair if x in linear]
                uses.update(factors)
                reached.update(factors)

        cotangents = {x: seed for x, seed in seeds.items() if x in linear and not uses[x]}
        terms = defaultdict(list)
        for number in sorted(reached, reverse=True):
            for a, b in values[number].products:
                factor, other = (a, b) if a in linear else (b, a)
                if factor not in linear:
                    continue
                terms[factor].append((cotangents[number], other))
                if len(terms[factor]) == uses[factor]:  # at once, so that what it reads can go
                    seeded = [seeds[factor]] if factor in seeds else []
                    own = [self.times_one(seed, values[factor].dtype) for seed in seeded]
                    cotangents[factor] = self.like(factor, terms[factor] + own)
        return cotangents
