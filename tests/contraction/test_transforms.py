"""Each JAX transform, held against the same transform of a jax.numpy twin."""

from functools import partial
from itertools import product

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.test_util import check_grads

import tenferro_jax as tj
from tests.support import slow
from tests.support.backends import lowered_for_cuda, portably
from tests.support.reference import assert_close, random

C, R = "complex128", "float64"


def einsums(spec, *operands):
    return partial(tj.einsum, spec), partial(jnp.einsum, spec), operands


def conjugated(lhs, rhs):
    return (
        partial(tj.contract, "bik,kjb->jib", conj=(lhs, rhs)),
        lambda a, b: jnp.einsum("bik,kjb->jib", a.conj() if lhs else a, b.conj() if rhs else b),
        (((2, 3, 4), C), ((4, 5, 2), C)),
    )


TWINS = {
    "transpose": (
        partial(tj.transpose, axes=(2, 0, 1), conj=True),
        lambda x: x.transpose(2, 0, 1).conj(),
        (((2, 3, 4), C),),
    ),
    "conj lhs": conjugated(True, False),
    "conj rhs": conjugated(False, True),
    "conj both": conjugated(True, True),
    "scaled": (
        lambda a, b, alpha, beta, into: tj.contract(
            "ik,kj", a, b, conj=(True, False), alpha=alpha, beta=beta, into=into
        ),
        lambda a, b, alpha, beta, into: alpha * (a.conj() @ b) + beta * into,
        (((3, 4), C), ((4, 2), R), ((), C), ((), R), ((3, 2), C)),
    ),
    "real by complex": einsums("ik,kj->ji", ((3, 4), R), ((4, 2), C)),
    "diagonals and sums": einsums("iijs,jkk->ik", ((2, 2, 3, 2), R), ((3, 4, 4), R)),
    "trace": einsums("ii", ((3, 3), C)),
    "broadcast": einsums("ij,ij->j", ((1, 3), R), ((2, 3), R)),
    "network": einsums("ab,bc,cad,d->d", ((2, 3), R), ((3, 4), R), ((4, 2, 3), R), ((3,), R)),
    "empty": einsums("ik,kj", ((3, 0), R), ((0, 2), R)),
}

twins = pytest.mark.parametrize("name", TWINS)


def draw(rng, name):
    ours, theirs, types = TWINS[name]
    return ours, theirs, [random(rng, *kind) for kind in types]


def loss(fn):
    return lambda xs: jnp.sum(jnp.abs(fn(*xs) + 0.5) ** 2)


TRANSFORMS = {
    "jvp": lambda fn: lambda xs: jax.jvp(fn, xs, [x * x for x in xs]),
    "grad": lambda fn: jax.grad(loss(fn)),
    "grad of grad": lambda fn: jax.grad(
        lambda xs: sum(jnp.sum(jnp.abs(g) ** 2) for g in jax.grad(loss(fn))(xs))
    ),
    "vmap of grad": lambda fn: (
        lambda xs: jax.vmap(jax.grad(loss(fn)))([jnp.stack([x, x * x]) for x in xs])
    ),
    "grad of checkpoint": lambda fn: jax.grad(loss(jax.checkpoint(fn))),
}


@twins
@pytest.mark.parametrize("transform", [*list(TRANSFORMS)[:3], *slow(*list(TRANSFORMS)[3:])])
def test_derivatives(run, rng, name, transform):
    ours, theirs, operands = draw(rng, name)
    derived = TRANSFORMS[transform]
    assert_close(run(derived(ours), operands), portably(derived(theirs), operands))


@pytest.mark.parametrize("name", ["conj lhs", "scaled", "diagonals and sums"])
def test_against_finite_differences(rng, name):
    ours, _, operands = draw(rng, name)
    check_grads(jax.jit(ours), operands, order=2)


@twins
def test_vmap_over_each_operand(run, rng, name):
    ours, theirs, operands = draw(rng, name)

    def mapped(fn, xs):
        results = []
        for position, axis in product(range(len(xs)), (0, -1)):
            axes = [axis if i == position else None for i in range(len(xs))]
            stacked = [
                x if a is None else jnp.stack([x, 2 * x], a) for x, a in zip(xs, axes, strict=True)
            ]
            results.append(jax.vmap(fn, axes)(*stacked))
        return results

    assert_close(run(partial(mapped, ours), operands), portably(partial(mapped, theirs), operands))


