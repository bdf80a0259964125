"""A program's kernels compile side by side, and only those that it launches."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.extend.core import primitives
from jax.interpreters import partial_eval
from jax.sharding import PartitionSpec

import tenferro_jax as tj
from tenferro_jax._ops.contraction import primitive as contraction
from tenferro_jax._ops.core.eager import called_eagerly
from tenferro_jax._runtime import calls, compiler, precompile
from tests.support.backends import lowered_for_cuda
from tests.support.programs import array

STATE, GATE = array(16, 16, 16, 16, 16), array(16, 16)
SPECS = "Aa,abcde->Abcde", "Cc,abcde->abCde", "Dd,abcde->abcDe"


class Sources:
    """Those that were compiled ahead, and those that calls hold."""

    def __init__(self):
        self.batches, self.launched = [], set()

    @property
    def ahead(self):
        return Counter(source for batch in self.batches for source in batch)


@pytest.fixture
def sources(monkeypatch):
    """Stands in for NVRTC."""
    found, cubin = Sources(), compiler.Cubin("key", b"image")

    class Pool(ThreadPoolExecutor):
        def __init__(self, threads):
            super().__init__(threads)
            found.batches.append([])

    monkeypatch.setattr(precompile, "ThreadPoolExecutor", Pool)
    monkeypatch.setattr(precompile, "cubin_for", lambda x, *_: found.batches[-1].append(x))
    monkeypatch.setattr(calls, "cubin_for", lambda x, *_: found.launched.add(x) or cubin)
    return found


def circuit(contract=tj.contract):
    """A new function each time, since JAX remembers what it has done to one."""

    def apply(state, gate):
        for spec in SPECS:
            state = jnp.sin(contract(spec, gate, state))
        return state

    return apply


def network(state, gate):
    return tj.einsum("abcde,Bb,Cc,Ee->aBCdE", state, gate, gate, gate, optimize=False)


def gradient(fn):
    return jax.grad(lambda *operands: fn(*operands).sum(), (0, 1))


def scanned(fn):
    return lambda x, gate: jax.lax.scan(lambda x, _: (fn(x, gate), None), x, length=2)[0]


def sharded(fn):
    mesh = jax.make_mesh((2,), "i", (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")[:2])
    specs = PartitionSpec(None, "i"), PartitionSpec()
    return jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=specs[0])


PROGRAMS = {
    "plain": circuit,
    "other ops": lambda: lambda x, gate: tj.exp(tj.transpose(circuit()(x, gate))),
    "dead code": lambda: lambda x, gate: (tj.exp(x), circuit()(x, gate), tj.transpose(x))[1],
    "grad": lambda: gradient(circuit()),
    "grad of jit": lambda: gradient(jax.jit(circuit())),
    "grad of scan": lambda: gradient(scanned(circuit())),
    "grad of checkpoint": lambda: gradient(jax.checkpoint(circuit())),
    "vmap of jit": lambda: (
        lambda x, g: jax.vmap(jax.jit(circuit()), (0, None))(x[None][[0, 0],], g)
    ),
    "cond": lambda: lambda x, g: jax.lax.cond(g[0, 0] > 0, circuit(), lambda x, _: tj.exp(x), x, g),
    "shard_map": lambda: sharded(circuit()),
    "networks": lambda: gradient(lambda x, g: network(jnp.sin(network(x, g)).T[1:], g)),
    "accelerate outside grad": lambda: tj.accelerate(gradient(circuit(jnp.einsum))),
}


@pytest.mark.parametrize("make", PROGRAMS.values(), ids=PROGRAMS)
def test_one_batch_holds_each_kernel_of_the_program_and_no_other(sources, make):
    with jax.default_matmul_precision("highest"):
        lowered_for_cuda(make(), STATE, GATE)
    assert len(sources.launched) >= 3 and len(sources.batches) == 1
    assert sources.ahead == Counter(sources.launched)


def test_the_body_of_a_while_loop_is_seen_if_jax_prunes_it(sources):
    def loop(state, gate):
        return jax.lax.while_loop(lambda x: x.sum() < 1, lambda x: circuit()(x, gate), state)

    lowered_for_cuda(loop, STATE, GATE)
    is_pruned = primitives.while_p in partial_eval.dce_rules
    assert len(sources.launched) == 3 and len(sources.ahead) == 3 * is_pruned


def test_the_kernels_compile_at_the_same_time(sources, monkeypatch):
    together, met = threading.Barrier(len(SPECS), timeout=60), []
    monkeypatch.setattr(precompile, "_usable_cores", lambda: 4)
    monkeypatch.setattr(precompile, "cubin_for", lambda *_: met.append(together.wait()))
    lowered_for_cuda(circuit(), STATE, GATE)
    assert len(met) == len(SPECS)


def test_each_op_is_planned_once(sources, monkeypatch):
    problems, plan = [], contraction.plan_contraction
    monkeypatch.setattr(contraction, "plan_contraction", lambda *x: problems.append(x) or plan(*x))
    lowered_for_cuda(lambda x, gate: circuit()(circuit()(x, gate), gate), STATE, GATE)
    assert len(problems) == len(SPECS)


def test_a_plan_left_from_a_jitted_program_does_not_serve_an_eager_call(sources, monkeypatch):
    def last(state, gate):
        return tj.contract(SPECS[-1], gate, state)

    def lowered_eagerly():
        with called_eagerly(True):  # `keep_unused` skips the pass that would drop the old plans
            return lowered_for_cuda(lambda *x: last(*x), STATE, GATE, keep_unused=True)

    expected = lowered_eagerly()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(calls, "cubin_for", lambda *_: 1 / 0)
        lowered_for_cuda(circuit(), STATE, GATE)
    assert lowered_eagerly() == expected


def test_an_earlier_program_for_the_cpu_adds_nothing(sources):
    later = jax.jit(lambda x: tj.exp(tj.transpose(x))).trace(STATE)
    jax.jit(circuit()).trace(STATE, GATE).lower(lowering_platforms=("cpu",))
    later.lower(lowering_platforms=("cuda",))
    assert sources.ahead == Counter(sources.launched) and len(sources.launched) == 2


@pytest.mark.parametrize("platforms", [("cpu", "cuda"), ("cuda", "cpu")], ids=str)
def test_an_export_for_several_platforms_has_one_batch_too(sources, platforms):
    jax.jit(circuit()).trace(STATE, GATE).lower(lowering_platforms=platforms)
    assert len(sources.batches) == 1 and sources.ahead == Counter(sources.launched)


def test_ops_that_are_not_seen_ahead_still_lower_the_same(sources):
    def calls_in(**options):
        return lowered_for_cuda(circuit(), STATE, GATE, **options)

    assert calls_in(keep_unused=True) == calls_in()


def test_a_later_op_that_cannot_be_planned_raises_when_it_is_lowered(sources, monkeypatch):
    def refuse(*_):
        raise ValueError("no plan")

    monkeypatch.setattr(contraction, "plan_contraction", refuse)
    with pytest.raises(ValueError, match="no plan"):
        lowered_for_cuda(lambda x, gate: circuit()(tj.exp(x), gate), STATE, GATE)
    assert len(sources.launched) == 1
