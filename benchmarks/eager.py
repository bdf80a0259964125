"""Times eager calls: repeated ones on tiny arrays beside JAX's own, and first ones."""

import argparse
import os
import tempfile
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import tenferro_jax as tj
from benchmarks.harness import timing
from benchmarks.harness.bars import first_run
from benchmarks.harness.report import markdown
from examples.contract_network import DTYPES

_CALLS, _ROUNDS = 300, 7
_USUAL_BONDS = 30, 60  # run first, for the kernels that serve every shape

Op = Callable[[jax.Array], Any]
TWINS: dict[str, tuple[Op, Op]] = {
    "add": (lambda x: tj.add(x, x), lambda x: jnp.add(x, x)),
    "mul by a number": (lambda x: tj.mul(x, 2.5), lambda x: jnp.multiply(x, 2.5)),
    "exp": (tj.exp, jnp.exp),
    "reduce_sum": (lambda x: tj.reduce_sum(x, 0), lambda x: jnp.sum(x, 0)),
    "transpose": (tj.transpose, jnp.transpose),
    "concatenate": (lambda x: tj.concatenate([x, x], 0), lambda x: jnp.concatenate([x, x], 0)),
    "matmul": (lambda x: tj.matmul(x, x), lambda x: jnp.matmul(x, x)),
    "tensordot": (lambda x: tj.tensordot(x, x, 1), lambda x: jnp.tensordot(x, x, 1)),
    "contract": (lambda x: tj.contract("ij,jk", x, x), lambda x: jnp.einsum("ij,jk", x, x)),
    "einsum": (lambda x: tj.einsum("ij,jk,kl", x, x, x), lambda x: jnp.einsum("ij,jk,kl", x, x, x)),
    "qr": (tj.linalg.qr, jnp.linalg.qr),
}


def microseconds(op: Op, x: jax.Array) -> float:
    def calls() -> None:
        for _ in range(_CALLS):
            result = op(x)
        jax.block_until_ready(result)

    return 1e6 * min(timeit.repeat(calls, number=1, repeat=_ROUNDS)) / _CALLS


def pair_by_pair(left: jax.Array, state: jax.Array, mpo: jax.Array, right: jax.Array) -> jax.Array:
    """The effective Hamiltonian of two-site DMRG, applied once."""
    x = tj.contract("Axa,astb->Axstb", left, state)
    x = tj.contract("Axstb,xySs->AyStb", x, mpo)
    x = tj.contract("AyStb,yzTt->AzSTb", x, mpo)
    return tj.contract("AzSTb,Bzb->ASTB", x, right)


def one_einsum(left: jax.Array, state: jax.Array, mpo: jax.Array, right: jax.Array) -> jax.Array:
    return tj.einsum("Axa,astb,xySs,yzTt,Bzb->ASTB", left, state, mpo, mpo, right)


def _dmrg_operands(bond: int, dtype: str) -> list[jax.Array]:
    rng, shapes = np.random.default_rng(0), [(bond, 5, bond), (bond, 2, 2, bond), (5, 5, 2, 2)]
    tensors = [rng.standard_normal(shape).astype(dtype) for shape in (*shapes, shapes[0])]
    return jax.block_until_ready(jax.device_put(tensors))


def at_new_bonds(product: Callable[..., Any], bonds: list[int], dtype: str) -> Iterator[dict]:
    for bond in _USUAL_BONDS:
        first_run(partial(product, *_dmrg_operands(bond, dtype)))
    for bond in bonds:
        operands, before = _dmrg_operands(bond, dtype), tj.cuda.cache_info().compiles
        seconds, result = first_run(partial(product, *operands))
        compiles = tj.cuda.cache_info().compiles - before
        variants: dict[str, Any] = {"Again": product, "Under jit": jax.jit(product)}
        error = np.linalg.norm(np.ravel(result - variants["Under jit"](*operands)))
        is_right = error <= 1000 * np.finfo(dtype).eps * np.linalg.norm(np.ravel(result))
        later = timing.time_together(
            {x: timing.jax_runner(f, *operands) for x, f in variants.items()}
        )
        yield {
            "DMRG product": product.__name__,
            "Bond": str(bond),
            "First call": f"{1e3 * seconds:.0f}" + " WRONG" * (not is_right),
            "Kernels compiled": str(compiles),
            **{name: f"{1e3 * x:.3f}" for name, x in later.items()},
        }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.eager", description=__doc__)
    parser.add_argument(
        "--bonds", type=int, nargs="+", metavar="N", help="time a DMRG product at these instead"
    )
    parser.add_argument("--dtype", choices=DTYPES, default="float64", help="of that product")
    options = parser.parse_args()
    if options.bonds and min(options.bonds) < 1:
        parser.error("--bonds must be 1 or more")
    rows: list[dict[str, str]] = []
    if options.bonds:
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_enable_compilation_cache", False)
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TENFERRO_CACHE_DIR"] = cache
            for product in (pair_by_pair, one_einsum):
                rows += at_new_bonds(product, options.bonds, options.dtype)
    else:
        x = jnp.eye(4)
        for name, ops in TWINS.items():
            ours, twin = (microseconds(op, x) for op in ops)
            cells = name, f"{ours:.0f}", f"{twin:.0f}", f"{ours / twin:.2f}"
            rows.append(dict(zip(("Op", "Ours", "jax.numpy", "Ratio"), cells, strict=True)))
    unit = "milliseconds" if options.bonds else "microseconds"
    print(f"{jax.devices()[0].device_kind}; jax {jax.__version__}. Times are in {unit}.")
    print(*markdown(rows), sep="\n")


if __name__ == "__main__":
    main()
