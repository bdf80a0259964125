"""What only a GPU can show: the handlers, and tensors of many gigabytes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tenferro_jax as tj
from tenferro_jax._plan.permute import plan_permutation
from tenferro_jax._plan.problem import Permutation, axes_of
from tenferro_jax._runtime import calls
from tenferro_jax._runtime.device import current_target
from tests.support.programs import output_of, python_process
from tests.support.reference import assert_einsum, assert_same_bits, random

pytestmark = pytest.mark.gpu


def run_python(program, **environment):
    return output_of(python_process(program, **environment))


def test_results_repeat_bit_for_bit(rng, sides):
    m, n, k = sides
    a, b = (jnp.asarray(random(rng, shape, "float32")) for shape in ((m, k), (k, n)))
    assert len({np.asarray(tj.matmul(a, b)).tobytes() for _ in range(20)}) == 1


def test_a_donated_into_keeps_its_memory(rng, sides):
    m, n, k = sides
    a, b, start = (random(rng, shape, "float32") for shape in ((m, k), (k, n), (m, n)))
    into = jnp.array(start)
    address = into.unsafe_buffer_pointer()
    result = jax.jit(lambda c: tj.contract("ik,kj", a, b, beta=2, into=c), donate_argnums=0)(into)
    assert result.unsafe_buffer_pointer() == address
    assert_einsum(np.asarray(result)[:3], "ik,kj", a[:3], b, beta=2, into=start[:3])


def test_tf32_is_used_when_asked_for():
    if current_target().capability < 80:
        pytest.skip("needs TF32")
    x = jnp.full((2048, 2048), 1 + 2**-12, jnp.float32)
    assert tj.matmul(x, x, precision="tensorfloat32")[0, 0] == 2048
    assert tj.matmul(x, x)[0, 0] == pytest.approx(2049, abs=1e-3)


def test_many_threads_and_addresses_through_one_program():
    shift = jnp.roll(jnp.eye(1024), 1, axis=1)

    @jax.jit
    def advance(x):
        for _ in range(3):
            x = tj.transpose(tj.matmul(x + 1, shift))
        return x

    def check(seed):
        starts = np.random.default_rng(seed).integers(0, 99, (5, 1024, 1024)).astype(float)
        for expected, result in zip(starts, [advance(x) for x in starts], strict=True):
            for _ in range(3):
                expected = np.roll(expected + 1, 1, axis=1).T
            np.testing.assert_array_equal(result, expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check, range(8)))


def test_cublas_as_the_first_call_of_a_process_inside_a_graph():
    program = """
import jax, numpy as np, tenferro_jax as tj
x = np.ones((2048, 2048), np.float32)
square = jax.jit(lambda x: tj.transpose(tj.matmul(x, x))).lower(x).compile()
print([float(np.asarray(square(x * i)).max()) for i in (1, 2, 3)])
"""
    output = run_python(program, XLA_FLAGS="--xla_gpu_graph_min_graph_size=1")
    assert output.strip() == "[2048.0, 8192.0, 18432.0]"


def test_a_second_process_hits_the_persistent_cache(tmp_path):
    program = """
import jax, numpy as np, tenferro_jax as tj
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
x = np.ones((300, 7, 500), np.float32)
mark = tj.cuda.Kernel("__global__ void mark(float v, float* x) { *x = v; }", "mark")
call = lambda x: mark(7, tj.cuda.InOut(tj.einsum("abc,abd->cd", x, x)), grid=1, block=1)
assert np.unique(np.asarray(jax.jit(call)(x))).tolist() == [7, 2100]
print(events.count("/jax/compilation_cache/cache_hits"))
"""
    settings = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert [int(run_python(program, **settings)) for _ in range(2)] == [0, 1]


def transpose_for(target):
    plan = plan_permutation(Permutation(axes_of(("ab", (2, 3)), ("ba", (3, 2))), np.dtype(float)))
    run_step = partial(calls.call_step, "some_op", target)
    return np.asarray(
        jax.jit(lambda x: calls.run_plan(plan, {"source": x}, run_step)["result"])(np.arange(6.0))
    )


def test_handler_errors_name_the_op_and_the_next_call_works(monkeypatch):
    target = current_target()
    with pytest.raises(Exception, match="some_op: the kernel was compiled for sm_"):
        transpose_for(replace(target, capability=80 if target.capability == 75 else 75))
    launch_of = calls.launch_of
    with monkeypatch.context() as patch:
        patch.setattr(
            calls, "launch_of", lambda kernel: launch_of(kernel)._replace(shared_bytes=1 << 20)
        )
        with pytest.raises(Exception, match="some_op: shared_bytes is 1048576"):
            transpose_for(target)
    with monkeypatch.context() as patch:
        patch.setattr(calls, "PAYLOAD_VERSION", 99)
        with pytest.raises(Exception, match=r"some_op: .* payload version 99"):
            transpose_for(target)
    assert transpose_for(target).tolist() == [0, 3, 1, 4, 2, 5]


def test_a_result_too_large_for_the_gpu_is_an_error_and_the_next_call_works():
    x = jnp.ones(1 << 18)
    with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
        tj.tensordot(x, x, 0).block_until_ready()
    assert tj.vdot(x, x) == 1 << 18


@pytest.mark.parametrize("shape", [(3,) * 16, (2,) * 25], ids=["3^16", "2^25"])
def test_a_permutation_that_xla_does_not_compile(rng, shape):
    x, axes = np.arange(np.prod(shape), dtype=np.int32).reshape(shape), rng.permutation(len(shape))
    assert_same_bits(np.asarray(tj.transpose(x, axes)), x.transpose(axes))


def test_float32_sums_of_more_than_2_to_the_24_ones(rng):
    x = jnp.ones((2,) * 28, jnp.float32)
    axes = rng.permutation(28)[:27], rng.permutation(28)[:27]
    np.testing.assert_array_equal(tj.tensordot(x, x, axes), np.full((2, 2), 2**27))
    z = jnp.full(2**24, 1 + 1j, jnp.complex64)
    assert tj.vdot(z, z) == 2**25


def test_more_than_2_to_the_31_elements():
    if jax.devices()[0].memory_stats()["bytes_limit"] < 50e9:
        pytest.skip("needs 50 GB of GPU memory")
    # A process of its own, so that the memory is returned for the other tests to use.
    program = """
