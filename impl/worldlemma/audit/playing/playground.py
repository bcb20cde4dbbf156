"""A run's checkpoints in one environment."""

from __future__ import annotations

import copy
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.agent import Absent, NotFinite
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.measuring_mode import measuring_mode
from worldlemma.audit.measures.modules import unwrapped
from worldlemma.audit.measures.played import Played
from worldlemma.audit.measures.sample import CLIPS, LENGTH
from worldlemma.audit.options import Options
from worldlemma.audit.playing.environment import Environment
from worldlemma.audit.playing.episodes import AgentPlayer, notes_on, play, random_player
from worldlemma.audit.playing.observations import Array, Misfit
from worldlemma.audit.playing.stage import Arrival, Stage
from worldlemma.protocols import Checkpoint, Clips, Described, Run, Traits
from worldlemma.runs.recording import Recording
from worldlemma.runs.sampling import SegmentReplay

_MOST_AT_ONCE = 16
_RANDOM_STREAMS = 3
_KEPT_ROWS = 20_000


@dataclass(frozen=True)
class Play:
    """What one checkpoint did, and the experience that it is judged on."""

    played: Played
    replay: SegmentReplay


class Playground:
    """Plays any of them. As a `Replay`, it is the newest checkpoint's experience.

    A checkpoint's experience is random play and then its own, about one part to three. That is
    how a trainer's replay begins, and without it a good agent would never be seen to fail.

    Raises:
        InputError: If the environment cannot be made, or does not fit the run's model.
    """

    def __init__(self, run: Run, options: Options, device: torch.device) -> None:
        assert options.env is not None
        self._environment = Environment.of(options.env, options.env_options)
        self._options, self._device = options, device
        self._steps = max(options.frame_count, 2 * CLIPS * LENGTH)
        self._newest, agent = _newest_that_loads(run)
        self._traits = agent.traits if isinstance(agent, Described) else Traits()
        self.name = self._environment.name
        with self._stages(1) as (stage,):
            self._try(agent, stage)
            self.notes, self.repeat = [*stage.notes, *notes_on(agent)], stage.repeat

    def play(self, checkpoint: Checkpoint, agent: object) -> Play:
        """Of that checkpoint's `agent`. One that cannot act is judged on the random play alone."""
        return self._of_newest if checkpoint is self._newest else self._play(unwrapped(agent))

    def sample(self, count: int, length: int, seed: int) -> Clips:
        return self._of_newest.replay.sample(count, length, seed)

    def sample_events(self, count: int, length: int, seed: int) -> Clips | None:
        return self._of_newest.replay.sample_events(count, length, seed)

    def outline(self, steps: int) -> Clips:
        return self._of_newest.replay.outline(steps)

    @contextmanager
    def _stages(self, count: int | None = None) -> Iterator[list[Stage]]:
        """New ones for each player, so that none depends on who played before."""
        episodes, repeat = self._options.episodes, self._options.action_repeat
        count = count or math.ceil(episodes / math.ceil(episodes / _MOST_AT_ONCE))
        with ExitStack() as stack:
            made = (Stage(self._environment, self._traits, repeat) for _ in range(count))
            yield [stack.enter_context(closing(stage)) for stage in made]

    def _try(self, agent: object, stage: Stage) -> None:
        """One action, which shows any misfit that the agent's traits do not."""
        arrival = stage.reset(self._options.seed)
        player = AgentPlayer(agent, stage.action_size, self._device, 0)
        try:
            with measuring_mode(agent, self._device, torch.float32), suppress(NotFinite, Absent):
                player([arrival, arrival], None)
        except NotMeasurable as error:
            raise Misfit(f"{self.name} does not fit the model. {error}") from error

    @cached_property
    def _of_newest(self) -> Play:
        return self._play(unwrapped(self._newest.load()))

    @cached_property
    def _opening(self) -> tuple[list[float], Recording]:
        return self._at_random(self._steps // 4, _RANDOM_STREAMS)

    @cached_property
    def _without_a_policy(self) -> SegmentReplay:
        return self._at_random(self._steps, _MOST_AT_ONCE)[1].replay()

    def _at_random(self, rows: int, streams: int) -> tuple[list[float], Recording]:
        """The returns of whole episodes, and about `rows` of the steps of the first `streams`."""
        seed, counts = self._options.seed, Counter[int]()
        recording = Recording(max(_KEPT_ROWS, 2 * self._steps), seed)

        def record(stage: int, arrival: Arrival, action: Array, first: bool) -> None:
            counts[stage] += 1
            if stage < streams and counts[stage] * streams <= rows:
                _record(recording, "random", stage, arrival, action, first)

        with self._stages() as stages:
            streams = min(streams, len(stages))
            least = self._options.episodes, rows * len(stages) // streams
            episodes = play(stages, random_player(stages[0], seed), *least, seed, record)
        return [episode.total for episode in episodes], recording

    def _play(self, agent: object) -> Play:
        seed, (baseline, opening) = self._options.seed, self._opening
        recording = copy.deepcopy(opening)
        least = self._options.episodes, self._steps - recording.rows
        with self._stages() as stages, measuring_mode(agent, self._device, torch.float32, seed):
            player = AgentPlayer(agent, stages[0].action_size, self._device, seed)
            try:
                episodes = play(stages, player, *least, seed, partial(_record, recording, "own"))
            except NotMeasurable as error:
                return Play(Played([], baseline, str(error)), self._without_a_policy)
        return Play(Played(episodes, baseline), recording.replay())


def _record(
    recording: Recording, player: str, stage: int, arrival: Arrival, action: Array, first: bool
) -> None:
    observation, extras, reward, terminal, last = arrival
    flags = {"first": first, "terminal": terminal, "last": last}
    recording.add((player, stage), observation, action, reward, extras=extras, **flags)


def _newest_that_loads(run: Run) -> tuple[Checkpoint, object]:
    errors = []
    for checkpoint in reversed(run.checkpoints):
        try:
            return checkpoint, unwrapped(checkpoint.load())
        except InputError as error:
            errors.append(error)
    raise errors[0] if errors else InputError(f"{run.path} has no checkpoint to play.")
