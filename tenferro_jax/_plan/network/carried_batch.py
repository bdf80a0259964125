"""Carrying a batch through many small steps in one launch, and the tables of carried_batch.cuh.

Where a long label passes through step after step, its entries never meet. So each block takes a few
of them through all those steps, with their intermediates in shared memory, and waits for no other.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.network.program import VALUE_NAME, Network, Value, needed_for
from tenferro_jax._plan.network.small_steps import BUFFERS
from tenferro_jax._plan.shapes import ceil_div, round_up
from tenferro_jax._plan.steps import Buffer, Plan, Step, short_type
from tenferro_jax._plan.tables import address, table_constant
from tenferro_jax._plan.target import KIB, RESERVED_SHARED_BYTES, WARP, Target

ENTRIES_PER_THREAD = 4

_MOST_ENTRIES = 32  # of a block
_MOST_EARLY_BYTES = 4 * KIB * KIB  # of the values that are made before their turn
_MOST_TASKS = 1 << 13  # their table is part of the program
_TASK = struct.Struct("<" + 3 * "QII" + "4I")  # CarriedTask


@dataclass(frozen=True)
class CarriedBatch:
    dtype: np.dtype
    batch: int
    entries: int  # of the batch, for each block
    steps: int
    depth: int
    tasks: int  # each is a warp's part of a step
    shared_bytes: int
    bytes: int
    flops: int

    @property
    def strategy(self) -> str:
        return f"{self.steps} small contractions, {self.depth} deep, on a batch of {self.batch:,}"


class _CarriedTensor(NamedTuple):
    """As in carried_batch.cuh."""

    address: int
    entry_stride: int
    is_shared: bool


class Carried(NamedTuple):
    plan: Plan = Plan()
    members: Collection[int] = ()  # the values that it computes
    before: Collection[int] = ()  # those that it needs first


def carry_batch(network: Network, target: Target) -> Carried:
    """It is empty unless the commonest long label passes through enough steps."""
    model = target.tuning.carried_batch
    uses = Counter(x for value in network.values if value.products for x in value.labels)
    labels = [x for x, _ in uses.most_common() if network.extents[x] >= model.least_batch]
    if not labels or 0 in network.extents:
        return Carried()
    steps = _CarriedSteps(network, labels[0], target)
    plan = steps.plan() if len(steps.members) >= model.fewest_steps else None
    return Carried(plan, steps.members, steps.before) if plan else Carried()


class _CarriedSteps:
    """The small steps that keep a label.

    Their factors are operands, each other's results, or results of steps that never see it.
    """

    def __init__(self, network: Network, label: int, target: Target) -> None:
        self._network, self._label, self._target = network, label, target
        self._batch = network.extents[label]
        self._per_sm = round_up(ceil_div(self._batch, target.multiprocessors), ENTRIES_PER_THREAD)
        self.members: dict[int, Value] = {}
        batched = network.depending_on(i for i, x in enumerate(network.values) if label in x.labels)
        later = set[int]()  # the steps that must run after the launch
        for number, value in enumerate(network.values):
            if self._admits(value) and later.isdisjoint(value.products[0]):
                self.members[number] = value
            elif value.products and number in batched:
                later.add(number)

    @cached_property
    def before(self) -> set[int]:
        """The other steps whose results the members need."""
        _, computed = needed_for(self._network.values, self.members)
        return set(computed).difference(self.members)

    def _admits(self, value: Value) -> bool:
        if len(value.products) != 1 or self._label not in value.labels:
            return False
        model, factors = self._target.tuning.carried_batch, self._factors(value)
        first = next(iter(self.members.values()), value)  # it decides the dtype
        terms = self._size(self._summed(value))
        return (
            all(x.dtype == first.dtype for x in (value, *factors))
            and value.dtype.char in "fdFD"
            and len(set(value.labels)) == len(value.labels)
            and terms <= model.most_terms
            and self._per_sm * self._size(value.labels) * terms <= model.most_products
            and all(prod(self._network.shape(x)) < 1 << 31 for x in factors)
        )

    def _factors(self, value: Value) -> list[Value]:
        return [self._network.values[number] for number in value.products[0]]

    def _summed(self, value: Value) -> list[int]:
        labels = (label for factor in self._factors(value) for label in factor.labels)
        return [label for label in dict.fromkeys(labels) if label not in value.labels]

    def _size(self, labels: Iterable[int]) -> int:
        """For one entry of the batch."""
        return prod(self._network.extents[label] for label in labels if label != self._label)

    def plan(self) -> Plan | None:
        """None if the steps overfill a launch."""
        network, members = self._network, self.members
        dtype, kept = next(iter(members.values())).dtype, network.needed_outside(members)
        reads = sorted({x for value in members.values() for x in value.products[0]} - set(members))
        sizes = {number: prod(network.shape(network.values[number])) for number in (*reads, *kept)}
        early = (network.values[x] for x in (*kept, *network.needed_outside(self.before)))
        early_bytes = sum(prod(network.shape(x)) * x.dtype.itemsize for x in early)
        if not kept or len(sizes) > BUFFERS or early_bytes > _MOST_EARLY_BYTES:
            return None

        levels = self._levels()
        offsets, pitch = self._shared_offsets(levels, set(kept))
        room = (self._target.shared_for_copies - RESERVED_SHARED_BYTES) // (pitch * dtype.itemsize)
        entries = min(room - room % ENTRIES_PER_THREAD, self._per_sm, _MOST_ENTRIES)
        outputs = entries * sum(self._size(x.labels) for x in members.values())
        if not entries or outputs > _MOST_TASKS * WARP * ENTRIES_PER_THREAD:
            return None

        writes = tuple(Buffer(VALUE_NAME.format(number), sizes[number], dtype) for number in kept)
        padding = BUFFERS - len(sizes)
        tensors = {
            number: _CarriedTensor(offset, pitch, True) for number, offset in offsets.items()
        }
        for position, number in enumerate(sizes):
            stride = self._strides(number, is_shared=False)[self._label]
            tensors[number] = _CarriedTensor(int(address(padding + position, 0)), stride, False)
        tables = self._tables(levels, tensors, entries)
        constants = tuple(table_constant(f"{writes[0].name}: {x}", tables[x]) for x in tables)

        products = sum(self._size((*x.labels, *self._summed(x))) for x in members.values())
        kernel = CarriedBatch(
            dtype,
            self._batch,
            entries,
            steps=len(members),
            depth=len(levels),
            tasks=tables["tasks"].nbytes // _TASK.size,
            shared_bytes=entries * pitch * dtype.itemsize,
            bytes=sum(sizes.values()) * dtype.itemsize,
            flops=(8 if dtype.kind == "c" else 2) * self._batch * products,
        )
        names = *(x.name for x in constants), *[None] * padding, *map(VALUE_NAME.format, reads)
        only = short_type(dtype, network.shape(members[kept[0]]))
        produces = only if len(kept) == 1 else f"{len(kept)} tensors"
        return Plan((Step(kernel, names, writes, produces=produces),), constants)

    def _levels(self) -> list[list[int]]:
        """Each step runs as late as it can, so that its result takes shared memory briefly."""
        heights: dict[int, int] = defaultdict(int)
        for number, value in reversed(self.members.items()):
            for factor in value.products[0]:
                heights[factor] = max(heights[factor], heights[number] + 1)
        levels = defaultdict(list)
        for number in self.members:
            levels[heights[number]].append(number)
        return [levels[height] for height in sorted(levels, reverse=True)]

    def _shared_offsets(
        self, levels: Sequence[Sequence[int]], kept: set[int]
    ) -> tuple[dict[int, int], int]:
        """Where one entry's intermediates lie, by first fit; and the pitch between entries."""
        last_read = {
            factor: level
            for level, numbers in enumerate(levels)
            for number in numbers
            for factor in self.members[number].products[0]
        }
        offsets, pitch = {}, 1
        taken: list[tuple[int, int, int]] = []  # start, end and the last level
        for level, numbers in enumerate(levels):
            taken = [span for span in taken if span[2] >= level]
            for number in (x for x in numbers if x not in kept):
                offset, size = 0, self._size(self.members[number].labels)
                for start, end, _ in sorted(taken):
                    if offset + size <= start:
                        break
                    offset = end
                taken.append((offset, offset + size, last_read.get(number, level)))
                offsets[number], pitch = offset, max(pitch, offset + size)
        return offsets, pitch | 1  # an odd pitch spreads the entries over the banks

    def _strides(self, number: int, is_shared: bool) -> Counter[int]:
        strides: Counter[int] = Counter()
        stride = 1
        for label in reversed(self._network.values[number].labels):
            if not (is_shared and label == self._label):
                strides[label] += stride
                stride *= self._network.extents[label]
        return strides

    def _tables(
        self, levels: Sequence[Sequence[int]], tensors: Mapping[int, _CarriedTensor], entries: int
    ) -> dict[str, np.ndarray]:
        tasks, ends, length = [], [], 0
        starts: dict[bytes, int] = {}  # steps of one shape share their rows of offsets
        for numbers in levels:
            for number in numbers:
                value = self.members[number]
                factors = sorted(value.products[0], key=lambda x: not tensors[x].entry_stride)
                lhs_rhs_out = *factors, number
                strides = [self._strides(x, tensors[x].is_shared) for x in lhs_rhs_out]
                outputs = self._offsets([x for x in value.labels if x != self._label], strides)
                terms = self._offsets(self._summed(value), strides)
                if (rows := outputs.tobytes() + terms.tobytes()) not in starts:
                    starts[rows], length = length, length + len(outputs) + len(terms)
                fields = [field for x in lhs_rhs_out for field in tensors[x]]
                tasks += [
                    _TASK.pack(*fields, first, len(outputs), len(terms), starts[rows])
                    for first in range(0, len(outputs) * entries // ENTRIES_PER_THREAD, WARP)
                ]
            ends.append(len(tasks))
        shape = [self._batch, entries, len(ends), *ends]
        return {
            "shape": np.array(shape + [0] * (len(shape) % 2), np.uint32),
            "tasks": np.frombuffer(b"".join(tasks), np.uint64),
            "offsets": np.frombuffer(b"".join(starts), np.uint64),
        }

    def _offsets(self, labels: Sequence[int], strides: Sequence[Mapping[int, int]]) -> np.ndarray:
        """A row of CarriedOffsets for each point along the labels."""
        rows = np.zeros((1, 4), np.uint32)
        for label in labels:
            steps = np.outer(range(self._network.extents[label]), [*(x[label] for x in strides), 0])
            rows = (rows[:, None] + steps.astype(np.uint32)).reshape(-1, 4)
        return rows
