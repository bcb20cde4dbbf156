"""The steps that every mapping of an actor's or a critic's weights is made of."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from worldlemma.dreamer.architecture import Gaussian, RewardCoding
from worldlemma.dreamer.loaded import ActorShape, CriticShape, LoadedAgent
from worldlemma.dreamer.policy import Action
from worldlemma.runs.trainers.filing import Filing, Part

_HEAD = "head"


def bounded_gaussian(low: float, high: float, shift: float = 2.0) -> Gaussian:
    """DreamerV3's usual policy: a mean within [-1, 1], and a deviation from `low` to `high`."""
    return Gaussian(mean_limit=1.0, shift=shift, gain=high - low, floor=low)


def add_actor(
    agent: LoadedAgent,
    filing: Filing,
    part: Part,
    outputs: Sequence[str],
    actions: Sequence[Action],
    *,
    stoch_first: bool,
) -> None:
    """Add the actor whose hidden layers are `part`, and whose `outputs` describe `actions`."""
    stack = filing.stack(_HEAD, part)
    filing.join(f"{_HEAD}.output", [filing.dense(name) for name in outputs])
    agent.add_actor(ActorShape(stack, tuple(actions)), _weights(agent, filing, stoch_first))


def add_critic(
    agent: LoadedAgent,
    filing: Filing,
    part: Part,
    coding: RewardCoding,
    *,
    stoch_first: bool,
    bins: int | None = None,
    normalised: tuple[float, float] = (0.0, 1.0),
) -> None:
    """Add the critic `part`, which has `bins` outputs and any padding after them.

    `normalised` is the offset and the scale that its targets were freed of.
    """
    stack = filing.stack(_HEAD, part)
    bins = bins or len(filing.weights[f"{_HEAD}.output.bias"])
    filing.keep_outputs(f"{_HEAD}.output", bins)
    shape = CriticShape(stack, bins, coding, *normalised)
    agent.add_critic(shape, _weights(agent, filing, stoch_first))


def _weights(agent: LoadedAgent, filing: Filing, stoch_first: bool) -> dict[str, Tensor]:
    if stoch_first:
        a = agent.architecture
        filing.move_last(filing.first(_HEAD), 0, a.groups * a.classes)
    return {name.removeprefix(f"{_HEAD}."): weight for name, weight in filing.finish().items()}
