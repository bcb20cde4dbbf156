"""CSR-ADM: asynchronous diffusion, and the denoised causal state built on it."""

from worldlemma.csr.diffusion.denoiser import Denoiser
from worldlemma.csr.episodes import Episode, Windows, sample_windows
from worldlemma.csr.filter.causal_state import CausalStateFilter, Step
from worldlemma.csr.filter.experience import FilterWarning
from worldlemma.csr.filter.health import CollapseWarning, Health
from worldlemma.csr.filter.online import collect_episodes
from worldlemma.csr.filter.relevance import Relevance
from worldlemma.csr.filter.replaying import Replayed
from worldlemma.csr.filter.wrappers import CausalStateWrapper, VectorCausalStateWrapper
from worldlemma.csr.sensors.survey import Channel, UnclearNoiseWarning, estimate_noise

__all__ = [
    "CausalStateFilter",
    "CausalStateWrapper",
    "Channel",
    "CollapseWarning",
    "Denoiser",
    "Episode",
    "FilterWarning",
    "Health",
    "Relevance",
    "Replayed",
    "Step",
    "UnclearNoiseWarning",
    "VectorCausalStateWrapper",
    "Windows",
    "collect_episodes",
    "estimate_noise",
    "sample_windows",
]
