"""The claims of the CSR-ADM paper."""

TITLE = "Provable Causal State Representation under Asynchronous Diffusion Model for POMDPs"
CHAPTERS = (
    "wasserstein",
    "bisimulation",
    "contraction",
    "values",
    "models",
    "diffusion",
    "score_matching",
    "sampling",
    "regularity",
    "networks",
)
