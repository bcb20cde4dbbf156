"""A DreamerV3 agent: how it acts, and one update of all its parts.

Rows of experience are dicts of arrays, laid out as in `experience`. Clips are time-major, (T, B).
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma.dreamer import losses
from worldlemma.dreamer.architecture import Architecture
from worldlemma.dreamer.behaviour import ActorCritic
from worldlemma.dreamer.config import DreamerConfig
from worldlemma.dreamer.experience import Rows
from worldlemma.dreamer.layers import MLP, symlog
from worldlemma.dreamer.model import WorldModel, decode_reward
from worldlemma.dreamer.rssm import State, sample_one_hot

_TC_PENALTIES = {"printed": losses.printed_tc_penalty, "corrected": losses.corrected_tc_penalty}


class Agent(nn.Module):
    """The world model, the actor and the critic, with their optimiser and random generator."""

    def __init__(self, architecture: Architecture, config: DreamerConfig, device: torch.device):
        super().__init__()
        self.config, self.device = config, device
        seeds = np.random.SeedSequence(config.seed).generate_state(3).tolist()
        self.world_model = WorldModel(architecture, seed=seeds[0])
        self.behaviour = ActorCritic(architecture, config, seeds[1])
        self.to(device)
        # On the CPU whatever the device, so that a run can continue on another.
        self.generator = torch.Generator().manual_seed(seeds[2])
        actor_rate, critic_rate = config.behaviour_learning_rate, config.critic_learning_rate
        rates = {
            self.world_model: config.learning_rate,
            self.behaviour.actor: actor_rate,
            self.behaviour.critic: actor_rate if critic_rate is None else critic_rate,
        }
        groups = [{"params": list(part.parameters()), "lr": rate} for part, rate in rates.items()]
        self.optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
        self.state = self.world_model.rssm.initial(config.envs)
        self.loss_weights = {
            "reconstruction": config.decoder_weight,
            "reward": config.reward_weight,
            "continuation": config.continuation_weight,
            "dynamics": config.dynamics_weight,
            "representation": config.representation_weight,
            "tc": config.tc_weight,
            "actor": 1.0,
            "critic": 1.0,
            "replay_critic": 0.3,
        }

    @torch.no_grad()
    def act(self, rows: Rows) -> list[int]:
        """Take in the newest row of each environment, and draw its next action."""
        now, model = self._tensors(rows), self.world_model
        embeddings = model.encode(_inputs(now["observation"]))
        self.state, _ = model.rssm.observe(
            self.state, now["action"], embeddings, now["is_first"], self.generator
        )
        policy = self.behaviour.policy(self.state.features)
        return sample_one_hot(policy, self.generator).argmax(-1).tolist()

    def update(self, rows: Rows) -> dict[str, float]:
        """One gradient step on replayed clips (T, B). Gives the losses and gradient norms."""
        terms = self.losses(rows)
        weighted = [w * terms[name] for name, w in self.loss_weights.items() if name in terms]
        self.optimiser.zero_grad()
        torch.stack(weighted).sum().backward()
        model, actor, critic = (group["params"] for group in self.optimiser.param_groups)
        for name, weights in (("model_gradient", model), ("behaviour_gradient", actor + critic)):
            terms[name] = nn.utils.clip_grad_norm_(weights, self.config.gradient_clip, foreach=True)
        self.optimiser.step()
        self.behaviour.follow_critic()
        return dict(zip(terms, torch.stack(list(terms.values())).tolist(), strict=True))

    def losses(self, rows: Rows) -> dict[str, Tensor]:
        """Each term of the objective on clips (T, B), unweighted, and the policy's entropy."""
        clips = self._tensors(rows)
        terms, states = self._world_model_losses(clips)
        return terms | self._behaviour_losses(clips, states)

    def _world_model_losses(self, clips: dict[str, Tensor]) -> tuple[dict[str, Tensor], State]:
        model, config = self.world_model, self.config
        assert isinstance(model.reward_head, MLP)
        assert isinstance(model.continue_head, MLP)
        frames = clips["observation"].flatten(0, 1)
        with self._convolution_precision():
            embeddings = model.encode(_inputs(frames)).float()
        states, posterior = self._filter(clips, embeddings.unflatten(0, clips["reward"].shape))
        order = torch.randperm(len(frames), generator=self.generator).to(self.device)
        shown = order[:: config.decode_every]
        decoded_states = State(*(part.flatten(0, 1)[shown] for part in states))
        errors = self._reconstruction_errors(decoded_states, _inputs(frames[shown]))
        prior, features = model.rssm.prior(states.deter), states.features
        rewarded = states
        if config.reward_from == "prior":
            guess = sample_one_hot(prior.detach(), self.generator)
            rewarded = State(states.deter, guess.flatten(2))
        reward_logits = model.reward_head(rewarded.features)
        survival = model.continue_head(features)[..., 0]
        alive = 1 - clips["is_terminal"].float()
        dynamics, representation = losses.latent_losses(
            posterior, prior, free_nats=config.free_bits
        )
        terms = {
            "reconstruction": errors.sum() / len(shown),
            "reward": losses.two_hot_loss(reward_logits, clips["reward"]).mean(),
            "continuation": functional.binary_cross_entropy_with_logits(survival, alive),
            "dynamics": dynamics.mean(),
            "representation": representation.mean(),
        }
        if config.tc_weight:
            terms["tc"] = _TC_PENALTIES[config.tc_form](embeddings)
        return terms, states

    def _reconstruction_errors(self, states: State, inputs: Tensor) -> Tensor:
        """The squared error of each pixel, or of each entry of a vector in symlog space."""
        model = self.world_model
        if model.decoder:
            with self._convolution_precision():
                decoded: Tensor = model.decoder(*states).float()
            # Unlike mse_loss, this keeps the gradient channels-last, which is much faster.
            return (decoded - inputs).square()
        assert isinstance(model.vector_decoder, MLP)
        vectors: Tensor = model.vector_decoder(states.features)
        return (vectors - symlog(inputs)).square()

    def _filter(self, clips: dict[str, Tensor], embeddings: Tensor) -> tuple[State, Tensor]:
        """The states (T, B, ·) and their posteriors. Every clip starts from the reset state."""
        rssm, is_first = self.world_model.rssm, clips["is_first"].clone()
        is_first[0] = True
        state, steps = rssm.initial(embeddings.shape[1]), []
        for action, embedding, first in zip(clips["action"], embeddings, is_first, strict=True):
            state, posterior = rssm.observe(state, action, embedding, first, self.generator)
            steps.append((*state, posterior))
        deter, stoch, posterior = (torch.stack(column) for column in zip(*steps, strict=True))
        return State(deter, stoch), posterior

    def _behaviour_losses(self, clips: dict[str, Tensor], states: State) -> dict[str, Tensor]:
        config, behaviour = self.config, self.behaviour
        alive, going_on = 1 - clips["is_terminal"].float(), 1 - clips["is_last"].float()
        chosen = slice((config.length - 1) % config.imagine_every, None, config.imagine_every)
        start = State(*(part[chosen].detach().flatten(0, 1) for part in states))
        terms, imagined = behaviour.imagination_losses(
            self.world_model, start, alive[chosen].flatten(), self.generator
        )
        # The critic also learns from the replayed rewards, which the model's errors cannot bias.
        features = states.features
        logits = behaviour.critic(features)
        values = decode_reward(logits.detach(), "symlog_bins")
        values[chosen] = imagined.view_as(values[chosen])
        returns = losses.lambda_returns(
            clips["reward"], values, config.discount * alive, config.return_lambda * going_on
        )
        replayed = behaviour.critic_loss(features[:-1], logits[:-1], returns)
        return terms | {"replay_critic": (going_on[:-1] * replayed).mean()}

    def _convolution_precision(self) -> torch.autocast:
        wanted = self.config.precision == "bfloat16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled=wanted)

    def _tensors(self, rows: Rows) -> dict[str, Tensor]:
        return {key: torch.from_numpy(array).to(self.device) for key, array in rows.items()}

    def snapshot(self) -> dict[str, Any]:
        """All that `restore` needs to continue exactly."""
        return {
            "weights": self.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "generator": self.generator.get_state(),
            "state": tuple(self.state),
        }

    def restore(self, snapshot: dict[str, Any]) -> None:
        """Return to a `snapshot`, which may come from another device."""
        self.load_state_dict(snapshot["weights"])
        moments = {"state": snapshot["optimiser"]["state"]}  # the rates come from the settings
        self.optimiser.load_state_dict(self.optimiser.state_dict() | moments)
        self.generator.set_state(snapshot["generator"])
        self.state = State(*(part.to(self.device) for part in snapshot["state"]))


def _inputs(observations: Tensor) -> Tensor:
    """Vectors (B, D) as they are, and uint8 frames (B, H, W, C) as images (B, C, H, W) in [0, 1].

    The images are still channels-last in memory.
    """
    if observations.ndim == 2:
        return observations
    return observations.float().div_(255).permute(0, 3, 1, 2)
