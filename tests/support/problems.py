"""Contractions for the kernel tests: a way to state one, and a way to draw one."""

from dataclasses import dataclass
from math import prod
from string import ascii_letters

import numpy as np
from hypothesis import strategies as st

from tenferro_jax._plan.contraction.choose import candidates
from tenferro_jax._plan.problem import FULL, Arithmetic, ComputeType, contraction_of
from tests.support.backends import execute
from tests.support.reference import DTYPES, FLOATS, assert_einsum, random


@dataclass
class Case:
    spec: str
    extents: dict
    dtypes: tuple = ("float64",) * 3
    conjugate: tuple = (False, False)
    scaling: int = 0  # 1 with alpha; 2 with beta and into as well
    compute: ComputeType = FULL
    is_eager: bool = False

    def __post_init__(self):
        self.dtypes = tuple(map(np.dtype, self.dtypes))
        self.terms = self.spec.replace("->", ",").split(",")
        self.shapes = [tuple(self.extents[label] for label in term) for term in self.terms]
        conjugate = tuple(
            c and d.kind == "c" for c, d in zip(self.conjugate, self.dtypes, strict=False)
        )
        arithmetic = Arithmetic(
            self.dtypes, conjugate, self.scaling > 0, self.scaling > 1, self.compute, self.is_eager
        )
        self.problem = contraction_of(*zip(self.terms, self.shapes, strict=True), arithmetic)

    def plans(self, target):
        """Every specialised plan, the planner's favourite first, built on demand."""
        ranked = sorted(candidates(self.problem, target), key=lambda candidate: candidate.seconds)
        return (plan for candidate in ranked if (plan := candidate.build()))

    def check(self, plan):
        rng = np.random.default_rng(0)
        lhs, rhs, into = (random(rng, *pair) for pair in zip(self.shapes, self.dtypes, strict=True))
        alpha, beta = random(rng, (2,), self.dtypes[2])
        scaling = [{}, {"alpha": alpha}, {"alpha": alpha, "beta": beta, "into": into}][self.scaling]
        result = execute(plan, {"lhs": lhs, "rhs": rhs, **scaling}).reshape(self.shapes[2])
        operands = [
            x.conj() if c and x.dtype.kind == "c" else x
            for x, c in zip((lhs, rhs), self.conjugate, strict=True)
        ]
        assert_einsum(result, self.spec, *operands, dtype=self.dtypes[2], **scaling)


EXTENTS = st.sampled_from([2, 3, 2, 5, 4, 7, 8, 13, 16, 1, 24, 33, 70, 131, 512, 1031])

MIXED_DTYPES = [
    ("float32", "complex64", "complex64"),
    ("complex128", "float64", "complex128"),
    ("float32", "complex128", "complex128"),
    ("float32", "float64", "float64"),
    ("int32", "float32", "float32"),
    ("bool", "int64", "int64"),
]
DTYPE_TRIPLES = st.sampled_from([(d, d, d) for d in FLOATS + DTYPES] + MIXED_DTYPES)


@st.composite
def cases(draw, most_products=1 << 20, most_elements=1 << 17):
    terms, extents = ["", "", ""], {}
    # The tensors that an axis is in: M, N, K, batch, a lone sum, a diagonal.
    kinds = st.sampled_from([(0, 2), (1, 2), (0, 1)] * 3 + [(0, 1, 2), (0,), (1, 1, 2)])
    for label in ascii_letters[: draw(st.sampled_from([6, 4, 8, 12, 3, 18, 1]))]:
        extents[label], tensors = draw(EXTENTS), draw(kinds)
        grown = [term + label * tensors.count(i) for i, term in enumerate(terms)]
        largest = max(prod(extents[x] for x in term) for term in grown)
        if prod(extents.values()) <= most_products and largest <= most_elements:
            terms = grown
        else:
            del extents[label]
    lhs, rhs, out = ("".join(draw(st.permutations(term))) for term in terms)
    conjugate = draw(st.tuples(st.booleans(), st.booleans()))
    return Case(
        f"{lhs},{rhs}->{out}", extents, draw(DTYPE_TRIPLES), conjugate, draw(st.integers(0, 2))
    )
