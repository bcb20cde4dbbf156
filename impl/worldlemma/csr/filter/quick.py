"""One step of the corrected model with a mixture score, in NumPy.

At one observation a call, torch spends nearly all its time dispatching small operations. This takes
45% off the CPU time of a whole PPO run behind a frozen filter on Pendulum-P, and 13% off one of our
SAC. `CorrectedModel` is the definition; a property test holds the two equal.
"""

from __future__ import annotations

import numpy as np
from scipy.special import expit

from worldlemma.csr.checks import Array
from worldlemma.csr.filter.corrected import CorrectedModel
from worldlemma.csr.linear.statespace import HORIZON


class QuickStep:
    """Works on views of a CPU model's weights, so it follows changes made to them in place."""

    def __init__(self, model: CorrectedModel) -> None:
        self._settings = model.settings
        self._parts: dict[str, dict[str, Array]] = {}
        for path, value in model.state_dict().items():
            part, _, name = path.rpartition(".")
            self._parts.setdefault(part, {})[name] = value.numpy()
        ends = np.cumsum(model.state_sizes).tolist()
        self._slices = [
            slice(end - size, end) for end, size in zip(ends, model.state_sizes, strict=True)
        ]

    def step(self, state: Array, observations: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Features, denoised observations and the next state, each of shape (B, ·)."""
        hidden, cell, last_seen, mean, age = (state[:, part] for part in self._slices)
        age = np.minimum(age, HORIZON - 1)
        seen = self._standardise("observation_units", observations)
        actions = self._standardise("action_units", actions) * (age > 0)
        denoised, own = observations, self._parts[""]
        if self._settings.denoise_observations and own["ready"]:
            context = np.concatenate([hidden, last_seen, actions], 1)
            denoised = self._denoise("observation_denoiser", observations, context)
            if "kalman" in self._parts:
                change, mean = self._kalman(mean, seen, actions, age)
                linear = observations - change * self._parts["observation_units"]["scale"]
                denoised = denoised + own["linear_share"] * (linear - denoised)
        hidden, cell = self._lstm(np.concatenate([seen, actions], 1), hidden, cell)
        features = [self._feature(name, denoised, hidden) for name in self._settings.features]
        state = np.concatenate([hidden, cell, seen, mean, age + 1], 1)
        return np.concatenate(features, 1), denoised, state

    def step_reward(self, state: Array, actions: Array, rewards: Array) -> Array:
        """Denoised rewards (B,)."""
        if self._settings.reward_noise_std is None or not self._parts[""]["ready"]:
            return rewards
        taken = self._standardise("action_units", actions)
        situations = np.concatenate([state[:, self._slices[0]], taken], 1)
        return self._denoise("reward_denoiser", rewards[:, None], situations)[:, 0]

    def _standardise(self, part: str, values: Array) -> Array:
        units = self._parts[part]
        return np.asarray((values - units["centre"]) / units["scale"], np.float32)

    def _perceptron(self, part: str, values: Array) -> Array:
        for index in (0, 2, 4):
            if index:
                values = values * expit(values)
            layer = self._parts[f"{part}.{index}"]
            values = values @ layer["weight"].T + layer["bias"]
        return values

    def _lstm(self, inputs: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        lstm = self._parts["lstm"]
        gates = inputs @ lstm["weight_ih_l0"].T + hidden @ lstm["weight_hh_l0"].T
        gates = (gates + lstm["bias_ih_l0"] + lstm["bias_hh_l0"]).reshape(len(inputs), 4, -1)
        opened = expit(gates)
        cell = opened[:, 1] * cell + opened[:, 0] * np.tanh(gates[:, 2])
        return opened[:, 3] * np.tanh(cell), cell

    def _kalman(self, mean: Array, seen: Array, actions: Array, age: Array) -> tuple[Array, Array]:
        path, step = self._parts["kalman"], age[:, 0].astype(np.intp)
        mean = mean @ path["transition"].T + actions @ path["control"].T + path["drift"]
        mean = np.where(age == 0, path["initial"], mean)
        error = (seen - mean @ path["readout"].T - path["offset"])[..., None]
        change, correction = path["shrinkage"][step] @ error, path["gains"][step] @ error
        return change[..., 0], mean + correction[..., 0]

    def _denoise(self, part: str, noisy: Array, condition: Array) -> Array:
        """`MixtureScore.law`, `Mixture.score` and the Tweedie step."""
        diffusion, network = self._parts[part], self._parts[f"{part}.network"]
        dim, spread, variance = noisy.shape[1], network["spread"], diffusion["level"] ** 2
        values = self._perceptron(f"{part}.network.head", condition)
        values = values.reshape(len(noisy), *network["base"].shape) + network["base"]
        drift = condition @ self._parts[f"{part}.network.drift"]["weight"].T
        means = (values[..., 1 : 1 + dim] + drift[:, None]) * spread
        stds = np.exp(np.minimum(values[..., 1 + dim : 1 + 2 * dim], 8)) * spread
        factors, total = values[..., 1 + 2 * dim :] * spread, stds * stds + variance

        offsets, scaled = self._standardise(part, noisy)[:, None] - means, factors / total
        stretch = 1 + np.vecdot(scaled, factors)
        solved = offsets / total - scaled * (np.vecdot(scaled, offsets) / stretch)[..., None]
        joint = values[..., 0] - ((offsets * solved + np.log(total)).sum(-1) + np.log(stretch)) / 2
        shares = np.exp(joint - joint.max(1, keepdims=True))
        pull = (shares[:, None] @ solved)[:, 0] / shares.sum(1, keepdims=True)
        return np.asarray(noisy - pull * variance * diffusion["scale"])

    def _feature(self, name: str, denoised: Array, memory: Array) -> Array:
        if name == "observation":
            return self._standardise("observation_units", denoised)
        return memory if name == "memory" else self._perceptron("metric.embed", memory)
