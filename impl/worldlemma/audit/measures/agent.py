"""Calling the parts of a user's agent, each of which may be absent, broken or not finite."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, OneHotCategorical
from torch.nn import functional

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.estimate import NotMeasurable
from worldlemma.audit.measures.measuring_mode import seed_generators
from worldlemma.protocols import (
    Actor,
    ContinuationModel,
    Critic,
    Decoder,
    Dynamics,
    ExtrasDecoder,
    RewardModel,
)

T = TypeVar("T")
_LONGEST_REASON = 300


class NotFinite(NotMeasurable):
    """A part returned NaN or infinity."""

    def __init__(self, part: str) -> None:
        super().__init__(f"The agent's {part} returned NaN or infinity.")
        self.part = part


class Absent(NotMeasurable):
    """The agent does not offer a part."""


def absence(part: str) -> str:
    """The reason that the measures of a part give if the agent lacks it."""
    return f"The agent has no {part}."


@contextmanager
def users_code(doing: str, part: str = "model") -> Iterator[None]:
    """Turn an exception of the agent's own into the reason that something is not measured.

    torch refuses to build or sample a distribution from NaN, which is then the `part`'s fault.
    """
    try:
        yield
    except (NotMeasurable, MemoryError, torch.OutOfMemoryError):
        raise
    except InputError as error:
        raise NotMeasurable(str(error)) from error
    except Exception as error:
        if isinstance(error, ValueError | RuntimeError) and re.search(
            r"\bnan\b|std >= 0", str(error)
        ):
            raise NotFinite(part) from error
        reason = textwrap.shorten(str(error), _LONGEST_REASON).rstrip(".")
        raise NotMeasurable(f"The agent's {doing}: {type(error).__name__}: {reason}.") from error


class CheckedAgent:
    """An agent whose answers have the right shape and are finite, or else raise `NotMeasurable`.

    States are (B, S). Answers are float32, and the arguments are left as they were.
    """

    def __init__(self, agent: object, action_size: int) -> None:
        self._agent, self._action_size = agent, action_size

    def imagine(self, state: Tensor, action: Tensor, seed: int) -> Tensor:
        """The next states. One seed gives the same luck, whatever the actions."""
        method = self._agent.imagine if isinstance(self._agent, Dynamics) else None
        seed_generators(seed, state.device)
        following = _call("dynamics", "imagine", method, state, action)
        return _checked("dynamics", following, state.shape)

    def decode(self, state: Tensor, shape: tuple[int, ...]) -> Tensor:
        """The inputs that the states stand for. Entries that are never decoded are NaN."""
        method = self._agent.decode if isinstance(self._agent, Decoder) else None
        return checked_decoding(_call("decoder", "decode", method, state), (len(state), *shape))

    def decode_extras(self, state: Tensor, width: int) -> Tensor:
        """The same for the vectors beside the frames."""
        agent = self._agent
        method = agent.decode_extras if isinstance(agent, ExtrasDecoder) else None
        decoded = _call("decoder of vectors", "decode_extras", method, state)
        return checked_decoding(decoded, (len(state), width))

    def reward(self, state: Tensor) -> Tensor:
        """(B,): the reward on arriving in each state."""
        agent = self._agent
        method = agent.predict_reward if isinstance(agent, RewardModel) else None
        return _scalars("reward head", "predict_reward", method, state)

    def continuation(self, state: Tensor) -> Tensor:
        """(B,): the probability that each state is not terminal."""
        agent, name = self._agent, "predict_continuation"
        method = agent.predict_continuation if isinstance(agent, ContinuationModel) else None
        chance = _scalars("continuation head", name, method, state)
        if chance.min() < 0 or chance.max() > 1:
            raise NotMeasurable(f"{name} must return probabilities. Apply a sigmoid to logits.")
        return chance

    def value(self, state: Tensor) -> Tensor:
        """(B,): the critic's values."""
        method = self._agent.value if isinstance(self._agent, Critic) else None
        return _scalars("critic", "value", method, state)

    def probabilities(self, state: Tensor) -> Tensor | None:
        """(B, A): of each action, or None if the policy is not over one discrete choice."""
        return self._probabilities(self._policy(state), len(state))

    def act(self, state: Tensor, seed: int, draws: int = 1) -> Tensor:
        """(draws, B, A): actions from the policy, coded as the replay's."""
        policy, shape = self._policy(state), (len(state), self._action_size)
        seed_generators(seed, state.device)
        if (chances := self._probabilities(policy, len(state))) is not None:
            chosen = chances.multinomial(draws, replacement=True).T
            return functional.one_hot(chosen, chances.shape[1]).float()
        if not isinstance(policy, Distribution):
            return _checked("actor", policy, shape).expand(draws, *shape)
        with users_code("policy cannot be sampled", "actor"):
            drawn = [policy.sample() for _ in range(draws)]
        if isinstance(policy, Categorical):  # several choices, which the replay holds side by side
            drawn = [functional.one_hot(x, policy.probs.shape[-1]) for x in drawn]
        return torch.stack(
            [_checked("actor", x.flatten(1) if x.ndim > 2 else x, shape) for x in drawn]
        )

    def _policy(self, state: Tensor) -> Distribution | Tensor:
        method = self._agent.policy if isinstance(self._agent, Actor) else None
        return _call("actor", "policy", method, state)

    def _probabilities(self, policy: Distribution | Tensor, count: int) -> Tensor | None:
        if not isinstance(policy, Categorical | OneHotCategorical) or policy.probs.ndim > 2:
            return None
        # A replay of indices cannot show the last actions if they were never taken.
        size = max(self._action_size, policy.probs.shape[-1])
        return _checked("actor", policy.probs, (count, size))


def _call(part: str, name: str, method: Callable[..., T | None] | None, *given: Tensor) -> T:
    with users_code(f"{name} fails on {' and '.join(str(tuple(x.shape)) for x in given)}", part):
        answer = method(*(x.clone() for x in given)) if method else None
    if answer is None:
        raise Absent(absence(part))
    return answer


def _scalars(
    part: str, name: str, method: Callable[[Tensor], Tensor | None] | None, state: Tensor
) -> Tensor:
    answer = _call(part, name, method, state)
    column = isinstance(answer, Tensor) and answer.shape == (len(state), 1)
    return _checked(part, answer[:, 0] if column else answer, (len(state),))


def _checked(part: str, answer: object, shape: tuple[int, ...]) -> Tensor:
    tensor = _shaped(part, answer, shape)
    if not tensor.isfinite().all():
        raise NotFinite(part)
    return tensor


def _shaped(part: str, answer: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(answer, Tensor) or answer.shape != shape:
        got = (
            f"shape {tuple(answer.shape)}" if isinstance(answer, Tensor) else type(answer).__name__
        )
        raise NotMeasurable(f"The agent's {part} gives {got}, not a tensor of {tuple(shape)}.")
    return answer.detach().float()


def checked_decoding(answer: object, shape: tuple[int, ...]) -> Tensor:
    """A decoder's output, which may be NaN only in columns or channels that it never decodes."""
    decoded = _shaped("decoder", answer, shape)
    if not decoded.sum().isfinite():
        omitted = decoded.isnan().transpose(0, 1).flatten(1).all(1)
        if omitted.all() or not decoded[:, ~omitted].isfinite().all():
            raise NotFinite("decoder")
    return decoded
