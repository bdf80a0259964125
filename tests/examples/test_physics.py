"""The physics examples, at small sizes. Each checks itself against a known value."""

from importlib import import_module

import pytest

pytest.importorskip("tqdm")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.jax_free,
    pytest.mark.filterwarnings("ignore:::cotengra"),
]


@pytest.mark.parametrize(
    "command",
    [
        "heisenberg_dmrg --sites 4 --sweeps 2",
        "heisenberg_dmrg --sites 9 --bond 12 --sweeps 3",
        "heisenberg_ipeps",
        "symmetric_dmrg --sites 9",
        "quench_tdvp --sites 7 --time 0.5",
        "quench_tebd --sites 9 --time 2",
        "ising_ctmrg --beta 0.3 --bond 8",
        "ising_ctmrg --beta 0.6 --bond 8",
        "variational_circuit --qubits 16",
        "heisenberg_vqe",
        "quimb_amplitude --qubits 7 --depth 4",
    ],
)
def test_an_example_agrees(capsys, command):
    name, *arguments = command.split()
    if "quimb" in name:
        pytest.importorskip("quimb")
    import_module(f"examples.{name}").main(arguments)
    assert capsys.readouterr().out.split()[-1] == "agrees"


@pytest.mark.parametrize(
    "command",
    [
        "ising_ctmrg --bond 8 --steps 2",
        "heisenberg_ipeps --bond 8 --iterations 2",
        "heisenberg_vqe --layers 1",
        "quench_tdvp --sites 8 --bond 2",
    ],
)
def test_an_example_that_has_not_converged_fails(command):
    name, *arguments = command.split()
    with pytest.raises(SystemExit, match="DISAGREES: raise"):
        import_module(f"examples.{name}").main(arguments)


@pytest.mark.parametrize("sites", [2, 7, 12])
def test_the_two_exact_energies_of_the_chain_agree(sites):
    example = import_module("examples.heisenberg_dmrg")
    assert example.bethe_energy(sites) == pytest.approx(example.diagonalised_energy(sites), 1e-12)


@pytest.mark.parametrize("lattice", [(12,), (2, 3), (6, 1)], ids=str)
def test_central_updates_of_a_random_chain_find_tenpys_energies(lattice):
    from benchmarks.cases.chains import Centre, heisenberg, hubbard
    from benchmarks.peers.tenpy import central_updates

    centre = Centre((heisenberg if len(lattice) == 1 else hubbard)(*lattice), 16)
    assert centre.run()[0] == pytest.approx(central_updates(centre)[0], abs=1e-9)


def test_a_truncating_symmetric_dmrg_finds_tenpys_energy():
    from benchmarks.peers.tenpy import heisenberg_dmrg

    *_, (energy, _) = import_module("examples.symmetric_dmrg").updates(12, 8, 6)
    assert energy == pytest.approx(heisenberg_dmrg(12, 8, 6), abs=1e-6)
