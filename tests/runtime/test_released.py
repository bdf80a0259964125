"""Programs written against a release keep working, and so does what it exported or pickled.

The pickles are checked through public names only, so that the private ones are free to change.
"""

import io
import json
import pickle
import re

import jax
import numpy as np
import pytest

from tenferro_jax import sparse
from tenferro_jax._runtime.device import current_target
from tests import released
from tests.released import tensors
from tests.support import mock_cuda

UNFENCED = "8c91585"
FENCED = [commit for commit in released.COMMITS if commit != UNFENCED]
POSITIONAL = "POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL"


def breaks(then, now):
    """Whether some call that suited the old parameters fails, or means something else."""
    now = [[*p[:2], None] if [*p[:2], None] in then else p for p in now]  # may gain a default
    old, new = ([p for p in each if p[1] in POSITIONAL] for each in (then, now))
    added = [p for p in now if p not in then and not p[1].startswith("VAR")]
    return (
        new[: len(old)] != old
        or any(p not in now for p in then)
        or any(default is None for _, _, default in added)
    )


@pytest.mark.parametrize("commit", released.COMMITS)
def test_every_released_name_signature_and_flag_is_still_there(commit):
    objects = released.exports() | released.members()
    flags = released.flags(released.HERE.parents[1])
    for name, then in json.loads((released.HERE / f"{commit}.json").read_bytes()).items():
        if name.endswith(".py"):
            assert set(then) <= set(flags[name]), name
        elif name.endswith("._fields"):
            assert list(objects[name]) == then, name
        else:
            now = released.parameters(objects[name])
            assert then is None or not breaks(then, now), f"{name}: {then} is now {now}"


def test_what_counts_as_a_break():
    then = released.parameters(lambda a, b=1, *, c=2: 0)
    assert not breaks(then, released.parameters(lambda a=0, b=1, d=0, *, e=3, c=2: 0))
    for changed in (
        lambda b=1, a=0, *, c=2: 0,
        lambda a, b=2, *, c=2: 0,
        lambda a, b=1: 0,
        lambda a, b=1, *, c=2, d: 0,
        lambda a, *, b=1, c=2: 0,
    ):
        assert breaks(then, released.parameters(changed))


def deserialised(file):
    return jax.export.deserialize(bytearray(file.read_bytes()))


def test_the_exported_programs_hold_every_payload_version():
    files = released.HERE.glob("f53d72c-*.jaxexport")
    modules = "".join(deserialised(file).mlir_module() for file in files)
    found = set(re.findall(r"custom_call @tenferro_(\w+).* version = (\d+) :", modules))
    assert found == {("launch", "1"), ("launch", "2"), ("gemm", "1"), ("gemm", "2")}


def exported(commit, name, *stand_ins):
    """The mock cannot run a cubin, so it takes a source and a name for each."""
    program = deserialised(released.HERE / f"{commit}-{name}.jaxexport")
    if "tenferro_launch" in program.mlir_module() and current_target().capability != 90:
        pytest.skip("it holds kernels for sm_90")
    if mock_cuda.ACTIVE:
        from tests.support.mock_cuda.plugin import stand_in

        stand_in(program.mlir_module(), stand_ins)
    return program


def whole_numbers(rng):
    return (rng.integers(-9, 9, x.shape).astype(x.dtype) for x in released.OPERANDS)


# What the released kernels for dynamic_update_slice and transpose do.
UPDATE = """
void update(const float* values, const int* start, float* out, unsigned long long size) {
  if (threadIdx.x < size) out[*start + threadIdx.x] = values[threadIdx.x];
}"""
TRANSPOSE = """
void transpose(const float* in, float* out) {
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < 256 * 256; i += gridDim.x * blockDim.x)
    out[i] = in[i % 256 * 256 + i / 256];
}"""