import jax, jax.numpy as jnp, tenferro_jax as tj
jax.config.update("jax_enable_x64", True)

def where_are_the_ones(x):
    x = x.reshape(-1)
    return int(jax.jit(jnp.argmax)(x)), int(jax.jit(jnp.count_nonzero)(x))

def basis_state(size, index, dtype):
    return jax.jit(lambda: (jnp.arange(size) == index).astype(dtype))()

@jax.jit
def flip_the_top_qubit(state):
    gate = jnp.array([[0, 1], [1, 0]], state.dtype)
    return tj.tensordot(gate, state.reshape((2,) * 32), 1).reshape(-1)

@jax.jit
def transposed(x):
    return tj.transpose(x.reshape(65537, 65539)).reshape(-1)

print(*where_are_the_ones(transposed(basis_state(65537 * 65539, 65536 * 65539 + 65537, "uint8"))))
flags = tj.reverse(basis_state(2**32 + 6, 1, "bool").reshape(2, -1), 0)
print(*where_are_the_ones(flags), int(tj.reduce_max(flags, (0, 1))))
del flags
state = flip_the_top_qubit(basis_state(2**32, 0, "float32"))
print(*where_are_the_ones(state), int(tj.vdot(state, state)))
del state

matrix = basis_state(2**22 * 520, 2**22 * 520 - 2, "float32")
product = jax.jit(lambda x: tj.matmul(x.reshape(2**22, 520), jnp.eye(520, dtype=x.dtype)))(matrix)
print(*where_are_the_ones(product))
del matrix, product

block = jnp.zeros(6, "float32").at[4].set(1)
job = tj.GemmJob(3, 3, 2, 0, 0, 2**31 + 1)
print(*where_are_the_ones(tj.grouped_gemm(block, block[::-1], [job])))
"""
    output = run_python(program, XLA_PYTHON_CLIENT_ALLOCATOR="platform").split()
    assert list(map(int, output)) == [
        65537 * 65537 + 65536,
        1,
        2**31 + 4,
        1,
        1,
        2**31,
        1,
        1,
        2**22 * 520 - 2,
        1,
        2**31 + 1 + 7,
        1,
    ]


def test_split_reductions_and_contended_scatters_repeat_bit_for_bit(rng):
    x, bins = jnp.asarray(random(rng, 1 << 22, "float32")), jnp.zeros((1 << 22, 1), "int32")
    numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))

    @jax.jit
    def totals(x):
        return jnp.stack([tj.reduce_sum(x, 0), tj.scatter(x[:1] * 0, bins, x, numbers)[0]])

    assert len({np.asarray(totals(x)).tobytes() for _ in range(20)}) == 1
    np.testing.assert_allclose(totals(x), np.sum(np.asarray(x), dtype=float), atol=0.05)


@pytest.mark.parametrize(
    "update",
    [
        lambda x, i: tj.dynamic_update_slice(x, jnp.ones(1), [i]),
        lambda x, i: tj.scatter(
            x,
            jnp.full((2, 1), i),
            jnp.full(2, 0.5),
            jax.lax.ScatterDimensionNumbers((), (0,), (0,)),
        ),
        lambda x, i: tj.copy_into(jnp.ones(4), x, dst_view=tj.View((4,), (1,))),
    ],
)
def test_updates_work_in_place_on_a_donated_loop_carry(update):
    x = jnp.zeros(1 << 22)
    address = x.unsafe_buffer_pointer()
    loop = jax.jit(
        lambda x: jax.lax.fori_loop(0, 4, lambda i, x: update(x, i), x), donate_argnums=0
    )
    compiled = loop.lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nbytes / 100
    result = compiled(x)
    assert result.unsafe_buffer_pointer() == address
    assert result[:5].tolist() == [1, 1, 1, 1, 0]
