"""What `accelerate` decided about an equation, and why.

A verdict travels in the equation's name scope. So it survives JAX's caches and transforms, and
`explain` and profilers can read it.
"""

import re
from enum import Enum

from jax.extend.core import JaxprEqn


class Verdict(Enum):
    RUN = True, "products that feed each other are planned as one network"
    COPIES = True, "XLA would first copy a large tensor to permute, conjugate or convert it"
    SKINNY = True, "a large tensor meets a small one"
    MANY_AXES = True, "XLA is slow to permute so many axes"
    EMULATED = True, "emulation on the tensor cores is faster than a native product"
    NEIGHBOUR = True, "it shares a tensor with a rewritten product"
    LONE = True, "XLA has nothing to fuse it with"
    SVD = True, "our SVD is faster than JAX's"
    LEADING = True, "only the leading values and vectors are read"
    GROUPED = True, "our kernels are faster than cuSOLVER on such matrices"

    SMALL = False, "small"
    ELEMENTWISE = False, "elementwise-like, so XLA can fuse it"
    PLAIN = False, "a plain matrix product"
    TF32 = False, "XLA does it as well in TF32"
    FUSIBLE = False, "XLA can fuse it with its neighbours"
    DTYPE = False, "half precision, or another dtype that we do no faster"
    ALGORITHM = False, "it names a dot algorithm"
    AUTO_SHARDED = False, "automatic sharding would gather its operands"
    CLOSED = False, "it is inside a call that accelerate does not open, such as custom_vmap"
    UNUSUAL = False, "its type is weak, symbolic or unreduced, or it runs on the host"
    TURNED_OFF = False, "decompositions=False"
    CUSOLVER = False, "cuSOLVER is as fast on such matrices"
    TINY_MATRICES = False, "a huge stack of tiny matrices, which cuSOLVER takes at once"
    ACCURACY = False, "on so small a matrix, ours is less accurate near zero"
    MIXED = False, "its factors could be combined with those of a call that is left"
    OPTIONS = False, "it names an algorithm, a subset or pivoting"
    EXPLICIT_MESH = False, "outside shard_map, ours would gather a sharded stack"

    def __init__(self, rewritten: bool, reason: str) -> None:
        self.rewritten, self.reason = rewritten, reason

    @property
    def scope(self) -> str:
        return f"accelerate.{self.name}"


_SCOPE = re.compile(rf"\baccelerate\.({'|'.join(Verdict.__members__)})\b")


def verdict_on(equation: JaxprEqn) -> Verdict | None:
    names = _SCOPE.findall(str(equation.source_info.name_stack))
    return Verdict[names[-1]] if names else None
