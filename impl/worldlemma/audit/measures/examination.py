"""One agent before the measures: what they are given, and the passes that they share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from worldlemma._core.progress import Progress, silent
from worldlemma.audit.measures.agent import CheckedAgent, NotFinite
from worldlemma.audit.measures.encoder import ProtocolName
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.imagination import STARTS, Rollout, random_actions, roll_out
from worldlemma.audit.measures.inputs import Inputs, evenly_spaced
from worldlemma.audit.measures.played import Played
from worldlemma.audit.measures.sample import ReplaySample, scored_steps
from worldlemma.audit.measures.tracing import Pass, run_along
from worldlemma.protocols import Clips, Described, SequenceModel, Traits

T = TypeVar("T")
Latent = Literal["embedding", "posterior"]

NO_ACTIONS = "The frames came without the actions between them."
_USUAL_DISCOUNT = 0.99


@dataclass(frozen=True)
class Method:
    """Everything besides the agent and the experience that a measurement depends on."""

    protocol: ProtocolName = "fast"
    latent: Latent = "embedding"
    seed: int = 0
    region: tuple[int, int] | None = None


def _shared(compute: Callable[[Examination], T]) -> Callable[[Examination], T]:
    """Compute a pass once. If it cannot be made, raise the same reason each time."""

    def get(self: Examination) -> T:
        if compute not in self.passes:
            try:
                self.passes[compute] = compute(self)
            except NotMeasurable as error:
                self.passes[compute] = error.with_traceback(None)
                raise
        found: T = self.passes[compute]
        if isinstance(found, NotMeasurable):
            raise found
        return found

    get.__doc__ = compute.__doc__
    return get


@dataclass(frozen=True)
class Examination:
    """An agent with the experience to measure it on. A method may raise `NotMeasurable`.

    Attributes:
        inputs: The frames for the encoder's measures.
        extras: (B, V): the vectors beside them.
        clips: Those for the paper's errors. Every checkpoint of a run has the same.
        replay_sample: The experience that the other parts are judged on.
        played: The episodes that the agent played in an environment, if it did.
    """

    agent: object
    inputs: Inputs
    extras: NDArray[np.float32] | None
    clips: Clips | None
    replay_sample: ReplaySample | None
    method: Method
    device: torch.device
    progress: Progress = silent
    played: Played | None = None

    @cached_property
    def passes(self) -> dict[object, Any]:
        """Those made so far."""
        return {}

    @property
    def traits(self) -> Traits:
        """What the agent says of itself."""
        return self.agent.traits if isinstance(self.agent, Described) else Traits()

    @property
    def discount(self) -> float:
        """The critic's, or else a usual one."""
        return _USUAL_DISCOUNT if self.traits.discount is None else self.traits.discount

    def sample(self) -> ReplaySample:
        """The experience that the parts are judged on."""
        if self.replay_sample is None:
            raise NotMeasurable(NO_ACTIONS)
        return self.replay_sample

    def checked(self) -> CheckedAgent:
        """The agent's parts."""
        return CheckedAgent(self.agent, self.sample().clips.actions.shape[-1])

    @_shared
    def along_paper_clips(self) -> Pass:
        """The pass over `clips`."""
        if not isinstance(self.agent, SequenceModel):
            raise NotMeasurable("The agent has no memory: it lacks trace and posterior.")
        if self.clips is None:
            raise NotMeasurable(NO_ACTIONS)
        return run_along(self.agent, self.clips, self.device)

    @_shared
    def along_clips(self) -> Pass:
        """The pass over the sample's evenly spread clips."""
        sample = self.sample()
        if not np.isfinite(sample.clips.actions).all():
            raise NotMeasurable("The actions hold NaN or infinity.")
        return run_along(
            self.agent, sample.clips, self.device, mean=sample.mean_input.to(self.device)
        )

    @_shared
    def along_events(self) -> Pass:
        """The pass over the clips that end on a rare event."""
        if (events := self.sample().events) is None:
            raise NotMeasurable("The replay holds no rare reward and no terminal frame.")
        return run_along(self.agent, events, self.device, reconstruct=False)

    def states(self, *, events: bool = False) -> Tensor:
        """(N, T, S): after seeing each frame."""
        state = (self.along_events() if events else self.along_clips()).state
        if state is None:
            raise NotMeasurable("The agent's Trace has no state.")
        if not state.isfinite().all():
            raise NotFinite("state")
        return state.float()

    def one_step_ahead(self, *, events: bool = False) -> Tensor:
        """(N, T, S): each state as it is imagined from the one before. Step 0's has no meaning."""
        states, sample = self.states(events=events), self.sample()
        clips = sample.events if events and sample.events else sample.clips
        if (key := ("one step ahead", events)) not in self.passes:
            actions = torch.tensor(clips.actions, device=self.device).flatten(0, 1)
            before = states.roll(1, 1).flatten(0, 1)
            self.passes[key] = self.checked().imagine(before, actions, self.method.seed)
        imagined: Tensor = self.passes[key]
        return imagined.view_as(states)

    @_shared
    def start_steps(self) -> Tensor:
        """(B, 2): the clip and the step of each state that imagination starts from."""
        clips = self.sample().clips
        usable = scored_steps(clips)
        if clips.is_terminal is not None:
            usable &= ~torch.tensor(clips.is_terminal)
        if not usable.any():
            raise NotMeasurable("The experience holds no two consecutive steps.")
        return usable.nonzero()[evenly_spaced(int(usable.sum()), STARTS)]

    def starts(self) -> Tensor:
        """(B, S): those states."""
        clip, step = self.start_steps().T
        return self.states()[clip, step]

    @_shared
    def policy_rollouts(self) -> list[Rollout]:
        """Two independent futures of each start, under the policy."""
        agent, seeds = self.checked(), [self.method.seed + 1000 * n for n in (1, 2)]

        def future(seed: int) -> Rollout:
            def choose(state: Tensor, step: int) -> Tensor:
                return agent.act(state, seed + 500 + step)[0]

            return roll_out(agent, self.starts(), choose, self.discount, seed)

        return [future(seed) for seed in seeds]

    @_shared
    def random_rollouts(self) -> list[Rollout]:
        """Two futures under random actions, both with the luck of the policy's first."""
        clips, starts = self.sample().clips, self.starts()
        recorded = torch.tensor(clips.actions[~clips.is_first])
        generator = torch.Generator().manual_seed(self.method.seed)

        def choose(state: Tensor, _step: int) -> Tensor:
            return random_actions(recorded, len(state), generator).to(state)

        seed = self.method.seed + 1000
        return [roll_out(self.checked(), starts, choose, self.discount, seed) for _ in range(2)]
