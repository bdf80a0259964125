"""The public functions and the primitives behind them."""

# Importing these registers derivatives for primitives that are defined elsewhere.
from tenferro_jax._ops import fusion_rules
from tenferro_jax._ops.indexing import gather_scatter_rules

__all__ = ["fusion_rules", "gather_scatter_rules"]
