"""Running a network's small contractions together: a launch costs more than any one of them."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tenferro_jax._plan.network.divisions import StepDivision, division_of
from tenferro_jax._plan.network.occupancy import occupancy_of, thinned_levels
from tenferro_jax._plan.network.small_steps import ARENA, Place, SmallStep, SmallSteps
from tenferro_jax._plan.problem import OUT, Contraction
from tenferro_jax._plan.shapes import round_up
from tenferro_jax._plan.steps import Buffer, Constant, Plan, Step
from tenferro_jax._plan.target import KIB, Target

_FEWEST_STEPS = 3  # the counters must be zeroed first, which costs about a launch
_MOST_STEPS = 2048
_MOST_BYTES = 32 * KIB * KIB  # that one launch keeps alive, and that wait for their turn
_ALIGNMENT = 256


class Product(NamedTuple):
    """out = lhs . rhs + addend, by the names of their buffers."""

    problem: Contraction
    lhs: str
    rhs: str
    addend: str | None
    out: str
    produces: str  # for `explain`

    @property
    def inputs(self) -> list[str]:
        return [name for name in (self.lhs, self.rhs, self.addend) if name is not None]

    @property
    def result(self) -> Buffer:
        return Buffer(self.out, self.problem.sizes[OUT], self.problem.arithmetic.dtypes[OUT])


def share_launches(
    products: Sequence[Product], results: Sequence[str], target: Target
) -> list[Product | Plan]:
    """In a new order: a plan for each shared launch, and the products that need their own.

    Small products collect in a group, which is launched when a large one needs one of them. Later
    small products whose operands are ready join it then. Their results live longer than they
    otherwise would, so one limit holds for all such early results together.
    """
    uses = Counter(name for product in products for name in product.inputs)
    uses.update(results)
    sizes = {product.out: product.result.bytes for product in products}
    unwritten = set(sizes)
    divisions = [division_of(product.problem, target) for product in products]
    order: list[Product | Plan] = []
    group = _Group(uses, sizes, target)
    early: dict[str, int] = {}  # what has been taken along, and the position that it came from

    def is_due(position: int) -> bool:
        return products[position].out in unwritten

    def place(position: int) -> None:
        product, division = products[position], divisions[position]
        unwritten.remove(product.out)
        if division is None:
            order.append(product)
        else:
            group.add(product, division)

    def take_along(position: int) -> None:
        for name in [name for name, turn in early.items() if turn < position]:
            del early[name]
        waiting = sum(sizes[name] for name in early)
        if waiting > _MOST_BYTES // 2:  # a few at a time would not be worth a shared launch
            return
        for later in filter(is_due, range(position, len(products))[:_MOST_STEPS]):
            if waiting > _MOST_BYTES:
                return
            product = products[later]
            if group.admits(divisions[later]) and unwritten.isdisjoint(product.inputs):
                place(later)
                early[product.out] = later
                waiting += sizes[product.out]

    for position in filter(is_due, range(len(products))):
        if group.must_close_before(products[position], divisions[position]):
            take_along(position)
            order += group.launches()
            group = _Group(uses, sizes, target)
        place(position)
    return order + group.launches()


class _Group:
    """The products of one launch."""

    def __init__(self, uses: Counter[str], sizes: dict[str, int], target: Target) -> None:
        self._uses, self._sizes, self._target = uses, sizes, target
        self._members: list[tuple[Product, StepDivision]] = []
        self._levels: dict[str, int] = {}  # of what the products write
        self._reads: dict[str, None] = {}  # from outside
        self._uses_left: dict[str, int] = {}  # of what the products write and later ones need
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return (
            len(self._reads) + len(self._uses_left) + 4 > ARENA  # a product adds up to four
            or len(self._members) == _MOST_STEPS
            or self._bytes > _MOST_BYTES
        )

    def admits(self, division: StepDivision | None) -> bool:
        if division is None or self.is_full:
            return False
        return not self._members or division.real == self._members[0][1].real

    def must_close_before(self, product: Product, division: StepDivision | None) -> bool:
        if division is not None:
            return not self.admits(division)
        return self.is_full or any(name in self._levels for name in product.inputs)

    def add(self, product: Product, division: StepDivision) -> None:
        self._members.append((product, division))
        level = 0
        for name in product.inputs:
            if name in self._levels:
                level = max(level, self._levels[name] + 1)
                self._uses_left[name] -= 1
                if not self._uses_left[name]:
                    del self._uses_left[name]
            elif name not in self._reads:
                self._reads[name] = None
                self._bytes += self._sizes.get(name, 0)
        self._levels[product.out], self._uses_left[product.out] = level, self._uses[product.out]
        self._bytes += self._sizes[product.out]

    def launches(self) -> list[Product | Plan]:
        if len(self._members) < _FEWEST_STEPS:
            return [product for product, _ in self._members]
        # Blocks start in this order. Level by level, none waits while another could work.
        members = sorted(self._members, key=lambda member: self._levels[member[0].out])
        levels = [self._levels[product.out] for product, _ in members]
        divisions = thinned_levels([division for _, division in members], levels, self._target)
        kept = [product.result for product, _ in members if product.out in self._uses_left]
        reads = [*self._reads, *[None] * (ARENA - len(self._reads) - len(kept))]
        positions = {name: i for i, name in enumerate([*reads, *(buffer.name for buffer in kept)])}

        places = {name: Place(positions[name]) for name in self._reads}
        steps, arena_bytes = [], 0
        for number, ((_, lhs, rhs, addend, out, _), _) in enumerate(members):
            if out in positions:
                places[out] = Place(positions[out], 0, number)
            else:
                places[out] = Place(ARENA, arena_bytes, number)
                arena_bytes += round_up(self._sizes[out], _ALIGNMENT)
            operands = places[lhs], places[rhs], places[addend] if addend else None
            steps.append(SmallStep(divisions[number], *operands, places[out]))

        name = members[0][0].out
        scratch = (
            Buffer(f"{name}: arena", max(1, arena_bytes), np.dtype("uint8")),
            Buffer(f"{name}: counters", len(steps) + 1, np.dtype("uint32"), zeroed=True),
        )
        depth = levels[-1] + 1
        kernel = SmallSteps(tuple(steps), depth, occupancy_of(divisions, depth, self._target))
        tables = [
            Constant(f"{name}: {x}", t.tobytes(), t.dtype) for x, t in kernel.tables().items()
        ]
        produces = members[-1][0].produces if len(kept) == 1 else f"{len(kept)} tensors"
        arguments = (*(table.name for table in tables), *reads)
        step = Step(kernel, arguments, (*kept, *scratch), produces=produces)
        return [Plan((step,), tuple(tables))]
