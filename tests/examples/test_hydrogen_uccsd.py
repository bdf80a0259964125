"""The UCCSD example, and the docs' recipe for Qiskit's circuits."""

import re

import jax.numpy as jnp
import numpy as np
import pytest

from examples import hydrogen_uccsd
from tenferro_jax.statevector import apply_gates
from tests.support import ROOT


def test_the_hydrogen_molecule_has_its_known_energy(capsys):
    hydrogen_uccsd.main(["--atoms", "2"])
    _, found, _, exact, verdict = capsys.readouterr().out.split()
    assert verdict == "agrees" and found == exact
    assert float(exact) == pytest.approx(-1.1373, abs=1e-4)  # full CI in STO-3G at 1.4 bohr


@pytest.mark.slow
def test_four_atoms_reach_chemical_accuracy(capsys):
    hydrogen_uccsd.main([])
    assert capsys.readouterr().out.endswith("agrees\n")


def test_the_recipe_gives_qiskits_own_state():
    random = pytest.importorskip("qiskit.circuit.random")
    from qiskit.quantum_info import Statevector

    circuit = random.random_circuit(5, 6, max_operands=3, seed=0)
    steps = [
        (x.operation.to_matrix(), [circuit.find_bit(q).index for q in x.qubits])
        for x in circuit.data
    ]
    page, names = (
        (ROOT / "docs/statevector.md").read_text(),
        {"apply_gates": apply_gates, "jnp": jnp},
    )
    exec(re.search(r"def from_qiskit.*?\n\n", page, re.DOTALL)[0], names)
    found = names["from_qiskit"](circuit.num_qubits, steps)
    np.testing.assert_allclose(found, Statevector(circuit).data, atol=1e-5)
