"""From a plan's kernels to CUDA source and launch shapes. No JAX.

The generated text is only named constants, index maps and scalar expressions; the code is in
`_kernels`. Each module here registers its family's kernels with `launch_of`.
"""

from tenferro_jax._codegen import (  # noqa: F401
    contraction,
    elementwise,
    grouped,
    indexing,
    linalg,
    network,
    permute,
    real_matrices,
    statevector,
    vectors,
)
from tenferro_jax._codegen.source import MAY_SPILL, Launch, headers, is_generated, launch_of

__all__ = ["MAY_SPILL", "Launch", "headers", "is_generated", "launch_of"]
