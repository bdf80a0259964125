"""TeNPy's two-site DMRG, set up as examples/symmetric_dmrg.py is."""

import logging
import time
from typing import Any

import jax
import numpy as np
from tenpy.algorithms.dmrg import TwoSiteDMRGEngine
from tenpy.linalg import np_conserved
from tenpy.models.hubbard import FermiHubbardModel
from tenpy.models.xxz_chain import XXZChain
from tenpy.networks.mps import MPS

from benchmarks.cases.chains import HOPPING, REPULSION, Centre
from examples.symmetric_dmrg import LANCZOS_STEPS


def _model(lattice: tuple[int, ...]) -> Any:
    logging.getLogger("tenpy").setLevel(logging.ERROR)
    if len(lattice) == 1:
        return XXZChain({"L": lattice[0], "Jxx": 1, "Jz": 1, "hz": 0, "bc_MPS": "finite"})
    length, width = lattice
    cylinder = {"lattice": "Square", "Lx": length, "Ly": width, "bc_y": "cylinder"}
    shape = cylinder if width > 1 else {"lattice": "Chain", "L": length}
    conserved = {"cons_N": "N", "cons_Sz": "Sz", "bc_MPS": "finite"}
    return FermiHubbardModel({"t": HOPPING, "U": REPULSION, **shape, **conserved})


def _engine(state: MPS, model: Any, bond: int) -> Any:
    lanczos = {"N_min": LANCZOS_STEPS, "N_max": LANCZOS_STEPS, "cutoff": 1e-7}
    options = {
        "trunc_params": {"chi_max": bond, "svd_min": None, "trunc_cut": 1e-12},
        "lanczos_params": lanczos,
        "diag_method": "lanczos",
        "combine": True,
    }
    return TwoSiteDMRGEngine(state, model, options)


def heisenberg_dmrg(sites: int, bond: int, sweeps: int) -> float:
    """The last update's energy, starting from the Neel state."""
    model, spins = _model((sites,)), [("up", "down")[i % 2] for i in range(sites)]
    state = MPS.from_product_state(model.lat.mps_sites(), spins, unit_cell_width=sites)
    engine = _engine(state, model, bond)
    for _ in range(sweeps):
        engine.sweep()
    return float(engine.update_stats["E_total"][-1])


def central_updates(
    centre: Centre, has_random_environments: bool = False
) -> tuple[list[float], float]:
    """The energies, and the seconds for each update. Building the environments is not timed.

    Random ones have the same blocks and save that time, but the energies then mean nothing.
    """
    tensors, updated = centre.state, centre.updated
    model, first = _model(centre.model.lattice), updated[0]
    sites = model.lat.mps_sites()
    arrays = [_converted(x, site) for x, site in zip(tensors, sites, strict=True)]
    # No update reads the Schmidt values, since the first updated site holds the weights.
    values = [np.ones(x.shape[0]) for x in tensors] + [np.ones(1)]
    forms = ["A"] * first + ["Th"] + ["B"] * (len(tensors) - first - 1)
    state = MPS(sites, arrays, values, form=forms, unit_cell_width=model.lat.mps_unit_cell_width)
    engine = _engine(state, model, centre.bond)
    if has_random_environments:
        env, last = engine.env, updated[-1] + 1
        env.set_LP(first, _random_like(env.init_LP(first)), age=first)
        env.set_RP(last, _random_like(env.init_RP(last)), age=len(sites) - last - 1)
    engine.env.get_LP(first)
    engine.env.get_RP(first + 1)
    engine.get_sweep_schedule = lambda: [(i, True, (True, False)) for i in updated]
    start = time.perf_counter()
    engine.sweep()
    return engine.update_stats["E_total"], (time.perf_counter() - start) / len(updated)


def _random_like(x: np_conserved.Array) -> np_conserved.Array:
    draw = np.random.default_rng(0).standard_normal
    return np_conserved.Array.from_func(draw, x.legs, qtotal=x.qtotal, labels=x.get_leg_labels())


def _converted(x: Any, site: Any) -> np_conserved.Array:
    def leg(own: Any) -> Any:
        ends, charges = (
            np.cumsum([0, *own.sectors.values()]),
            np.reshape(list(own.sectors), (len(own.sectors), -1)),
        )
        return np_conserved.LegCharge.from_qind(site.leg.chinfo, ends, charges, (-1) ** own.dual)

    legs = [leg(x.legs[0]), site.leg, leg(x.legs[2])]
    array = np_conserved.zeros(legs, labels=["vL", "p", "vR"])
    for key, block in jax.device_get(x.blocks()).items():
        indices = [
            own.get_qindex_of_charges(np.atleast_1d(q) * own.qconj)
            for own, q in zip(legs, key, strict=True)
        ]
        array.get_block(np.array(indices), insert=True)[...] = block
    return array
