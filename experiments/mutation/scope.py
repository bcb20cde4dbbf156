"""Which code counts as mathematical: whatever computes a loss, a target, an update or a measure.

Left out are reading and writing, checks of input, settings, reports, environments, the layout of
networks, and the thresholds that turn measures into findings. The product's tests cover those.
"""

from __future__ import annotations

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
PACKAGE = CHECKOUT / "impl/worldlemma"
FAULTS = Path(__file__).with_name("faults.toml")

AREAS = {
    "Exact solver": {
        "bisimulation": "abstraction bounds certificate couplings linear metric simplex transport "
        "values",
    },
    "Calibration and statistics": {
        "audit/calibration": "controls formulas procedure ranks",
        "audit": "comparison",
        "sweep": "estimates",
    },
    "Encoder's measures": {
        "audit/measures/encoder": "dependence jacobian layers occupancy picture probes scatter "
        "symmetry transforms"
    },
    "Parts' measures": {
        "audit/measures": "actor alignment continuation critic decoder dynamics estimate "
        "experience imagination latent numerics play prediction readout regression reward skill "
        "tracing",
    },
    "Dreamer": {"dreamer": "agent behaviour layers losses policy rssm"},
    "SAC and baselines": {
        "agents": "agent experience",
        "agents/baselines": "averaging dbc dmbp recurrent",
        "agents/sac": "adam compiled kernels learner losses perceptrons",
    },
    "Diffusion": {"csr/diffusion": "asynchronous deconvolution gaps losses mixture process"},
    "Linear models": {"csr/linear": "kalman noise statespace"},
    "Filter": {
        "csr": "training units",
        "csr/filter": "corrected focus focused health metric printed priors relevance stepping",
        "csr/sensors": "guard quiet samples trends",
    },
    "Relevance": {"csr/relevance": "cues dependence evidence features selection separation series"},
}
"""For each area, its folders and their modules."""

_SAVING = {"additions", "load", "load_state_dict", "restore", "snapshot", "state_dict", "tensors"}
_SAVING |= {"moments", "other_tensors", "policy_tensors", "_both", "_own_tensors"}
_LEARNERS = ("agents/", "dreamer/agent.py", "csr/training.py")

_LEFT_OUT = {
    # They only choose where to search. The likelihood judges what is found, and is mutated.
    "csr/diffusion/deconvolution.py": "deconvolve _cuts _split _merge",
    "csr/linear/statespace.py": "_interpolate _best_order _canonical_states _first_model",
    # They put a result into words, or draw it.
    "audit/calibration/procedure.py": "_scaling_notes",
    "audit/measures/play.py": "_exhibit",
    "csr/filter/relevance.py": "explanation labels mixed plot relevance_of summary table __str__",
    # They group runs by their names and settings, and put the result into words.
    "audit/comparison.py": "causes compare name require_reached setting_text settings _differences "
    "_differing _lead _named _notes _seeds _settings_apart _span",
}
_ONLY = {
    "csr/filter/focus.py": "inherit",
    "dreamer/layers.py": "mixed_softmax normal_parameters symexp symlog",
}

MODULES = {
    f"{folder}/{name}.py": area
    for area, folders in AREAS.items()
    for folder, names in folders.items()
    for name in names.split()
}
"""The area of each module, by its path within the package."""


def is_left_out(module: str, function: str) -> bool:
    """For the name of a function, or `Class.method`."""
    name = function.rpartition(".")[2]
    if module in _ONLY:
        return name not in _ONLY[module].split()
    saves = name in _SAVING and module.startswith(_LEARNERS)
    return saves or name in _LEFT_OUT.get(module, "").split()
