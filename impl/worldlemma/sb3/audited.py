"""A Stable-Baselines3 model as the auditor sees it, through `worldlemma.protocols`.

Inputs are observations after Stable-Baselines3's own preprocessing: frames in [0, 1], or one
vector with discrete parts one-hot. A state is the actor's features and then the critic's.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from numpy.typing import NDArray
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.dqn.policies import DQNPolicy
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import Tensor, nn
from torch.distributions import (
    Categorical,
    Distribution,
    Independent,
    Normal,
    OneHotCategorical,
    TanhTransform,
    TransformedDistribution,
)

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.modules import unwrapped
from worldlemma.dreamer.policy import Joined
from worldlemma.protocols import Trace, Traits

_LOG_STD = (-20, 2)  # the range to which SAC's actor cuts it


class Audited(nn.Module):
    """The live weights of PPO, A2C, SAC, TD3, DDPG or DQN.

    The representation is the actor's features if its extractor has weights, and otherwise its
    last hidden layer.

    Raises:
        InputError: For any other policy, or a Dict of observations that holds images.
    """

    def __init__(self, model: BaseAlgorithm) -> None:
        super().__init__()
        policy, self._space = unwrapped(model.policy), model.observation_space
        known = ActorCriticPolicy, SACPolicy, TD3Policy, DQNPolicy
        if not isinstance(policy, known) or hasattr(policy, "lstm_actor"):
            raise InputError(
                f"A {type(policy).__name__} is not a policy of PPO, A2C, SAC, TD3, DDPG or DQN. "
                "Describe its parts to worldlemma.Monitor instead."
            )
        if isinstance(self._space, spaces.Dict) and any(map(is_image_space, self._space.values())):
            raise InputError(
                "The observations are a Dict that holds images. Describe the agent's parts to "
                "worldlemma.Monitor instead."
            )
        self.net, self._actions = policy, model.action_space
        self._extractors: tuple[Any, Any]
        if isinstance(policy, ActorCriticPolicy):
            self._extractors = policy.pi_features_extractor, policy.vf_features_extractor
        elif isinstance(policy, DQNPolicy):
            self._extractors = (policy.q_net.features_extractor,) * 2
        else:
            self._extractors = policy.actor.features_extractor, policy.critic.features_extractor
        self.traits = Traits(
            discount=getattr(model, "gamma", None), entropy_in_value=isinstance(policy, SACPolicy)
        )

    def inputs(self, observation: Any) -> NDArray[Any]:
        """One environment's observation, as a monitor is to record it."""
        if is_image_space(self._space):
            return np.asarray(observation).transpose(1, 2, 0)
        return np.asarray(spaces.flatten(self._space, observation), np.float32)

    def encode(self, inputs: Tensor) -> Tensor:
        features = self._features(self._extractors[0], inputs)
        return features if list(self._extractors[0].parameters()) else self._hidden(features)

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        return self.encode(inputs)

    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        flat = inputs.flatten(0, 1)
        state = torch.cat([self._features(each, flat) for each in self._extractors], 1)
        latent, state = (x.unflatten(0, is_first.shape) for x in (self.encode(flat), state))
        return Trace(context=latent[..., :0], posterior=latent, prior=None, state=state)

    def policy(self, state: Tensor) -> Distribution | Tensor:
        """What it explores with, less any noise that is added outside it."""
        net, hidden = self.net, self._hidden(state[:, : self._extractors[0].features_dim])
        if isinstance(net, DQNPolicy):
            values = net.q_net.q_net[-1](hidden)
            best = nn.functional.one_hot(values.argmax(1), values.shape[1])
            return Categorical(best + 0 * values, validate_args=False)  # NaN shows through
        if isinstance(net, TD3Policy):
            return torch.as_tensor(net.actor.mu[-2:](hidden))
        if isinstance(net, SACPolicy):
            if net.actor.use_sde:
                return torch.tanh(net.actor.mu(hidden))
            deviation = net.actor.log_std(hidden).clamp(*_LOG_STD).exp()  # type: ignore[operator]
            normal = Independent(Normal(net.actor.mu(hidden), deviation), 1)
            return TransformedDistribution(normal, [TanhTransform()])
        outputs: Tensor = net.action_net(hidden)
        if isinstance(self._actions, spaces.Discrete):
            return Categorical(logits=outputs)
        if isinstance(self._actions, spaces.MultiDiscrete):
            parts = outputs.split(self._actions.nvec.tolist(), 1)
            return Joined([OneHotCategorical(logits=part) for part in parts])
        if isinstance(self._actions, spaces.MultiBinary):
            return torch.distributions.Bernoulli(logits=outputs)
        if net.use_sde:
            return outputs.tanh() if net.squash_output else outputs
        return Normal(outputs, net.log_std.exp())

    def value(self, state: Tensor) -> Tensor:
        """The critic's, or the least Q at the policy's likeliest action."""
        net, (own, features) = self.net, state.tensor_split([self._extractors[0].features_dim], 1)
        value: Tensor
        if isinstance(net, ActorCriticPolicy):
            value = net.value_net(net.mlp_extractor.forward_critic(features))[:, 0]
        elif isinstance(net, DQNPolicy):
            value = net.q_net.q_net(features).amax(1)
        else:
            hidden = self._hidden(own)
            action = (
                net.actor.mu(hidden).tanh() if isinstance(net, SACPolicy) else self.policy(state)
            )
            pairs = torch.cat([features, torch.as_tensor(action)], 1)
            value = torch.cat([q(pairs) for q in net.critic.q_networks], 1).amin(1)
        return value

    def _features(self, extractor: nn.Module, inputs: Tensor) -> Tensor:
        space = self._space
        given: Tensor | dict[str, Tensor]
        if isinstance(space, spaces.Dict):
            parts = inputs.split([spaces.flatdim(part) for part in space.values()], 1)
            given = {key: _shaped(x, space[key]) for key, x in zip(space, parts, strict=True)}
        elif is_image_space(space):
            given = inputs if self.net.normalize_images else 255 * inputs
        else:
            given = _shaped(inputs, space)
        features: Tensor = extractor(given)
        return features

    def _hidden(self, features: Tensor) -> Tensor:
        net = self.net
        hidden: Tensor
        if isinstance(net, ActorCriticPolicy):
            hidden = net.mlp_extractor.forward_actor(features)
        elif isinstance(net, SACPolicy):
            hidden = net.actor.latent_pi(features)
        elif isinstance(net, TD3Policy):
            hidden = net.actor.mu[:-2](features)
        else:
            hidden = net.q_net.q_net[:-1](features)
        return hidden


def _shaped(flat: Tensor, space: spaces.Space[Any]) -> Tensor:
    return flat.unflatten(1, space.shape) if isinstance(space, spaces.Box) else flat
