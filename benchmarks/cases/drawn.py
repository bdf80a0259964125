"""Fresh cases of the same kinds as the stored ones, drawn from a seed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import log, prod
from random import Random
from string import ascii_letters

import numpy as np

from benchmarks.cases.stored import Case, pair, permutation
from examples.contract_network import DTYPES, Network, random_circuit
from tenferro_jax._ops.network.paths import path_in_order

_BYTES = 400e6  # of the largest tensor, at most: several times any GPU's cache


def draw_cases(seed: int) -> Iterator[Case]:
    random = Random(seed)
    for kind in (_permutations, _qubit_like_pairs, _uneven_pairs):
        yield from kind(random)
    circuit, _ = random_circuit(24, 8, np.random.default_rng(seed))
    yield Case("networks", "circuit", _with_path(circuit))
    yield Case("networks", "lattice", lattice(random))


def _permutations(random: Random) -> Iterator[Case]:
    for rank in (2, 3, 4, 5, 6, 8, 11):
        dtype = random.choice(DTYPES)
        shape = _shape(random, rank, _elements(dtype))
        yield permutation(f"rank{rank}", dtype, shape, _reordered(random, rank))
    for extent in (2, 3, 5):
        dtype = random.choice(DTYPES)
        rank = int(log(_elements(dtype), extent))
        yield permutation(f"extent{extent}", dtype, [extent] * rank, _reordered(random, rank))


def _qubit_like_pairs(random: Random) -> Iterator[Case]:
    for targets in (1, 2, 3, 5):
        yield _gate(random, targets)
    for extent, n, k, batch in (
        (2, 2, 3, 0),
        (2, 4, 4, 0),
        (2, 3, 2, 4),
        (2, 6, 6, 0),
        (3, 2, 3, 0),
        (4, 2, 1, 1),
    ):
        dtype = random.choice(DTYPES)
        m = int(log(_elements(dtype), extent)) - max(n, k) - batch
        sides = [[extent] * count for count in (batch, m, n, k)]
        yield _scattered(random, f"m{m}_n{n}_k{k}_b{batch}_extent{extent}", dtype, *sides)


def _uneven_pairs(random: Random) -> Iterator[Case]:
    for name, most_n, most_k in (
        ("thin", 8, 8),
        ("mpo", 24, 24),
        ("ttm", 40, 96),
        ("middle", 128, 128),
    ):
        dtype = random.choice(DTYPES)
        n, k = (
            _shape(random, random.randint(1, 2), random.randint(x // 2, x))
            for x in (most_n, most_k)
        )
        m = _shape(random, random.randint(2, 4), _elements(dtype) / max(prod(n), prod(k)))
        yield _scattered(random, name, dtype, [], m, n, k)

    dtype = random.choice(DTYPES)
    m, n = ([random.randint(2, 12)] for _ in "mn")
    yield _scattered(
        random, "long_sum", dtype, [], m, n, _shape(random, 4, _elements(dtype) / max(m + n))
    )
    m, n = (_shape(random, 3, _elements(dtype) ** 0.5) for _ in "mn")
    yield _scattered(random, "outer", dtype, [], m, n, [random.randint(8, 32)])
    yield _scattered(
        random, "large", random.choice(DTYPES), [], *(_shape(random, 2, 3000) for _ in "mnk")
    )
    for name, spec in (("batch_outermost", "bik,bkj->bij"), ("batch_innermost", "ikb,kjb->ijb")):
        dtype = random.choice(DTYPES)
        extents = {x: random.randint(2, 12) for x in "ijk"}
        extents["b"] = int(_elements(dtype) / max(extents.values()) ** 2)
        yield _pair(name, dtype, spec, extents)


def small_pairs(seed: int, count: int = 40) -> Iterator[Case]:
    """They move 0.1 to 30 MB, evenly on a logarithmic scale, and have up to eight axes."""
    random = Random(seed)
    for number in range(count):
        dtype, wanted = random.choice(DTYPES), 1e5 * 300 ** random.random()
        has_batch, moved = random.random() < 0.3, 0
        while not max(1e5, wanted / 1.3) <= moved <= min(3e7, wanted * 1.3):
            sides: list[list[int]] = [[] for _ in range(4)]
            for side in (
                [0] * has_batch
                + [1, 2, 3]
                + random.choices([1, 2, 3], k=random.randint(0, 5 - has_batch))
            ):
                sides[side].append(round(2 ** random.uniform(1, 8)))
            batch, m, n, k = map(prod, sides)
            moved = batch * (m * k + k * n + m * n) * np.dtype(dtype).itemsize
        yield _scattered(random, f"small{number}", dtype, *sides)


def _elements(dtype: str) -> float:
    return _BYTES / np.dtype(dtype).itemsize


def _shape(random: Random, rank: int, size: float) -> list[int]:
    """Uneven extents whose product is close to `size`."""
    shape = []
    for left in range(rank, 0, -1):
        spread = random.uniform(0.6, 1.3) if left > 1 else 1
        shape.append(max(2, int(size ** (spread / left))))
        size /= shape[-1]
    return random.sample(shape, rank)


def _reordered(random: Random, rank: int) -> list[int]:
    order = random.sample(range(rank), rank)
    return order[::-1] if order == sorted(order) else order


def _pair(name: str, dtype: str, spec: str, extents: dict[str, int]) -> Case:
    terms = spec.partition("->")[0].split(",")
    return pair(name, dtype, spec, [[extents[x] for x in term] for term in terms])


def _gate(random: Random, targets: int) -> Case:
    dtype = random.choice(("complex64", "complex128"))
    state = ascii_letters[: int(log(_elements(dtype), 2))]
    old, new = "".join(random.sample(state, targets)), ascii_letters[-targets:]
    spec = f"{new}{old},{state}->{state.translate(str.maketrans(old, new))}"
    return _pair(f"gate{targets}", dtype, spec, dict.fromkeys(state + new, 2))


def _scattered(random: Random, name: str, dtype: str, *sides: Sequence[int]) -> Case:
    """Batch, row, column and summed axes of these extents, in random order in each tensor."""
    letters = iter(ascii_letters)
    batch, m, n, k = ({next(letters): extent for extent in side} for side in sides)
    terms = ([*batch, *a, *b] for a, b in ((m, k), (k, n), (m, n)))
    spec = "{},{}->{}".format(*("".join(random.sample(term, len(term))) for term in terms))
    return _pair(name, dtype, spec, batch | m | n | k)


def lattice(random: Random) -> Network:
    """A closed square lattice, swept row by row."""
    bond, width = random.choice(((3, 13), (4, 10), (6, 8)))
    height = width + random.randint(0, 2)
    sites: dict[tuple[int, int], list[int]] = {
        (x, y): [] for y in range(height) for x in range(width)
    }
    bonds = [(a, b) for a in sites for b in ((a[0] + 1, a[1]), (a[0], a[1] + 1)) if b in sites]
    for label, ends in enumerate(bonds):
        for site in ends:
            sites[site].append(label)
    return _with_path(Network(random.choice(DTYPES), list(sites.values()), [], [bond] * len(bonds)))


def gates_on_a_state(random: Random, qubits: int, depth: int) -> Case:
    """Layers of two-qubit gates, each on a fresh pairing of the qubits, applied in gate order."""
    wires = list(range(qubits))
    inputs, labels = [list(wires)], qubits
    for _ in range(depth):
        order = random.sample(range(qubits), qubits)
        for a, b in zip(order[::2], order[1::2], strict=False):
            inputs.append([labels, labels + 1, wires[a], wires[b]])
            wires[a], wires[b], labels = labels, labels + 1, labels + 2
    network = Network("complex64", inputs, wires, [2] * labels)
    return Case("networks", f"gates_q{qubits}", _with_path(network))


def _with_path(network: Network) -> Network:
    """Absorbs the tensors one at a time, in the order in which they were made."""
    return replace(network, path=path_in_order(len(network.inputs)))