def test_gradients_of_large_operands(run, rng):
    operands = [random(rng, (3, 9000, 5, 2), C), random(rng, (2, 5, 2, 5), C)]
    ours, theirs, _ = einsums("aibc,CBcb->aiBC")
    assert_close(run(jax.grad(loss(ours)), operands), portably(jax.grad(loss(theirs)), operands))


def test_the_gradient_has_each_operands_dtype(run, rng):
    operands = [random(rng, (3, 4), "float32"), random(rng, (4,), C)]
    gradients = run(jax.grad(loss(tj.matmul)), operands)
    assert [g.dtype for g in gradients] == [np.float32, np.complex128]


def test_linear_transpose_in_alpha_beta_and_into(run, rng):
    ours, theirs, (a, b, alpha, beta, into) = draw(rng, "scaled")

    def transposed(fn, cotangent):
        in_scalars = jax.linear_transpose(lambda x, y: fn(a, b, x, y, into), alpha, beta)
        in_into = jax.linear_transpose(lambda x, y: fn(x, b, alpha, beta, y), a, into)
        return in_scalars(cotangent), in_into(cotangent)

    assert_close(run(partial(transposed, ours), into), portably(partial(transposed, theirs), into))


def test_control_flow(run, rng):
    def program(matmul, transpose, x):
        x, _ = jax.lax.scan(lambda y, _: (matmul(transpose(y), x) / 2, None), x, length=3)
        return jax.lax.cond(x[0, 0] > 0, transpose, lambda y: matmul(y, y), x).sum()

    def loop(matmul, x):
        return jax.lax.while_loop(
            lambda s: s[0] < 3, lambda s: (s[0] + 1, matmul(s[1], x)), (0, x)
        )[1]

    def everything(module, x):
        return jax.value_and_grad(partial(program, module.matmul, module.transpose))(x), loop(
            module.matmul, x
        )

    x = random(rng, (4, 4))
    assert_close(run(partial(everything, tj), x), portably(partial(everything, jnp), x))


def sharded_loss(module, mesh):
    @partial(jax.shard_map, mesh=mesh, in_specs=(P("x"), P()), out_specs=P())
    def total(batch, weights):
        product = module.einsum("bij,jk->bki", module.transpose(batch, (0, 2, 1)), weights)
        return jax.lax.psum(module.einsum("bii", product * product).sum(), "x")

    return jax.value_and_grad(total, (0, 1))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_grad_of_shard_map(rng, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (axis_type,))
    batch = jax.device_put(random(rng, (8, 3, 5)), NamedSharding(mesh, P("x")))
    operands = batch, random(rng, (3, 5))
    with jax.set_mesh(mesh):
        assert_close(*(jax.jit(sharded_loss(module, mesh))(*operands) for module in (tj, jnp)))
        assert "tenferro_launch" in lowered_for_cuda(sharded_loss(tj, mesh), *operands)


def test_shard_map_on_a_batch_axis_gathers_nothing_and_checks_out_specs(rng):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
    operands = random(rng, (8, 3, 5)), random(rng, (5, 2))
    mapped = partial(jax.shard_map, tj.matmul, mesh=mesh, in_specs=(P("x"), P()))
    assert (
        "all-gather" not in jax.jit(mapped(out_specs=P("x"))).lower(*operands).compile().as_text()
    )
    with pytest.raises(ValueError, match="out_specs"):
        jax.jit(mapped(out_specs=P()))(*operands)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_operands_outside_shard_map(rng, axis_type):
    mesh = jax.make_mesh((jax.device_count(),), ("x",), (axis_type,))
    ours, theirs, _ = einsums("ij,jk->ki")
    operands = [random(rng, (8, 4)), random(rng, (4, 3))]
    expected = jax.value_and_grad(loss(theirs))(operands)
    operands[0] = jax.device_put(operands[0], NamedSharding(mesh, P("x")))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(jax.value_and_grad(loss(ours)))(operands), expected)
        assert_close(tj.transpose(operands[0]), np.asarray(operands[0]).T)
        assert "tenferro_launch" in lowered_for_cuda(jax.grad(loss(ours)), operands)
