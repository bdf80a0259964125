"""NumPy building blocks that autograd can differentiate. Its complex convention is JAX's."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import autograd.numpy as anp
import numpy as np
import opt_einsum
from autograd.extend import defvjp, defvjp_argnum, primitive

from fuzz.call import Operand


@primitive
def _contract(spec: str, *operands: np.ndarray) -> np.ndarray:
    *terms, output = spec.replace("->", ",").split(",")
    labels, result = terms[0], np.asarray(operands[0])
    for i in range(1, len(terms)):
        needed = "".join([*terms[i + 1 :], output])
        labels, result = _product(labels, result, terms[i], np.asarray(operands[i]), needed)
    return np.asarray(opt_einsum.contract(f"{labels}->{output}", result))


def _product(
    left: str, a: np.ndarray, right: str, b: np.ndarray, needed: str
) -> tuple[str, np.ndarray]:
    """By `matmul`, since `einsum` leaves BLAS out if there is a batch label."""
    extents = dict(zip(left + right, a.shape + b.shape, strict=True))
    batch = [x for x in left if x in right and x in needed]
    summed = [x for x in left if x in right and x not in needed]
    rows, columns = [x for x in left if x not in right], [x for x in right if x not in left]

    def matrices(x: np.ndarray, term: str, *sides: list[str]) -> np.ndarray:
        ordered = x.transpose([term.index(label) for side in sides for label in side])
        return ordered.reshape([prod(extents[label] for label in side) for side in sides])

    result = matrices(a, left, batch, rows, summed) @ matrices(b, right, batch, summed, columns)
    labels = "".join(batch + rows + columns)
    return labels, result.reshape([extents[label] for label in labels])


def _contract_vjp(position: int, _: Any, arguments: Sequence[Any], __: Any) -> Callable[..., Any]:
    spec, *operands = arguments
    *terms, output = spec.replace("->", ",").split(",")
    term, operand = terms.pop(position - 1), operands.pop(position - 1)
    for label, extent in zip(term, operand.shape, strict=True):
        if label not in "".join([*terms, output]):  # summed in this operand alone
            terms, operands = [*terms, label], [*operands, np.ones(extent)]

    def vjp(cotangent: Any) -> Any:
        result = _contract(f"{','.join([output, *terms])}->{term}", cotangent, *operands)
        return result if anp.iscomplexobj(operand) else anp.real(result)

    return vjp


defvjp_argnum(_contract, _contract_vjp)


def einsum(spec: str, *operands: Any, optimize: Any = "greedy") -> Any:
    """Pair by pair, so that a gradient reuses the intermediates."""
    *terms, output = spec.replace("->", ",").split(",")
    distinct = ["".join(dict.fromkeys(term)) for term in terms]
    tensors = [
        x if term == kept else anp.ravel(x)[np.einsum(f"{term}->{kept}", _positions(x))]
        for x, term, kept in zip(operands, terms, distinct, strict=True)
    ]
    shapes = map(anp.shape, tensors)
    spec = f"{','.join(distinct)}->{output}"
    _, path = opt_einsum.contract_path(spec, *shapes, shapes=True, optimize=optimize)
    for positions, _, step, _, _ in path.contraction_list:
        tensors.append(_contract(step, *[tensors.pop(i) for i in positions]))
    return tensors[0]


def _positions(x: Any, start: int = 0) -> np.ndarray:
    return np.arange(start, start + anp.size(x)).reshape(anp.shape(x))


def moving(move: Callable[..., np.ndarray], operands: Sequence[Operand]) -> Callable[..., Any]:
    """From a function that only moves elements, overwrites them or fills in zeros."""

    def reference(*arrays: Any) -> Any:
        pool, arguments, start = [np.zeros(1)], [], 1
        for array, operand in zip(arrays, operands, strict=True):
            arguments.append(array if operand.is_index else _positions(array, start))
            if not operand.is_index:
                pool.append(anp.ravel(array))
                start += operand.size
        return anp.concatenate(pool)[move(*arguments)]

    return reference


@primitive
def add_at(x: np.ndarray, where: Any, updates: np.ndarray) -> np.ndarray:
    result = x.astype(np.result_type(x, updates))
    np.add.at(result, where, updates)
    return result


defvjp(add_at, lambda *_: lambda g: g, None, lambda _, x, where, updates: lambda g: g[where])
