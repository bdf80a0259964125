"""`capabilities`: which op takes which dtype, found by tracing the ops themselves."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jax
import numpy as np
from jax.lax import GatherDimensionNumbers, ScatterDimensionNumbers

from tenferro_jax._ops.contraction import functions as contract
from tenferro_jax._ops.core.arguments import KINDS
from tenferro_jax._ops.elementwise import functions as elementwise
from tenferro_jax._ops.elementwise import reductions
from tenferro_jax._ops.grouped.functions import GemmJob, grouped_gemm, grouped_matmul
from tenferro_jax._ops.indexing import dynamic as indexing
from tenferro_jax._ops.indexing import static as slicing
from tenferro_jax._ops.indexing import structural
from tenferro_jax._ops.linalg import functions as linalg
from tenferro_jax._ops.linalg.split import split
from tenferro_jax._ops.network.einsum import einsum
from tenferro_jax._ops.statevector import circuit, paulis, readout
from tenferro_jax._ops.transpose import transpose
from tenferro_jax._plan.indexing.views import View

_ROWS = np.array([[2], [0], [2]], np.int32)
_BACKWARDS = View((3, 3), (-1, 3), 2)
_JOBS = GemmJob(2, 1, 3, 0, 6, 0), GemmJob(1, 2, 3, 6, 0, 3)


def _scatter(x: Any, y: Any) -> jax.Array:
    return indexing.scatter(x, _ROWS, y, ScatterDimensionNumbers((1,), (0,), (0,)), combine="set")


def _on_first(function: Callable[..., Any], *rest: Any) -> Callable[[Any, Any], Any]:
    return lambda x, y: function(x, *rest)


# A call of each op on two square matrices of one dtype. The tests make the same calls.
SAMPLE_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "contract": partial(contract.contract, "ik,kj->ji"),
    "dot_general": lambda x, y: contract.dot_general(x, y, (((1,), (0,)), ((), ()))),
    "tensordot": contract.tensordot,
    "matmul": contract.matmul,
    "vdot": contract.vdot,
    "einsum": partial(einsum, "ik,kj->ji"),
    "grouped_gemm": lambda x, y: grouped_gemm(x.reshape(-1), y.reshape(-1), _JOBS),
    "grouped_matmul": lambda x, y: grouped_matmul([x], [y])[0],
    "transpose": _on_first(transpose),
    **{
        name: f if arity == 2 else _on_first(f)
        for name, (f, arity) in elementwise.FROM_TABLE.items()
    },
    "conj": _on_first(elementwise.conj),
    "compare": lambda x, y: elementwise.compare(x, y, "eq"),
    "select": lambda x, y: elementwise.select(np.eye(3, dtype=bool), x, y),
    "clamp": lambda x, y: elementwise.clamp(x, y, y[::-1]),
    "broadcast_multiply": lambda x, y: structural.broadcast_multiply(
        x, (0, 1), y, (2, 1), (3, 3, 3)
    ),
    "reshape": _on_first(structural.reshape, (9,), (1, 0)),
    "broadcast_in_dim": _on_first(structural.broadcast_in_dim, (3, 2, 3), (0, 2)),
    "cast": lambda x, y: structural.cast(x, x.dtype),
    "extract_diagonal": _on_first(structural.extract_diagonal, 0, 1),
    "embed_diagonal": _on_first(structural.embed_diagonal, 1, 0),
    "tril": _on_first(structural.tril),
    "triu": _on_first(structural.triu),
    "to_contiguous": _on_first(structural.to_contiguous, _BACKWARDS),
    "copy_into": partial(structural.copy_into, dst_view=_BACKWARDS),
    **{
        f"reduce_{name}": _on_first(getattr(reductions, f"reduce_{name}"), (0,))
        for name in ("sum", "prod", "max", "min", "sum_squares")
    },
    "gather": _on_first(indexing.gather, _ROWS, GatherDimensionNumbers((1,), (0,), (0,)), (1, 3)),
    "scatter": _scatter,
    "slice": _on_first(slicing.slice, (0, 1), (3, 3), (2, 1)),
    "dynamic_slice": _on_first(indexing.dynamic_slice, (1, 0), (2, 2)),
    "dynamic_update_slice": lambda x, y: indexing.dynamic_update_slice(x, y[:2], (1, 0)),
    "pad": lambda x, y: slicing.pad(x, y[0, 0], [(1, -1, 1), (0, 2, 0)]),
    "concatenate": lambda x, y: slicing.concatenate([x, y], 1),
    "reverse": _on_first(slicing.reverse, (1,)),
}

# Likewise for the decompositions, which return several arrays and are not our kernels alone.
DECOMPOSITION_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "linalg.svd": lambda x, y: linalg.svd(x).U,
    "linalg.qr": lambda x, y: linalg.qr(x).Q,
    "linalg.eigh": lambda x, y: linalg.eigh(x).eigenvectors,
    "linalg.svdvals": lambda x, y: linalg.svdvals(x),
    "linalg.eigvalsh": lambda x, y: linalg.eigvalsh(x),
    "linalg.hermitian_function": lambda x, y: linalg.hermitian_function(x, jax.lax.sin),
    "linalg.polar": lambda x, y: linalg.polar(x)[0],
    "linalg.grouped_svd": lambda x, y: linalg.grouped_svd([x, y[:2]])[1].U,
    "linalg.grouped_qr": lambda x, y: linalg.grouped_qr([x, y[:2]])[1].Q,
    "linalg.grouped_eigh": lambda x, y: linalg.grouped_eigh([x, y[:2, :2]])[1].eigenvectors,
    "split": lambda x, y: split("ij->ki,kj", x, max_rank=2, absorb="both").left,
}

# Likewise for the ops on a state, which is here the 2 x 2 corner of the first matrix.
STATE_CALLS: dict[str, Callable[[Any, Any], Any]] = {
    "statevector.apply_gates": lambda x, y: circuit.apply_gates(x[:2, :2], [y[:2, :2]], [1]),
    "statevector.apply_layers": lambda x, y: circuit.apply_layers(
        x[:2, :2], lambda gate: ([gate], [1]), y[None, :2, :2]
    ),
    "statevector.measure": lambda x, y: readout.measure(jax.random.key(0), x[:2, :2], [1])[1],
    "statevector.reduced_density_matrix": lambda x, y: readout.reduced_density_matrix(x[:2, :2], 1),
    "statevector.expectation": lambda x, y: paulis.expectation(x[:2, :2], ["X0 Y1"]),
    "statevector.apply_paulis": lambda x, y: paulis.apply_paulis(x[:2, :2], ["Y1"], y[0, :1]),
    "statevector.probabilities": lambda x, y: readout.probabilities(x[:2, :2], [1]),
    "statevector.sample": lambda x, y: readout.sample(jax.random.key(0), x[:2, :2], 3),
}
_CALLS = SAMPLE_CALLS | DECOMPOSITION_CALLS | STATE_CALLS


@cache
def _result_dtypes(op: str) -> dict[str, str]:
    found = {}
    for dtype in KINDS:
        x = jax.ShapeDtypeStruct((3, 3), dtype)
        with suppress(TypeError), jax.enable_x64(True):
            found[dtype.name] = jax.eval_shape(_CALLS[op], x, x).dtype.name
    return found


def capabilities() -> dict[str, dict[str, str]]:
    """For each op, the names of the dtypes that it takes, each with the name of its result's.

    `capabilities()["abs"]["complex64"]` is `"float32"`. A decomposition's result is its vectors.
    """
    return {op: dict(_result_dtypes(op)) for op in _CALLS}