@pytest.mark.gpu
@pytest.mark.parametrize("commit", released.COMMITS)
def test_an_exported_program_with_both_versions_of_a_launch_updates_slices(rng, commit):
    program = exported(commit, "updates", (UPDATE, "update"), (released.AXPY, "axpy"))
    module = program.mlir_module()
    assert module.count("version = 1 :") == 2 and module.count("version = 2 :") == 1
    assert ("optimization_barrier" in module) == (commit in FENCED)
    s, a = whole_numbers(rng)
    updated, product, summed = jax.jit(program.call)(s, a)
    np.testing.assert_array_equal(updated, [*s[0, 0, :5], 0, 0, *s[0].reshape(-1)[7:]])
    np.testing.assert_array_equal(product, a @ a + 2 * s[1])
    np.testing.assert_array_equal(summed, s[2] + 3 * a)


@pytest.mark.gpu
@pytest.mark.parametrize("commit", FENCED)
def test_an_exported_program_multiplies_halves(rng, commit):
    s, a = whole_numbers(rng)
    narrow, wide = jax.jit(exported(commit, "halves").call)(s, a)
    np.testing.assert_array_equal(narrow, (s[0] @ a).astype("float16"), strict=True)
    np.testing.assert_array_equal(wide, s[1] @ a.T, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("commit", FENCED)
def test_an_exported_program_that_overwrites_what_it_reads_is_right(rng, commit):
    s, a = whole_numbers(rng)
    result = jax.jit(exported(commit, "overlap", (TRANSPOSE, "transpose")).call)(s, a)
    np.testing.assert_array_equal(result, [s[0], s[1].T, s[2]])


@pytest.mark.gpu
@mock_cuda.real_gpu
def test_an_unfenced_program_that_overwrites_what_it_reads_is_right_or_refused(rng):
    s, a = (rng.random(x.shape, x.dtype) for x in released.OPERANDS)
    try:
        result = np.asarray(jax.jit(exported(UNFENCED, "overlap").call)(s, a))
    except jax.errors.JaxRuntimeError as error:
        assert "overlaps result 0" in str(error) and "Export the program again" in str(error)
    else:  # this version of XLA has folded no slice
        np.testing.assert_array_equal(result, [s[0], s[1].T, s[2]])


def pickles_of(*names):
    files = [x for name in names for x in sorted(released.HERE.glob(f"pickles/*-{name}.pickle"))]
    assert {name_of(file) for file in files} == set(names)
    return pytest.mark.parametrize("file", files, ids=lambda file: file.stem)


def name_of(file):
    return file.stem.partition("-")[2]


def loaded(file):
    return pickle.loads(file.read_bytes())


def fresh(file):
    return tensors.RECIPES[name_of(file)]()


def assert_dense(x, expected):
    np.testing.assert_allclose(x.todense(), expected, rtol=1e-5, atol=1e-4)


@pickles_of(*tensors.RECIPES)
def test_a_pickle_holds_what_its_release_said_and_pickles_again(file):
    with file.open("rb") as stream:
        thing, description = pickle.load(stream), pickle.load(stream)
    assert tensors.describe(thing) == description
    assert tensors.describe(pickle.loads(pickle.dumps(thing))) == description


class Strict(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.startswith("numpy") or (module, name[0] != "_") == (sparse.__name__, True)
        return super().find_class(module, name)


@pytest.mark.parametrize("name", [*tensors.BARE, *tensors.WITH_LEGS])
def test_a_new_pickle_names_only_public_classes_and_holds_no_cache(name):
    x = tensors.RECIPES[name]()
    size = len(pickle.dumps(x))
    sparse.vdot(x.conj().conj(), x), x.blocks(), x[x.structure.keys[0]], x.data
    assert len(stored := pickle.dumps(x)) == size
    assert tensors.describe(Strict(io.BytesIO(stored)).load()) == tensors.describe(x)


def test_a_new_pickle_of_a_split_names_only_public_classes():
    legs = sparse.structure([sparse.Leg({0: 2}), sparse.Leg({0: 2}, True)])
    found = sparse.split(
        "ab->ak,kb", sparse.BlockTensor(np.array([2.0, 0, 0, 1]), legs), max_rank=1
    )
    loaded = Strict(io.BytesIO(pickle.dumps(found))).load()
    assert (loaded.rank, loaded.discarded) == (1, found.discarded)


def test_a_pickle_that_jax_would_narrow_is_refused():
    stored = pickle.dumps(sparse.BlockTensor.from_blocks({(0,): np.array([1e100])}))
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"float64.*jax_enable_x64"):
        pickle.loads(stored)


def test_a_pickle_of_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
        sparse.Leg({0: 1}).__setstate__({"version": 2})


@pickles_of(*tensors.BARE, *tensors.WITH_LEGS)
def test_a_pickled_tensor_contracts(file):
    x = loaded(file)
    dense, rest = np.asarray(x.todense()), "bc"[: x.ndim - 1]
    spec = f"a{rest},z{rest}->za"
    product = sparse.einsum(spec, x, x.conj())
    assert_dense(product, np.einsum(spec, dense, dense.conj()))
    assert product.legs == (x.legs and (x.legs[0].conj(), x.legs[0]))
    assert_dense(jax.jit(lambda x: sparse.einsum(spec, x, x.conj()))(x), product.todense())
    assert all(np.array_equal(x[key], block) for key, block in x.blocks().items())


@pickles_of(*tensors.WITH_LEGS)
def test_a_pickled_tensor_splits(file):
    x = loaded(file)
    rest = "bc"[: x.ndim - 1]
    left, _, right, *_ = sparse.split(f"a{rest}->ak,k{rest}", x, absorb="left")
    product = sparse.tensordot(left, right, 1)
    assert (product.legs, product.charge) == (x.legs, x.charge)
    assert_dense(product, x.todense())


@pickles_of(*tensors.BARE, *tensors.WITH_LEGS)
def test_a_pickled_tensor_is_interchangeable_with_a_fresh_one(file):
    x, y = loaded(file), fresh(file)
    assert (x.legs, x.charge) == (y.legs, y.charge)
    assert x.structure == y.structure and hash(x.structure) == hash(y.structure)
    for result in (x, x.conj().conj(), x + y, y + x):
        assert jax.tree.structure(result) == jax.tree.structure(y)
    assert jax.tree.structure(x.conj()) == jax.tree.structure(y.conj())
    assert_dense(x + y, 2 * y.todense())


@pickles_of("fused", "symmray_fused")
def test_a_pickled_tensor_unfuses(file):
    x, y = sparse.unfuse(loaded(file), 0), sparse.unfuse(fresh(file), 0)
    assert x.ndim == 3 and x.legs == y.legs
    assert_dense(x, y.todense())


@pickles_of("symmray")
def test_a_pickled_tensor_returns_to_symmray(file):
    array, original = loaded(file).to_symmray(), tensors.in_symmray(3)
    assert (array.duals, array.charge) == (original.duals, original.charge)
    np.testing.assert_array_equal(array.to_dense(), original.to_dense())


@pickles_of("split")
def test_a_pickled_split_gives_its_tensor_back(file):
    left, s, right, *_ = loaded(file)
    x = tensors.before_split()
    product = sparse.tensordot(sparse.scale(left, s, 2), right, 1)
    assert (product.legs, product.charge) == (x.legs, x.charge)
    assert_dense(product, x.todense())
    assert_dense(sparse.einsum("abk,k,kc->abc", left, s, right), x.todense())
    assert_dense(1 / s, 1 / s.todense())
    assert_dense(s + fresh(file).s, 2 * s.todense())


@pickles_of("leg", "fused_leg")
def test_a_pickled_leg_contracts_with_a_fresh_one(file):
    leg, new = loaded(file), fresh(file)
    assert leg == new and hash(leg) == hash(new) and leg.conj() == new.conj()
    x, y = (tensors.filled(sparse.structure([each, each.conj()])) for each in (leg, new))
    assert_dense(sparse.tensordot(x, y, 1), np.linalg.matrix_power(np.asarray(y.todense()), 2))


@pickles_of("structure")
def test_a_pickled_structure_takes_new_values(file):
    x, y = tensors.filled(loaded(file)), tensors.filled(fresh(file))
    assert (x.legs, x.charge) == (y.legs, 2)
    assert jax.tree.structure(x) == jax.tree.structure(y)
    assert_dense(x + y, 2 * y.todense())
