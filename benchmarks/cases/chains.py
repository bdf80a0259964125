"""Random states of a spin chain and of a Hubbard cylinder, ready for DMRG in their middle."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from itertools import product
from math import comb
from typing import Any, NamedTuple

import numpy as np

from benchmarks.cases.symmetric import random_tensor
from examples import symmetric_dmrg as dmrg
from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg

HOPPING, REPULSION, HOLES = 1.0, 8.0, 2

# A charge counts the electrons, and twice their spin. The states are: empty, down, up and both.
_GROUP = "U1", "U1"
_ORBITAL = Leg({(0, 0): 1, (1, -1): 1, (1, 1): 1, (2, 0): 1}, symmetry=_GROUP)
_LOWER, _PARITY = np.eye(2, k=1), np.diag([1.0, -1])
_REMOVE = {1: np.kron(_LOWER, np.eye(2)), -1: np.kron(_PARITY, _LOWER)}  # by spin
_STRING = np.kron(_PARITY, _PARITY)


class Model(NamedTuple):
    lattice: tuple[int, ...]  # the spins of a chain, or the length and the width of a cylinder
    mpo: list[BlockTensor]
    edges: tuple[BlockTensor, BlockTensor]
    # For a bond: each charge's most states, and its weight in a ground state.
    spectrum: Callable[[int], dict[Any, tuple[int, float]]]


def heisenberg(sites: int) -> Model:
    def spectrum(before: int) -> dict[Any, tuple[int, float]]:
        reach = min(before, sites - before)
        spins = {2 * up - reach: comb(reach, up) for up in range(reach + 1)}
        return {q: (most, np.exp(-(q**2) / 18)) for q, most in spins.items()}

    return Model((sites,), [dmrg.heisenberg_mpo()] * sites, dmrg.boundaries(sites), spectrum)


def hubbard(length: int, width: int) -> Model:
    """A width of 1 is a chain. Signs are those of Jordan and Wigner's strings."""
    sites, each = length * width, (length * width - HOLES) // 2

    def spectrum(before: int) -> dict[Any, tuple[int, float]]:
        mean, found = 2 * each * before / sites, {}
        for up, down in product(range(each + 1), repeat=2):
            ways = [comb(before, up) * comb(before, down)]
            ways.append(comb(sites - before, each - up) * comb(sites - before, each - down))
            weight = np.exp(-((up + down - mean) ** 2) / 4 - (up - down) ** 2 / 8)
            found[up + down, up - down] = min(ways), weight
        return found

    mpo, ends = (
        _hubbard_mpo(length, width),
        [Leg({(n, 0): 1}, symmetry=_GROUP) for n in (0, 2 * each)],
    )
    (first, *_), (_, last, *_) = mpo[0].legs or (), mpo[-1].legs or ()
    legs = [first.conj(), ends[0], ends[0].conj()], [ends[1], last.conj(), ends[1].conj()]
    left, right = (BlockTensor(np.ones(1), sparse.structure(x)) for x in legs)
    return Model((length, width), mpo, (left, right), spectrum)


def _hubbard_mpo(length: int, width: int) -> list[BlockTensor]:
    sites = length * width
    hops = {(i, i + width) for i in range(sites - width)}
    around = ((i, i - i % width + (i + 1) % width) for i in range(sites) if width > 1)
    hops |= {(min(pair), max(pair)) for pair in around}

    def states(bond: int) -> dict[Any, int]:
        """Before any term, after one, or within a hop: what it has moved, and where it began."""
        origins = {i for i, j in hops if i < bond <= j}
        names = [((n, n * spin), i) for i in origins for n in (1, -1) for spin in (1, -1)]
        names += [((0, 0), -2)] * (bond < sites) + [((0, 0), -1)] * (bond > 0)
        return {name: position for position, name in enumerate(sorted(names))}

    mpo, before, after = [], ((0, 0), -2), ((0, 0), -1)
    for site in range(sites):
        entries: dict[Any, np.ndarray] = {(x, x): np.eye(4) for x in (before, after)}
        entries[before, after] = REPULSION * np.diag([0.0, 0, 0, 1])
        for n, spin in product((1, -1), repeat=2):
            first = _REMOVE[spin].T @ _STRING if n > 0 else _STRING @ _REMOVE[spin]
            entries[before, ((n, n * spin), site)] = -HOPPING * first
            for origin in range(site):
                hop = (n, n * spin), origin
                entries[hop, hop] = _STRING
                if (origin, site) in hops:
                    entries[hop, after] = _REMOVE[spin] if n > 0 else _REMOVE[spin].T
        left, right = states(site), states(site + 1)
        dense = np.zeros((len(left), len(right), 4, 4))
        for (a, b), matrix in entries.items():
            if a in left and b in right:
                dense[left[a], right[b]] = matrix
        bonds = [Leg(Counter(q for q, _ in x), symmetry=_GROUP) for x in (left, right)]
        legs = [bonds[0], bonds[1].conj(), _ORBITAL, _ORBITAL.conj()]
        mpo.append(BlockTensor.from_dense(dense, sparse.structure(legs)))
    return mpo


