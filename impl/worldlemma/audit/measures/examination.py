"""One agent before the measures: what they are given, and the passes that they share."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.measures.encoder import ProtocolName
from worldlemma.audit.measures.estimate import Unmeasured
from worldlemma.audit.measures.inputs import Inputs
from worldlemma.audit.measures.tracing import Filtered, filter_clips
from worldlemma.protocols import Clips, Described, SequenceModel, Traits

Latent = Literal["embedding", "posterior"]


@dataclass(frozen=True)
class Method:
    """Everything besides the agent and the experience that a measurement depends on."""

    protocol: ProtocolName = "fast"
    latent: Latent = "embedding"
    seed: int = 0
    region: tuple[int, int] | None = None


@dataclass(frozen=True)
class Examination:
    """An agent with the experience to measure it on."""

    agent: object
    inputs: Inputs
    clips: Clips | None
    method: Method
    device: torch.device
    progress: Progress = silent

    @property
    def traits(self) -> Traits:
        """What the agent says of itself."""
        return self.agent.traits if isinstance(self.agent, Described) else Traits()

    @cached_property
    def filtered(self) -> Filtered | Unmeasured:
        """The agent's pass over the clips."""
        if not isinstance(self.agent, SequenceModel):
            return Unmeasured("The model has no dynamics: it lacks trace and posterior.")
        if self.clips is None:
            return Unmeasured("The frames came without the actions between them.")
        try:
            return filter_clips(self.agent, self.clips, self.device)
        except InputError as error:
            return Unmeasured(str(error))
