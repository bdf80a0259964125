"""The steps that are built from cuSOLVER and GEMMs, and their times. `_ops/linalg` runs them."""

from dataclasses import dataclass
from math import sqrt

from tenferro_jax._plan.linalg.problem import Stack
from tenferro_jax._plan.shapes import ceil_div
from tenferro_jax._plan.target import Target

_LEAST_OVERSAMPLING = 32
# jaxlib gives most stacks to cuBLAS's batched QR, which is unblocked. Past this side we loop.
_BATCHED_QR_SIDE = 128
_JACOBI_EIGH_SIDE = 32  # up to which JAX asks for cuSOLVER's Jacobi method
_BATCHED_EIGH_SIDE = 128


def flop_seconds(target: Target) -> float:
    """In double precision, at the peak rate."""
    return 1 / (2 * target.peak_rate(8) * target.multiprocessors * target.clock)


def _qr_seconds(stack: Stack, target: Target) -> float:
    model = target.tuning.linalg
    arithmetic = model.qr_products * stack.product_flops(stack.shorter) * flop_seconds(target)
    column = model.qr_column + model.qr_row * (stack.rows - stack.shorter)
    latency = column * stack.shorter + model.library_call
    if stack.batch == 1 or stack.longer > _BATCHED_QR_SIDE:
        return arithmetic + stack.batch * latency
    waves = stack._replace(batch=ceil_div(stack.batch, target.multiprocessors))
    unblocked = model.unblocked_qr_flop * waves.product_flops(stack.shorter)
    return arithmetic + latency + unblocked + stack.batch * model.batched_matrix


def _eigh_seconds(stack: Stack, target: Target) -> float:
    """Of square matrices with the shorter side."""
    model, side = target.tuning.linalg, stack.shorter
    flops = stack._replace(rows=side, columns=side).product_flops(side)
    column = model.jacobi_column if side <= _JACOBI_EIGH_SIDE else model.eigh_column
    latency = column * side + model.library_call
    if side <= _BATCHED_EIGH_SIDE:
        arithmetic = model.batched_eigh_products * flops * flop_seconds(target)
        return arithmetic + latency + stack.batch * model.batched_matrix
    # The reduction to a tridiagonal matrix reads what is left of the matrix for every column.
    traffic = model.eigh_passes * stack.batch * side**3 * stack.dtype.itemsize / target.bandwidth
    arithmetic = model.eigh_products * flops * flop_seconds(target)
    return traffic + arithmetic + latency * (1 + model.eigh_overlap * (stack.batch - 1))


@dataclass(frozen=True)
class LibraryMethod:
    stack: Stack

    @property
    def bytes(self) -> int:
        return 2 * self.stack.bytes

    @property
    def flops(self) -> int:
        return 2 * self.stack.product_flops(self.stack.shorter)


@dataclass(frozen=True)
class CuSolver(LibraryMethod):
    """QR or eigh, as `jax.lax.linalg` calls them."""

    @property
    def strategy(self) -> str:
        return f"cuSOLVER {self.stack.kind}" + ", one by one" * self.is_looped

    @property
    def is_looped(self) -> bool:
        stack = self.stack
        return stack.kind == "qr" and stack.batch > 1 and stack.longer > _BATCHED_QR_SIDE

    def seconds(self, target: Target) -> float:
        return (_qr_seconds if self.stack.kind == "qr" else _eigh_seconds)(self.stack, target)


@dataclass(frozen=True)
class LayeredGram(LibraryMethod):
    """An SVD from up to three eigendecompositions of Gram matrices, and one QR."""

    keep: int | None = None  # if only so many values are wanted

    strategy = "layered Gram eigh"

    @property
    def flops(self) -> int:
        return 12 * self.stack.product_flops(self.stack.shorter)

    def seconds(self, target: Target) -> float:
        stack = self.stack._replace(dtype=self.stack.wide_dtype)
        kept = stack._replace(rows=stack.longer, columns=self.keep or stack.shorter)
        # The fewer values are kept, the likelier it is that the first layer settles them all.
        lower = target.tuning.linalg.lower_layers * sqrt(kept.columns / stack.shorter)
        layers = 1 + lower * self.stack.is_double
        products = self.flops * flop_seconds(target)
        return layers * _eigh_seconds(stack, target) + _qr_seconds(kept, target) + products


@dataclass(frozen=True)
class TreeOfQrs(LibraryMethod):
    """A QR or an SVD, from the QRs of `count` equal leaves. The root has the rows left over."""

    count: int

    @property
    def leaf_rows(self) -> int:
        return self.stack.longer // self.count

    @property
    def leaves(self) -> Stack:
        stack = self.stack
        return Stack("qr", stack.batch * self.count, self.leaf_rows, stack.shorter, stack.dtype)

    @property
    def root(self) -> Stack:
        rows = self.count * self.stack.shorter + self.stack.longer % self.count
        return self.stack._replace(rows=rows, columns=self.stack.shorter)

    @property
    def strategy(self) -> str:
        return f"tree of QRs ({self.count:,} leaves)"


@dataclass(frozen=True)
class SubspaceIteration(LibraryMethod):
    """The `keep` largest values. Its costs are counted in products with the matrix."""

    keep: int
    extraction_cost: int = 0  # of one Rayleigh-Ritz step
    budget: int = 0  # past which the dense method takes over

    FIRST_PRODUCTS = 2  # before the first extraction

    @property
    def width(self) -> int:
        return self.keep + max(self.keep, _LEAST_OVERSAMPLING)

    @property
    def strategy(self) -> str:
        return f"subspace iteration ({self.width} columns)"

    @property
    def flops(self) -> int:
        """Of the first round."""
        return (self.FIRST_PRODUCTS + 3) * self.stack.product_flops(self.width)

    def product_seconds(self, target: Target) -> float:
        """For one matrix, with the Cholesky QR that follows."""
        one = self.stack._replace(batch=1)
        cholesky = target.tuning.linalg.cholesky_column * self.width
        return 1.5 * one.product_flops(self.width) * flop_seconds(target) + cholesky


@dataclass(frozen=True)
class KeepLeading(LibraryMethod):
    """Takes the `keep` largest values and their vectors from the stack's factors."""

    keep: int

    strategy = "truncation"
    flops = 0


@dataclass(frozen=True)
class SmallValues(LibraryMethod):
    """Replaces an SVD or eigh by cuSOLVER's, where that may get its small values to more digits."""

    keep: int

    strategy = "check of the small values"
    flops = 0
