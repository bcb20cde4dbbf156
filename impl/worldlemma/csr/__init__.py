"""CSR-ADM: asynchronous diffusion, and the denoised causal state built on it."""

from worldlemma.csr.denoiser import Denoiser
from worldlemma.csr.episodes import Episode, Windows, sample_windows
from worldlemma.csr.filter import CausalStateFilter, Step
from worldlemma.csr.health import CollapseWarning, Health
from worldlemma.csr.noise import estimate_noise
from worldlemma.csr.online import collect_episodes
from worldlemma.csr.replaying import Replayed
from worldlemma.csr.wrappers import CausalStateWrapper, VectorCausalStateWrapper

__all__ = [
    "CausalStateFilter",
    "CausalStateWrapper",
    "CollapseWarning",
    "Denoiser",
    "Episode",
    "Health",
    "Replayed",
    "Step",
    "VectorCausalStateWrapper",
    "Windows",
    "collect_episodes",
    "estimate_noise",
    "sample_windows",
]
