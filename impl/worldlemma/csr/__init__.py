"""CSR-ADM: asynchronous diffusion, and the denoised causal state built on it."""

from worldlemma.csr.diffusion.denoiser import Denoiser
from worldlemma.csr.episodes import Episode, Windows, sample_windows
from worldlemma.csr.filter.causal_state import CausalStateFilter, Step
from worldlemma.csr.filter.health import CollapseWarning, Health
from worldlemma.csr.filter.online import collect_episodes
from worldlemma.csr.filter.replaying import Replayed
from worldlemma.csr.filter.wrappers import CausalStateWrapper, VectorCausalStateWrapper
from worldlemma.csr.linear.noise import estimate_noise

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
