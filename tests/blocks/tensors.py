"""Small symmetric tensors for the tests."""

import numpy as np

from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg
from tests.support.reference import random

BOSON, FERMION = (Leg({0: 2, 1: 3, 2: 1}, fermionic=x) for x in (False, True))


def tensor(rng, *legs, charge=0, dtype="float64"):
    structure = sparse.structure(legs, charge)
    return BlockTensor(random(rng, (structure.size,), dtype), structure)


def dense(x):
    return np.asarray(x.todense())
