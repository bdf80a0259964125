"""What the planner does to a network changes neither its value nor its peak."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tenferro_jax._ops.network.paths import path_in_order
from tenferro_jax._plan.network import launches, orders, program_of, rooting, stems
from tenferro_jax._plan.network.schedule import plan_network
from tenferro_jax._plan.network.small_steps import BUFFERS, SmallSteps
from tenferro_jax._plan.network.tree import Tree
from tenferro_jax._plan.target import target_for

pytestmark = pytest.mark.jax_free

TARGET = target_for(90)
FLOAT = np.dtype("float64")


@st.composite
def trees(draw):
    """A large tensor that absorbs factors, some of which share a label with many others."""
    extents = draw(st.lists(st.sampled_from([2, 3, 1]), min_size=7, max_size=9))
    wires = list(range(len(extents)))
    inputs = [tuple(wires)]
    for _ in range(draw(st.integers(2, 12))):
        touched = draw(st.lists(st.sampled_from(wires), max_size=2, unique=True))
        closed = touched[: draw(st.integers(0, 2))]
        opened = list(range(len(extents), len(extents) + len(closed)))
        extents += [draw(st.sampled_from([2, 3])) for _ in opened]
        wires = [wire for wire in wires if wire not in closed] + opened
        inputs.append(tuple(draw(st.permutations(touched + opened))))
    output = tuple(draw(st.permutations(wires))[draw(st.sampled_from([0, 1, 99])) :])
    tree = Tree(inputs, [FLOAT] * len(inputs), output, extents, FLOAT)
    if draw(st.booleans()):
        tree.along([range(len(inputs))])
    else:
        tree.along(draw(st.permutations(range(n)))[:2] for n in range(len(inputs), 1, -1))
    return tree


def planned(tree):
    """With thresholds so low that small networks are treated as large ones are."""
    with (
        mock.patch.multiple(stems, _LEAST_STEM=16, _STEM_PER_FACTOR=1),
        mock.patch.object(rooting, "_LEAST_HEIGHT", 2),
        mock.patch.multiple(orders, _LEAST_SEARCHED=64, MATRIX_SIDE=2),
    ):
        builder = program_of(tree, TARGET)
    return builder, builder.extract([len(builder.values) - 1])


@settings(max_examples=120)
@given(trees())
def test_the_program_has_the_value_of_the_tree_and_no_larger_tensor(tree):
    rng = np.random.default_rng(0)
    tensors = [rng.random([tree.extents[label] for label in labels]) for labels in tree.inputs]
    builder, (network, operands) = planned(tree)

    arrays = [np.ones(()) if number == builder.one else tensors[number] for number in operands]
    for value in network.values[len(arrays) :]:
        ((a, b),) = value.products
        lhs, rhs = network.values[a].labels, network.values[b].labels
        arrays.append(np.einsum(arrays[a], lhs, arrays[b], rhs, value.labels))

    parts = [x for pair in zip(tensors, tree.inputs, strict=True) for x in pair]
    path = ["einsum_path", *path_in_order(len(tensors))]
    np.testing.assert_allclose(arrays[-1], np.einsum(*parts, tree.output, optimize=path))
    assert max(array.size for array in arrays[len(operands) :]) <= max(tree.sizes)


@settings(max_examples=40)
@given(trees(), st.sampled_from([2000, 1 << 24]))
def test_every_step_waits_for_what_it_reads(tree, most_bytes):
    _, (network, operands) = planned(tree)
    with mock.patch.object(launches, "_MOST_BYTES", most_bytes):
        plan = plan_network.__wrapped__(network, TARGET)

    written = {
        None,
        *(f"value{i}" for i in range(len(operands))),
        *(c.name for c in plan.constants),
    }
    for step in plan.steps:
        assert written.issuperset(step.reads)
        written.update(buffer.name for buffer in step.writes)
        if isinstance(step.kernel, SmallSteps):
            assert len(step.reads) + len(step.writes) == len(step.kernel.tables()) + BUFFERS
            writers = {}
            for number, small in enumerate(step.kernel.steps):
                assert all(writers.get(x[:2]) == x.writer for x in (small.lhs, small.rhs))
                assert writers.setdefault(small.out[:2], number) == number
    assert written.issuperset(plan.results)


def test_steps_that_run_early_do_not_pile_up():
    """Each layer has an outer product that is ready at once, a large step, and a small one."""
    layers, side = 200, 256
    inputs = [(0, 1), *((i + step,) for i in range(1, layers + 1) for step in (0, 1, 1))]
    tree = Tree(inputs, [FLOAT] * len(inputs), (0, layers + 1), [side] * (layers + 2), FLOAT)
    node = 0
    for first in range(1, len(inputs), 3):
        node = tree.join(tree.join(node, tree.join(first, first + 1)), first + 2)
    builder = program_of(tree, TARGET)
    plan = plan_network(builder.extract([len(builder.values) - 1])[0], TARGET)

    last_read = {name: i for i, step in enumerate(plan.steps) for name in step.reads}
    alive = []
    for i, step in enumerate(plan.steps):
        alive = [x for x in (*alive, *step.writes) if last_read.get(x.name, 0) > i]
        assert sum(x.bytes for x in alive) <= 34 << 20


def test_factors_whose_product_grows_before_it_shrinks_are_kept_apart():
    inputs = [(0, 1, 2, 3), (2, 4), (), (1, 3, 5), (4,)]
    tree = Tree(inputs, [FLOAT] * len(inputs), (0, 3, 5), [2] * 6, FLOAT)
    tree.along([range(len(inputs))])
    _, (network, _) = planned(tree)
    assert max(np.prod(network.shape(value)) for value in network.values) == 16


def test_the_subtree_with_the_higher_peak_goes_first():
    inputs = [(0, 1), (1, 2), (2, 3), (3, 4), (0, 4)]
    tree = Tree(inputs, [FLOAT] * 5, (), [5, 2, 5, 2, 100], FLOAT)
    modest = tree.join(0, 1)  # keeps 25 elements
    large = tree.join(2, 3)  # 500 elements, which the next step makes 25
    shrunk = tree.join(large, 4)
    root = tree.join(modest, shrunk)
    assert tree.steps() == [large, shrunk, modest, root]
