"""Testing your own ops. `tenferro_jax.testing.plugin` is a plugin for pytest."""

from tenferro_jax.testing._check import Checked, SkippedContext, check_op

__all__ = ["Checked", "SkippedContext", "check_op"]