def _bond(model: Model, position: int, size: int, rng: np.random.Generator) -> Leg:
    """Each seed gives other sizes, in the same sectors."""
    spectrum = model.spectrum(position)
    most, weights = np.array([(min(n, size), weight) for n, weight in spectrum.values()]).T
    trials = np.minimum(np.outer(size * 1.01 ** np.arange(-600, 1500), weights), most).astype(int)
    sizes = trials[np.argmax(trials.sum(axis=1) >= min(size, trials[-1].sum()))]
    drawn = np.rint(sizes * rng.uniform(0.9, 1.1, len(sizes))).clip(None, most).astype(int)
    symmetry = (model.mpo[0].legs or ())[0].symmetry
    return Leg(
        {q: n for q, n in zip(spectrum, drawn.tolist(), strict=True) if n}, symmetry=symmetry
    )


def random_state(model: Model, bond: int, centre: int, seed: int) -> list[BlockTensor]:
    """Normalised, with isometries on both sides of `centre`."""
    rng, sites, physical = np.random.default_rng(seed), len(model.mpo), (model.mpo[0].legs or ())[2]
    bonds = [_bond(model, i, bond, rng) for i in range(sites + 1)]
    state = [random_tensor(rng, bonds[i], physical, bonds[i + 1].conj()) for i in range(sites)]
    for i in range(sites - 1, 0, -1):
        rest, _, state[i], *_ = sparse.split("asb->ak,ksb", state[i], method="lq", normalize=True)
        state[i - 1] = sparse.tensordot(state[i - 1], rest, 1)
    for i in range(centre):
        state[i], _, rest, *_ = sparse.split("asb->ask,kb", state[i], method="qr", normalize=True)
        state[i + 1] = sparse.tensordot(rest, state[i + 1], 1)
    state[centre] /= state[centre].norm()
    return state


class Centre:
    def __init__(self, model: Model, bond: int, updates: int = 2, seed: int = 0) -> None:
        self.model, self.bond, (mpo, middle) = model, bond, (model.mpo, len(model.mpo) // 2 - 1)
        self.updated = range(middle, middle + updates)
        self.state = random_state(model, bond, middle, seed)
        self.pair_mpos = {i: dmrg.two_site_mpo(*mpo[i : i + 2]) for i in self.updated}
        (self.left, right), self.rights = model.edges, {}
        for i in range(middle):
            self.left = dmrg.from_the_left(self.left, self.state[i], mpo[i])
        for i in range(len(mpo) - 1, middle + 1, -1):
            right = dmrg.from_the_right(right, self.state[i], mpo[i])
            if i - 2 in self.updated:
                self.rights[i - 2] = right

    def run(self) -> tuple[list[float], dict[str, float]]:
        """The energies, and the mean seconds of an update's parts."""
        energies, seconds = [], defaultdict[str, float](float)

        def timed(part: str, function: Callable[..., Any], *arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            finish()
            seconds[part] += (time.perf_counter() - start) / len(self.updated)
            return result

        left, site = self.left, self.state[self.updated[0]]
        finish()
        for i in self.updated:
            pair = timed("pair", sparse.tensordot, site, self.state[i + 1], 1)
            tensors = left, self.pair_mpos[i], self.rights[i], pair
            energy, pair, _ = timed("Lanczos", dmrg.lowest_state, *tensors)
            isometry, _, site, *_ = timed("split", dmrg.split_pair, pair, self.bond, "right")
            left = timed("environment", dmrg.from_the_left, left, isometry, self.model.mpo[i])
            energies.append(float(energy))
        return energies, seconds


def finish() -> None:
    """Waits for the device, with the least work that does."""
    float(-_one())


@cache
def _one() -> BlockTensor:
    return BlockTensor.from_blocks({(): np.ones(())})
