"""`sparse.save` and `sparse.load`."""

import io
import json
import os
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tenferro_jax import sparse
from tenferro_jax.sparse import BlockTensor, Leg
from tests.blocks.tensors import BOSON, FERMION, tensor


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state"


def test_a_tree_comes_back_as_it_was(rng, path):
    leg = Leg({(0, 1): 2, (1, 2): 1}, True, ("Z2", "U1"), (True, False))
    x = tensor(rng, leg, leg.conj(), leg, leg.conj(), dtype="complex64")
    tree = {
        "tensors": [x.conj(), sparse.fuse(sparse.fuse(x, [(0, 1), 2, 3]), [(1, 0), 2])],
        (1, "key"): (sparse.split("abcd->abk,kcd", x).s, sparse.einsum("aabb->", x)),
        3: BlockTensor.from_blocks({(("a", np.int64(1)), 0.5): np.ones((2, 0), "int32")}),
        "arrays": [jnp.ones(2, jnp.bfloat16), np.eye(2, dtype=bool), np.float32(2), jnp.int8(1)],
    }
    plain = [None, True, 2**70, float("inf"), 1j, "é", leg, x.structure, [], {}]
    sparse.save(path, [tree, plain])
    found, same = sparse.load(str(path))
    assert same == plain and list(map(type, same)) == list(map(type, plain))
    assert list(found) == list(tree) and os.listdir(path.parent) == ["state"]
    (leaves, nesting), (others, other) = (jax.tree.flatten(list(y.values())) for y in (found, tree))
    assert nesting == other
    for a, b in zip(leaves, others, strict=True):
        assert type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)


def handmade(version=1, **changes):
    """By the layout in docs/sparse.md."""
    leg = {"sectors": [[0, 1], [1, 2]], "dual": False, "symmetry": "U1", "fermionic": True}
    legs = [leg, leg | {"dual": True}]
    structure = {"blocks": "b", "symmetry": "U1", "fermionic": True, "legs": legs, "charge": 0}
    text = json.dumps({"list": [{"tensor": [structure, ["d", "float64"]]}]}).encode()
    members = {"tree": np.frombuffer(text, "uint8"), "b": [[0, 0], [1, 1]], "d": np.arange(5.0)}
    np.savez(file := io.BytesIO(), tenferro_jax_format=version, **members | changes)
    return io.BytesIO(file.getvalue())


def test_the_documented_layout_is_read():
    (x,) = sparse.load(handmade())
    assert x.legs[0] == Leg({0: 1, 1: 2}, fermionic=True) and x[1, 1].tolist() == [[1, 2], [3, 4]]


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_bad_file_is_named_and_runs_no_code(path):
    np.savez(foreign := io.BytesIO(), a=np.ones(3))
    whole = handmade().getvalue()
    cases = [
        (whole[:-30], "is truncated"),
        (b"", "is truncated"),
        (b"\x80\x04 a pickle", "not an .npz file"),
        (foreign.getvalue(), "has no format version"),
        (handmade(2).getvalue(), "newer format version 2"),
        (whole.replace(np.float64(3).tobytes(), np.float64(7).tobytes()), "damaged.*CRC"),
        (whole.replace(b"PK\1\2-\3-", b"PK\1\2-\3\xff"), "damaged.*zip file version"),
        (handmade(b=[[0, 0], [1, 2]]).getvalue(), "damaged.*out of range"),
        (handmade(b=[[1, 1], [0, 0]]).getvalue(), "damaged.*out of order"),
        (handmade(b=[[0, 0], [0, 1]]).getvalue(), "damaged.*charge rule"),
        (handmade(d=np.ones(4)).getvalue(), r"damaged.*shape \(5,\)"),
        (handmade(d=np.ones(5, "int64")).getvalue(), "damaged.*not float64"),
        (handmade(d=np.array([Touches(path.with_name("ran"))])).getvalue(), "damaged.*pickle"),
    ]
    for content, message in cases:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=f"sparse.load: .*state.*{message}"):
            sparse.load(path)
    assert not path.with_name("ran").exists()


def test_no_dtype_is_narrowed(rng, path):
    for x in tensor(rng, BOSON), jnp.ones(2, "int64"):
        sparse.save(path, x)
        with jax.enable_x64(False), pytest.raises(ValueError, match=r"holds .*64.*jax_enable_x64"):
            sparse.load(path)
    sparse.save(path, np.ones(2))
    with jax.enable_x64(False):
        assert sparse.load(path).dtype == "float64"


def test_a_write_that_fails_leaves_the_old_file(rng, path):
    x = tensor(rng, FERMION)
    sparse.save(path, "old")
    for bad, message in (
        (object(), "got object"),
        (jax.random.key(0), "key_data"),
        (np.array(["a"]), "numbers"),
        (np.ma.masked_all(2), "got MaskedArray"),
    ):
        with pytest.raises(TypeError, match=message):
            sparse.save(path, [x, bad])
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: sparse.save(path, x))(x)
    full = mock.patch.object(os, "fsync", side_effect=OSError(28, "No space left on device"))
    with full, pytest.raises(OSError, match=r"No space.*state"):
        sparse.save(path, x)
    assert sparse.load(path) == "old" and os.listdir(path.parent) == ["state"]
    with pytest.raises(FileNotFoundError, match="missing"):
        sparse.save(path.with_name("missing") / "state", x)
    with pytest.raises(TypeError, match="file must be a path"):
        sparse.save(x, path)
    with path.open() as text, pytest.raises(TypeError, match="or a binary file"):
        sparse.load(text)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(ValueError, match="regular file"):
        sparse.save(pipe, x)


def test_a_link_and_the_permissions_stay(path):
    sparse.save(path, 1)
    path.chmod(0o600)
    (link := path.with_name("latest")).symlink_to(path)
    sparse.save(link, 2)
    assert sparse.load(path) == 2 and link.is_symlink() and path.stat().st_mode & 0o777 == 0o600
