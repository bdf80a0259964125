"""State vectors of qubits: gates, Pauli sums, probabilities and measurements."""

from tenferro_jax._ops.statevector.circuit import apply_gates, apply_layers
from tenferro_jax._ops.statevector.gate_types import Controlled, Phase, Rotations
from tenferro_jax._ops.statevector.paulis import apply_paulis, expectation
from tenferro_jax._ops.statevector.readout import (
    measure,
    probabilities,
    reduced_density_matrix,
    sample,
)

__all__ = [
    "Controlled",
    "Phase",
    "Rotations",
    "apply_gates",
    "apply_layers",
    "apply_paulis",
    "expectation",
    "measure",
    "probabilities",
    "reduced_density_matrix",
    "sample",
]
