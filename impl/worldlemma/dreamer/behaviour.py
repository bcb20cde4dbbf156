"""The actor and the critic, which learn from the world model's imagination.

Shape letters: T time, B batch, F state features, A actions.
"""

from __future__ import annotations

import copy

import torch
from torch import Tensor, nn

from worldlemma.dreamer.architecture import Architecture, Stack
from worldlemma.dreamer.config import DreamerConfig
from worldlemma.dreamer.layers import MLP, Layer
from worldlemma.dreamer.losses import lambda_returns, two_hot_loss
from worldlemma.dreamer.model import WorldModel, decode_reward
from worldlemma.dreamer.rssm import State, sample_one_hot

_UNIMIX = 0.01
_SLOW_RATE = 0.02
_SPREAD_RATE = 0.01


class ActorCritic(nn.Module):
    """A categorical policy, a two-hot critic, and the critic's slowly moving copy."""

    spread: Tensor
    """A running estimate of the returns' 95th percentile less their 5th."""

    def __init__(self, architecture: Architecture, config: DreamerConfig, seed: int) -> None:
        super().__init__()
        self.config, size = config, config.model
        stack = Stack((size.behaviour_hidden,) * size.behaviour_layers, architecture.prior.style)
        self.actor = MLP(architecture.state_features, stack, architecture.actions)
        self.critic = MLP(architecture.state_features, stack, size.bins)
        generator = torch.Generator().manual_seed(seed)
        for layer in self.modules():
            if isinstance(layer, Layer):
                layer.initialise(generator)
        for head in (self.actor, self.critic):  # start from a uniform policy and zero values
            nn.init.zeros_(head.get_parameter("output.weight"))
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        self.register_buffer("spread", torch.zeros(()))

    def policy(self, features: Tensor) -> Tensor:
        """The probabilities (..., A) of the actions."""
        softmax: Tensor = self.actor(features).softmax(-1)
        return (1 - _UNIMIX) * softmax + _UNIMIX / softmax.shape[-1]

    def critic_loss(self, features: Tensor, logits: Tensor, returns: Tensor) -> Tensor:
        """Pull the critic's `logits` at `features` towards `returns` and towards its slow copy."""
        slow = decode_reward(self.slow_critic(features.detach()), "symlog_bins")
        return two_hot_loss(logits, returns) + two_hot_loss(logits, slow)

    def advantages(self, returns: Tensor, values: Tensor) -> Tensor:
        """(returns - values) / max(1, spread), after moving `spread` towards these returns'."""
        low, high = returns.quantile(returns.new_tensor([0.05, 0.95]))
        self.spread.lerp_(high - low, _SPREAD_RATE)
        return (returns - values) / self.spread.clamp(min=1)

    def imagination_losses(
        self, model: WorldModel, start: State, alive: Tensor, generator: torch.Generator
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Roll the policy out from B states, of which `alive` (B,) marks the non-terminal.

        Gives the actor's and critic's losses with the policy's entropy, and each start's return.
        """
        config = self.config
        features, actions, rewards, continues = self._imagine(model, start, generator)
        logits = self.critic(features)
        with torch.no_grad():
            values = decode_reward(logits, "symlog_bins")
            discounts = config.discount * continues
            mix = torch.full_like(values, config.return_lambda)
            returns = lambda_returns(rewards, values, discounts, mix)
            weights = torch.cat([alive[None], discounts[1:-1]]).cumprod(0)
            advantages = self.advantages(returns, values[:-1])
        policy = self.policy(features[:-1])
        entropy = -(policy * policy.log()).sum(-1)
        gain = (actions * policy.log()).sum(-1) * advantages + config.entropy * entropy
        critic = self.critic_loss(features[:-1], logits[:-1], returns)
        losses = {"actor": -(weights * gain).mean(), "critic": (weights * critic).mean()}
        return losses | {"entropy": entropy.detach().mean()}, returns[0]

    @torch.no_grad()
    def _imagine(
        self, model: WorldModel, state: State, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Features (T + 1, B, F), actions (T, B, A), and each arrival's reward and survival."""
        assert isinstance(model.reward_head, MLP)
        assert isinstance(model.continue_head, MLP)
        visited, actions = [state.features], []
        for _ in range(self.config.horizon):
            actions.append(sample_one_hot(self.policy(visited[-1]), generator))
            state = model.rssm.imagine(state, actions[-1], generator)
            visited.append(state.features)
        features = torch.stack(visited)
        rewards = decode_reward(model.reward_head(features), model.architecture.reward_coding)
        continues = model.continue_head(features)[..., 0].sigmoid()
        return features, torch.stack(actions), rewards, continues

    @torch.no_grad()
    def follow_critic(self) -> None:
        """Move the slow copy a little towards the critic."""
        for slow, fast in zip(self.slow_critic.parameters(), self.critic.parameters(), strict=True):
            slow.lerp_(fast, _SLOW_RATE)
