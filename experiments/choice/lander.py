"""The world model of nsmoly/LunarLander_RSSM, as `worldlemma.protocols` asks for it.

A state is the memory h beside the Gaussian latent z. The layers have the checkpoints' names.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

from worldlemma.protocols import ActionPart, Interface, Trace, Traits

MOTION, LEGS, ACTIONS = 6, 2, 4


def mlp(inputs: int, width: int, outputs: int | None = None) -> nn.Sequential:
    layers = nn.Sequential()
    for size in (inputs, width):
        layers.extend([nn.Linear(size, width), nn.LayerNorm(width), nn.SiLU()])
    return layers.append(nn.Linear(width, outputs)) if outputs else layers


def gaussian(outputs: Tensor) -> Normal:
    mean, log_deviation = outputs.chunk(2, -1)
    return Normal(mean, log_deviation.clamp(-5, 2).exp(), validate_args=False)


class Lander(nn.Module):
    def __init__(self, width: int, latent: int) -> None:
        super().__init__()
        self.sizes = [width, latent]
        self.obs_encoder = mlp(MOTION + LEGS, width)
        self.gru = nn.GRUCell(latent + ACTIONS, width)
        self.prior_net = mlp(width, width, 2 * latent)
        self.post_net = mlp(2 * width, width, 2 * latent)
        self.decoder_backbone = mlp(width + latent, width)
        self.physics_head = nn.Linear(width, MOTION)
        self.contact_head = nn.Linear(width, LEGS)
        self.done_head = nn.Linear(width, 1)
        self.reward_head = mlp(width + latent, width, 1)

    def remember(self, state: Tensor, action: Tensor) -> Tensor:
        """The next h."""
        h, z = state.split(self.sizes, -1)
        return self.gru.forward(torch.cat([z, action], -1), h)

    def believe(self, inputs: Tensor, h: Tensor) -> Normal:
        """The posterior of z."""
        return gaussian(self.post_net(torch.cat([h, self.encode(inputs)], -1)))

    # The audit calls the rest.

    def encode(self, inputs: Tensor) -> Tensor:
        features: Tensor = self.obs_encoder(inputs)
        return features

    def posterior(self, inputs: Tensor, context: Tensor) -> Tensor:
        return self.believe(inputs, context).mean

    def trace(self, inputs: Tensor, actions: Tensor, rewards: Tensor, is_first: Tensor) -> Trace:
        state, steps = inputs.new_zeros(len(inputs), sum(self.sizes)), []
        for t in range(inputs.shape[1]):
            kept = ~is_first[:, t, None]  # an episode starts from no state and no action
            h = self.remember(state * kept, actions[:, t] * kept)
            state = torch.cat([h, self.believe(inputs[:, t], h).rsample()], -1)
            steps.append(state)
        states = torch.stack(steps, 1)
        h, _ = states.split(self.sizes, -1)
        posterior, prior = self.believe(inputs, h), gaussian(self.prior_net(h))
        return Trace(
            context=h,
            posterior=posterior.mean,
            prior=prior.mean,
            reconstruction=self.decode(states),
            reward=self.predict_reward(states),
            state=states,
            beliefs=(posterior, prior),
        )

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        h = self.remember(state, action)
        return torch.cat([h, gaussian(self.prior_net(h)).rsample()], -1)

    def decode(self, state: Tensor) -> Tensor:
        features = self.decoder_backbone(state)
        return torch.cat([self.physics_head(features), self.contact_head(features).sigmoid()], -1)

    def predict_reward(self, state: Tensor) -> Tensor:
        return torch.squeeze(self.reward_head(state), -1)

    def predict_continuation(self, state: Tensor) -> Tensor:
        return torch.sigmoid(-self.done_head(self.decoder_backbone(state)))[..., 0]


def read(path: Path) -> dict[str, Tensor]:
    weights = torch.load(path, map_location="cpu", weights_only=True)
    return {name.removeprefix("rssm."): value for name, value in weights.items()}


def sizes(weights: dict[str, Tensor]) -> tuple[int, int]:
    return weights["gru.weight_hh"].shape[1], weights["gru.weight_ih"].shape[1] - ACTIONS


def load(path: Path) -> Lander:
    weights = read(path)
    model = Lander(*sizes(weights))
    model.load_state_dict(weights)
    return model


def head(inputs: int, width: int, outputs: int) -> nn.Sequential:
    layers = nn.Sequential()
    for size in (inputs, width, width):
        layers.extend([nn.Linear(size, width), nn.ReLU()])
    return layers.append(nn.Linear(width, outputs))


class Pilot(Lander):
    """The world model, with the actor and the critic that were trained in it."""

    traits = Traits(
        discount=0.99,
        interface=Interface(
            observation=(MOTION + LEGS,),
            actions=(ActionPart(ACTIONS, discrete=True),),
            time_limit=600,
            notes=("Its author plays the likeliest action, and cuts the engines after landing.",),
        ),
    )

    def __init__(self, width: int, latent: int) -> None:
        super().__init__(width, latent)
        self.actor = head(width + latent, width, ACTIONS)
        self.critic = head(width + latent, width, 1)

    def policy(self, state: Tensor) -> Categorical:
        return Categorical(logits=self.actor(state), validate_args=False)

    def value(self, state: Tensor) -> Tensor:
        return torch.squeeze(self.critic(state), -1)

    def observe(
        self, memory: Tensor | None, action: Tensor, inputs: Tensor, extras: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if memory is None:
            memory = inputs.new_zeros(len(inputs), sum(self.sizes))
        h = self.remember(memory, action)
        state = torch.cat([h, self.believe(inputs, h).rsample()], -1)
        return state, state


def load_pilot(path: Path) -> Pilot:
    """From a world model's file, with actor.pt and critic.pt beside it."""
    weights = read(path)
    for part in ("actor", "critic"):
        for name, value in read(path.with_name(f"{part}.pt")).items():
            weights[name.replace("net", part)] = value
    pilot = Pilot(*sizes(weights))
    pilot.load_state_dict(weights)
    return pilot
