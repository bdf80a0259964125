"""The path that `optimize="auto"` chooses, by the cost model's estimates."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax._ops.core.precision import Numerics
from tenferro_jax._ops.core.subscripts import Equation
from tenferro_jax._ops.network.default_path import fastest_path
from tenferro_jax._ops.network.paths import find_route
from tenferro_jax._plan.network import planned_seconds
from tenferro_jax._plan.network.tree import Tree
from tenferro_jax._plan.problem import FULL
from tenferro_jax._plan.target import target_for
from tests.support import slow

pytestmark = pytest.mark.jax_free
TARGET, DTYPE = target_for(90), np.dtype("float32")


def drawn_equation(number):
    """Three to eight operands, with labels that two or three of them share."""
    rng = np.random.default_rng(number)
    while True:
        count = rng.integers(3, 9)
        extents = np.rint(2 ** rng.uniform(1, 9, rng.integers(count, 2 * count))).astype(int)
        owners = [rng.choice(count, rng.choice([1, 2, 2, 2, 3]), replace=False) for _ in extents]
        inputs = [tuple(x for x, each in enumerate(owners) if i in each) for i in range(count)]
        output = tuple(x for x, each in enumerate(owners) if len(each) == 1 or rng.random() < 0.1)
        sizes = [extents[list(term)].prod(dtype=float) for term in (*inputs, output)]
        if all(inputs) and 2**16 < max(sizes) < 2**28:
            return Equation(tuple(inputs), output, tuple(extents.tolist()))


def lattice(side, bond):
    bonds = [(i, i + 1) for i in range(side**2) if (i + 1) % side]
    bonds += [(i, i + side) for i in range(side**2 - side)]
    inputs = tuple(tuple(x for x, ends in enumerate(bonds) if i in ends) for i in range(side**2))
    return Equation(inputs, (), (bond,) * len(bonds))


def default_path(equation):
    numerics = Numerics((DTYPE,) * len(equation.inputs), DTYPE, FULL)
    return fastest_path(equation, numerics, TARGET, is_eager=False)


def seconds(equation, optimize):
    tree = Tree(
        equation.inputs, [DTYPE] * len(equation.inputs), equation.output, equation.extents, DTYPE
    )
    tree.along(find_route("test", equation, optimize).path)
    return planned_seconds(tree, TARGET)


@pytest.mark.parametrize("numbers", [range(20), *slow(range(20, 200))], ids=str)
def test_it_is_not_much_slower_than_greedy_or_dp(numbers):
    for equation in map(drawn_equation, numbers):
        best = min(seconds(equation, name) for name in ("greedy", "dp"))
        assert seconds(equation, default_path(equation)) <= 1.1 * best, equation


def test_it_counts_memory_traffic_and_a_named_optimizer_does_not():
    shapes = (48, 4, 8192), (48, 8192, 192), (48, 8192)
    operands = [jax.ShapeDtypeStruct(shape, DTYPE) for shape in shapes]

    def moved(**options):
        plan = tj.explain(lambda *xs: tj.einsum("nqt,ntf,nt->nqf", *xs, **options), *operands)
        return sum(kernel.bytes for kernel in plan.kernels)

    assert moved() < 340e6 < 900e6 < moved(optimize="optimal")


@pytest.mark.slow
def test_a_long_contraction_earns_a_longer_search():
    equation = lattice(6, 14)
    assert seconds(equation, default_path(equation)) < 0.8 * seconds(equation, "auto")


@pytest.mark.slow
def test_every_process_chooses_the_same():
    equations = "[lattice(6, 14), *map(drawn_equation, range(20))]"
    program = f"from {__name__} import *; print(*map(default_path, {equations}))"
    printed = {
        subprocess.check_output(
            [sys.executable, "-c", program], env={**os.environ, "PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(printed) == 1
