"""CSR-ADM: asynchronous diffusion, and the denoised causal state built on it."""

from worldlemma.csr.episodes import Episode, Windows, sample_windows
from worldlemma.csr.filter import CausalStateFilter, Step
from worldlemma.csr.health import CollapseWarning, Health
from worldlemma.csr.noise import estimate_noise
from worldlemma.csr.replaying import Replayed

__all__ = [
    "CausalStateFilter",
    "CollapseWarning",
    "Episode",
    "Health",
    "Replayed",
    "Step",
    "Windows",
    "estimate_noise",
    "sample_windows",
]
