"""What each release offered and stored, which every later one must keep working.

The files that are named after a commit were written with that release installed, on jax 0.10.2 and
NVRTC 13.0, by `python -m tests.released`. Add a new release's files beside them, and change none.
"""

import dataclasses
import inspect
import re
import typing
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj

HERE = Path(__file__).parent
COMMITS = sorted(file.stem for file in HERE.glob("*.json"))

AXPY = """
__global__ void axpy(float a, const float* x, float* y) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] += a * x[i];
}"""


def updates(s, a):
    """A launch and a GEMM of payload version 1 and a launch of version 2, each updating a slice."""
    axpy = tj.cuda.Kernel(AXPY, "axpy")
    return (
        tj.dynamic_update_slice(s[0].reshape(-1), jnp.zeros(2, s.dtype), (np.int32(5),)),
        tj.contract("ik,kj", a, a, beta=2, into=s[1]),
        axpy(3.0, a, tj.cuda.InOut(s[2]), grid=256, block=256),
    )


def overlap(s, a):
    return s.at[1].set(tj.transpose(s[1]))


def halves(s, a):
    """Two GEMMs of payload version 2, of which one widens."""
    wide = {"preferred_element_type": "float32"}
    return (
        tj.matmul(s[0].astype("float16"), a.astype("float16")),
        tj.einsum("ik,jk", s[1].astype("bfloat16"), a.astype("bfloat16"), **wide),
    )


PROGRAMS = updates, overlap, halves
OPERANDS = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((3, 256, 256), (256, 256))]


def exports():
    return {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (tj, tj.cuda, tj.linalg, tj.sparse, tj.statevector)
        for name in module.__all__
    }


def classes():
    """Those that are exported, and those that only a call returns."""
    explanation = tj.explain(tj.accelerate(jnp.matmul, min_bytes=0), *[np.ones((9, 9, 9))] * 2)
    returned = {
        "Explanation": explanation,
        "Decision": explanation.decisions[0],
        "KernelReport": tj.explain(tj.transpose, np.ones((2, 3))).kernels[0],
        "CacheInfo": tj.cuda.cache_info(),
        "Structure": tj.sparse.BlockTensor.from_blocks({(0,): np.ones(1)}).structure,
        "Fused": tj.fuse(jnp.exp),
        "SVDResult": jax.eval_shape(tj.linalg.svd, np.eye(2)),
        "QRResult": jax.eval_shape(tj.linalg.qr, np.eye(2)),
        "EighResult": jax.eval_shape(tj.linalg.eigh, np.eye(2)),
    }
    found = {name: type(x) for name, x in returned.items()}
    resources = typing.get_type_hints(found["CacheInfo"])["resources"]  # empty without a GPU
    found["ResourceCacheInfo"] = typing.get_args(resources)[0]
    return found | {name: x for name, x in exports().items() if inspect.isclass(x)}


def members():
    """By dotted name. A tuple's `_fields` is among them, since callers unpack it."""
    found = {}
    for name, kind in classes().items():
        fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
        found |= {f"{name}.{x.name}": None for x in fields if not x.name.startswith("_")}
        ours = [base for base in kind.__mro__ if base.__module__.startswith("tenferro_jax")]
        for member in {member for base in ours for member in vars(base)}:
            if not member.startswith("_") or re.fullmatch(_SPECIAL, member):
                found[f"{name}.{member}"] = getattr(kind, member)
    return found


_SPECIAL = r"_fields|__(call|r?add|sub|neg|r?mul|r?truediv|pow|getitem|float|complex)__"


def parameters(thing):
    """Each one's name, kind and default; None for what cannot be called."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing) or inspect.isclass(thing)):
        return None
    if inspect.isclass(thing) and issubclass(thing, Exception):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(thing).parameters.values()
    ]


def flags(root):
    """Those of each command, by its file."""
    files = [root / "tenferro_jax/__main__.py", *sorted(root.glob("examples/*.py"))]
    found = {str(f.relative_to(root)): re.findall(r'"(--[a-z-]+)"', f.read_text()) for f in files}
    return {name: each for name, each in found.items() if each}
