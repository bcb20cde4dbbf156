"""A trained agent as the auditor sees it, through `worldlemma.protocols`.

A state is the input of the actor and the critics, and then the reward that was expected on
arriving. Actions lie in [-1, 1], as in the run's replay.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from worldlemma._core.errors import InputError
from worldlemma.agents.agent import Agent
from worldlemma.agents.sac import squashed_normal
from worldlemma.protocols import ActionPart, Interface, Trace, Traits

_DRAWS = 32  # actions over which a state's value is averaged


class AuditedAgent(nn.Module):
    """Holds every weight, so it moves between devices and precisions as one module.

    Its representation is the one that the method learns: the filter's features, DBC's latent, or
    where there is neither, the actor's last hidden layer.

    Args:
        agent: On the CPU. It is not to be used afterwards.
        whole: False if its checkpoint held only what acting needs, as those of version 0.1 do.
            The critics and the learner's model then count as absent.
    """

    centre: Tensor
    scale: Tensor
    draws: Tensor

    def __init__(self, agent: Agent, *, whole: bool) -> None:
        super().__init__()
        self._front_end, learner, spaces = agent.front_end, agent.learner, agent.spaces
        self._sizes = spaces.observation_dim, spaces.action_dim
        self.front_end, self.encoder = agent.front_end.network, learner.encoder
        self.model = learner.model if whole else None
        (self.actor,) = learner.policy.as_modules()
        self._combine = torch.mean if learner.settings.bootstrap == "mean" else torch.amin
        self._for_actor, self._for_critics = learner.actor_inputs, learner.critic_inputs
        self.critics = nn.ModuleList(learner.critics.as_modules() if whole else [])
        self.log_temperature = nn.Parameter(learner.log_temperature)
        self.register_buffer("centre", torch.from_numpy(agent.centre))
        self.register_buffer("scale", torch.from_numpy(agent.scale))
        # Fixed, evenly spread quantiles: a value is repeatable, and close to the expectation.
        levels = torch.quasirandom.SobolEngine(spaces.action_dim).draw(_DRAWS) + 0.5 / _DRAWS
        self.register_buffer("draws", torch.special.ndtri(levels))
        self.traits = Traits(
            discount=agent.config.sac.discount,
            entropy_in_value=True,
            input_keys=(("observation", spaces.observation_dim),),
            stored_dtype="float32",
            interface=Interface(
                observation=(spaces.observation_dim,),
                actions=(ActionPart(spaces.action_dim, discrete=False),),
                action_hold=agent.config.action_repeat,
                notes=("SAC explores with draws, and is evaluated on the tanh of its mean.",),
            ),
        )

    def encode(self, inputs: Tensor) -> Tensor:
        """The representation of observations (B, D), each taken as an episode's first."""
        return self._represent(self._begin(inputs)[0])

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        """A context is the memory before the step, the action, and whether an episode begins."""
        return self._represent(self._advance(inputs, context)[0])

    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        if (*inputs.shape[2:], *actions.shape[2:]) != self._sizes:
            raise InputError(f"The agent needs observations and actions of sizes {self._sizes}.")
        features, memory = self._begin(inputs[:, 0])
        contexts, posteriors, states, expectations = [], [], [], []
        for t in range(inputs.shape[1]):
            first = is_first[:, t, None]
            memory, action = memory.masked_fill(first, 0), actions[:, t].masked_fill(first, 0)
            expected = self._anticipate(self._input(features).masked_fill(first, 0), memory, action)
            contexts.append(torch.cat([memory, action, first], dim=1))
            features, memory = self._advance(inputs[:, t], contexts[-1])
            posteriors.append(self._represent(features))
            states.append(self._state(self._input(features), expected))
            expectations += [expected] if expected else []
        prior = reward = None
        if expectations:
            prior, reward = (torch.stack(x, 1).to(inputs) for x in zip(*expectations, strict=True))
        predicts_itself = self._front_end.learns_state or self.model is not None
        # Denoising is meant to move away from the input, so it is not scored as a reconstruction.
        return Trace(
            context=torch.stack(contexts, 1),
            posterior=torch.stack(posteriors, 1),
            prior=prior if predicts_itself else None,
            reward=reward,
            state=torch.stack(states, 1),
        )

    def observe(
        self, memory: Tensor | None, action: Tensor, inputs: Tensor, extras: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """One step of `trace`. The memory is the features, and then the front end's own."""
        if memory is None:
            features, own = self._begin(inputs)
            nothing = torch.zeros_like(self._input(features))
            expected = self._anticipate(nothing, torch.zeros_like(own), action)
        else:
            before, own = memory[:, : len(self.centre)], memory[:, len(self.centre) :]
            expected = self._anticipate(self._input(before), own, action)
            features, own = self._front_end.advance(own, inputs, action.to(inputs))
        return self._state(self._input(features), expected), torch.cat([features, own], dim=1)

    def imagine(self, state: Tensor, action: Tensor) -> Tensor | None:
        """DBC's draw of the next latent. The other methods cannot go on without an observation."""
        if self.model is None:
            return None
        mean, std, reward = self.model(state[:, :-1], action)
        latent = mean + std * torch.randn_like(std)
        return self._state(latent, (mean, reward))

    def predict_reward(self, state: Tensor) -> Tensor | None:
        """What the filter or DBC expected of the action that led here, before seeing its result."""
        return state[:, -1] if self.model is not None or self._front_end.anticipates else None

    def policy(self, state: Tensor) -> Distribution:
        """The exploring policy. The agent is evaluated on the tanh of its Gaussian's mean."""
        return squashed_normal(self.actor(state[:, :-1][:, self._for_actor].to(self.draws)))

    def value(self, state: Tensor) -> Tensor | None:
        """The soft value, E[min_i Q_i(s, a) - α log π(a | s)] over the policy's actions a.

        Where the critics' targets had their mean in place of the minimum, so has this.
        """
        if not self.critics:
            return None
        inputs = state[:, :-1].to(self.draws)
        law = squashed_normal(self.actor(inputs[:, self._for_actor]))
        normal, (tanh,) = law.base_dist, law.transforms
        raw = normal.mean + normal.stddev * self.draws[:, None]
        log_density = normal.log_prob(raw) - tanh.log_abs_det_jacobian(raw, raw.tanh()).sum(-1)
        pairs = torch.cat([inputs[:, self._for_critics].expand(_DRAWS, -1, -1), raw.tanh()], dim=2)
        values = self._combine(torch.stack([each(pairs)[..., 0] for each in self.critics]), dim=0)
        return torch.mean(values - self.log_temperature.exp() * log_density, dim=0)

    def _begin(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        return self._front_end.advance(None, inputs, inputs.new_zeros(len(inputs), self._sizes[1]))

    def _advance(self, inputs: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        memory, action, first = context.tensor_split([-1 - self._sizes[1], -1], dim=1)
        begun = self._begin(inputs)
        continued = self._front_end.advance(memory, inputs, action.to(inputs))
        features, memory = (torch.where(first > 0, *x) for x in zip(begun, continued, strict=True))
        return features, memory

    def _input(self, features: Tensor) -> Tensor:
        """What the actor and the critics are given."""
        standardised = (features - self.centre) / self.scale
        return standardised if self.encoder is None else self.encoder(standardised)

    def _represent(self, features: Tensor) -> Tensor:
        if self._front_end.learns_state:
            return features
        inputs = self._input(features)
        return self.actor[:-1](inputs) if self.encoder is None else inputs

    def _anticipate(
        self, inputs: Tensor, memory: Tensor, action: Tensor
    ) -> tuple[Tensor, Tensor] | None:
        """The representation and the reward that are expected to follow `action`."""
        if self.model is not None:
            mean, _, reward = self.model(inputs, action)
            return mean, reward
        return self._front_end.anticipate(memory, action) if self._front_end.anticipates else None

    def _state(self, inputs: Tensor, expected: tuple[Tensor, Tensor] | None) -> Tensor:
        reward = expected[1] if expected else torch.zeros_like(inputs[:, 0])
        return torch.cat([inputs, reward[:, None]], dim=1).to(inputs)
