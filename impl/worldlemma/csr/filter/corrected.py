"""CSR-ADM corrected: diffusion in observation space, where the noise is Gaussian and known.

    memory       h_t = LSTM(h_{t-1}, o_t, a_{t-1})
    clean prior  p(x_t | h_{t-1}, o_{t-1}, a_{t-1}), which must not see o_t
    estimate     x̂_t = o_t + σ² ∇ log p(o_t | ...)

A Kalman filter gives a second estimate. Each channel blends the two in the proportion that does
best on unseen steps, so a linear system is not left to a network that needs far more data.

The blend then passes the guard (`sensors.guard`). `stepping` has the step; this file, the training.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma._core.errors import InputError
from worldlemma.csr.arrays import Values, library, within
from worldlemma.csr.checks import Array
from worldlemma.csr.diffusion.asynchronous import SCHEDULE, AsynchronousDiffusion, diffusion_units
from worldlemma.csr.diffusion.networks import MixtureScore, perceptron, score_network
from worldlemma.csr.episodes import Episode
from worldlemma.csr.filter.metric import MetricLearner
from worldlemma.csr.filter.model import Batch, Model, Pass, Quick, delayed, some_steps
from worldlemma.csr.filter.settings import Settings
from worldlemma.csr.filter.stepping import FARTHEST, Stepped, Stepper
from worldlemma.csr.linear import statespace
from worldlemma.csr.linear.kalman import KalmanPath
from worldlemma.csr.linear.noise import driven, fit_noise
from worldlemma.csr.sensors import quiet
from worldlemma.csr.sensors.faults import usable
from worldlemma.csr.sensors.guard import Guard, record_in
from worldlemma.csr.sensors.survey import EVEN, Sensors, relative_gaps
from worldlemma.csr.units import Units

_COMPONENTS = 3
_METRIC_STEPS = 128
_EVIDENCE_HALF_LIFE = 4000  # steps
_LINEAR_HEAD_START = 5.0  # in noise variances: the network must show that it is needed
_CLEARLY_QUIETER = 0.7
_MEMORY_LIMIT = 6.0  # standard deviations, so that no one input can swamp the memory
_EXACT_PRECISION = 0.02  # in standard deviations: how closely exact channels are worth predicting


class CorrectedModel(Model):
    """The state holds the LSTM's two vectors, the last observation, the Kalman state and the age.

    With the guard it also holds the estimate's variance, and the guard's own state.
    """

    ready: Tensor
    linear_share: Tensor
    evidence: Tensor

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        obs_dim, action_dim, memory_dim = settings.obs_dim, settings.action_dim, settings.memory_dim
        hidden, situation_dim = settings.width, memory_dim + action_dim

        def diffusion(dim: int, condition_dim: int) -> AsynchronousDiffusion:
            network = score_network(
                settings.network, dim, condition_dim, hidden=hidden, components=_COMPONENTS
            )
            return AsynchronousDiffusion(network, loss=settings.objective)

        self.observation_units, self.action_units = Units(obs_dim), Units(action_dim)
        self.reward_units = Units(1)
        guarded = settings.has_guard  # the networks are then also told the time between readings
        self.lstm = nn.LSTM(obs_dim + action_dim + guarded, memory_dim, batch_first=True).float()
        self.reward_model = perceptron(situation_dim, hidden, 1).float()
        self.observation_denoiser = self.reward_denoiser = self.kalman = self.metric = None
        if settings.denoise_observations:
            self.observation_denoiser = diffusion(obs_dim, situation_dim + obs_dim + guarded)
            if obs_dim <= statespace.MAX_CHANNELS:
                inputs = action_dim + 2 * obs_dim * guarded
                self.kalman = KalmanPath(obs_dim, inputs, variances=guarded)
        if settings.reward_noise_std is not None:
            self.reward_denoiser = diffusion(1, situation_dim)
        if settings.bisimulation:
            self.metric = MetricLearner(
                memory_dim, action_dim, hidden, settings.causal_dim, settings.c_t
            ).float()
        self.sensors = Sensors(obs_dim) if guarded else None
        self.guard = Guard() if guarded else None
        if guarded:
            self.exact_model = perceptron(situation_dim, hidden, obs_dim, gain=0.1).float()
        self.register_buffer("ready", torch.tensor(False))
        self.register_buffer("linear_share", torch.zeros(obs_dim, dtype=torch.float64))
        self.register_buffer("evidence", torch.zeros(2, obs_dim, dtype=torch.float64))
        linear_dim = 0 if self.kalman is None else self.kalman.state_size
        self.state_sizes = [memory_dim, memory_dim, obs_dim, linear_dim, 1]
        self.state_sizes += [obs_dim, obs_dim * self.guard.state_size] if self.guard else [0, 0]
        sizes = {"observation": obs_dim, "memory": memory_dim, "causal": settings.causal_dim}
        self.feature_names = [name for name in settings.features for _ in range(sizes[name])]

    @property
    def runs_in_numpy(self) -> bool:
        return self.ready.device.type == "cpu" and self.settings.network == "mixture"

    def forward(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor, gaps: Tensor
    ) -> Pass:
        columns = []
        for step in self._scan(state, observations, previous_actions, gaps):
            columns.append(
                (step.features, step.denoised, step.memory, step.variance, step.accepted)
            )
        features, denoised, memory, variance, accepted = (
            torch.as_tensor(library(step.state).stack(each, 1))
            for each in zip(*columns, strict=True)
        )
        return Pass(
            features, denoised, memory, torch.as_tensor(step.state), self._std(variance), accepted
        )

    def quick(self) -> Quick | None:
        stepper = Stepper(self, as_numpy=True) if self.runs_in_numpy else None
        return Quick(stepper.step, stepper.step_reward) if stepper else None

    def anticipate(self, state: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        stepper = Stepper(self, as_numpy=False)
        situations = torch.cat([self.latent(state), self.action_units(actions)], -1)
        reward = self.reward_units.restore(self.reward_model(situations))
        expected, gaps = stepper.expected(state, actions), torch.ones_like(reward)
        return stepper.step(state, expected, actions, gaps).features, reward[:, 0]

    def std(self, state: Tensor) -> Tensor:
        """The standard deviation (B, D) of the latest estimate."""
        return self._std(state.split(self.state_sizes, -1)[5])

    def memory_input(self, seen: Values, actions: Values, gaps: Values) -> Values:
        """What the LSTM is given of standardised observations and the actions before them."""
        if self.sensors is None:
            return library(seen).concatenate([seen, actions], -1)
        return within(library(seen).concatenate([seen, actions, gaps - 1], -1), _MEMORY_LIMIT)

    def context(
        self,
        memory: Values,
        last_seen: Values,
        seen: Values,
        actions: Values,
        gaps: Values,
        noisy: Values,
    ) -> Values:
        """What the clean prior is given: the past, and the present of the channels not `noisy`."""
        xp = library(seen)
        if self.sensors is None:
            return xp.concatenate([memory, last_seen, actions], -1)
        known = xp.where(noisy, last_seen, within(seen, _MEMORY_LIMIT))
        return xp.concatenate([memory, known, actions, within(gaps - 1, _MEMORY_LIMIT)], -1)

    def gaps(self, elapsed: Array) -> Array:
        period = float(self.sensors.period) if self.sensors else EVEN
        if not period and self.ready and np.any(elapsed > 0):
            raise InputError("The filter was fitted without times. Fit a new one with `times`.")
        return relative_gaps(elapsed, period)

    def screened(self, observations: Array) -> Array:
        if self.sensors is None:
            return np.where(usable(observations), observations, np.nan)
        return self.sensors.screened(observations)

    def latent(self, state: Tensor) -> Tensor:
        return state[:, : self.settings.memory_dim]

    def codes(self, latents: Tensor) -> Tensor:
        assert self.metric is not None
        unit = self.reward_units.scale * self.settings.c_r / (1 - self.settings.c_t)
        codes: Tensor = self.metric.embed(latents)
        return codes * unit

    def denoise_rewards(self, latents: Tensor, actions: Tensor, rewards: Tensor) -> Tensor:
        if self.reward_denoiser is None or not self.ready:
            return rewards
        situations = torch.cat([latents, self.action_units(actions)], -1)
        return self.reward_denoiser.denoise(rewards[:, None], situations)[:, 0]

    def losses(self, batch: Batch, generator: torch.Generator) -> dict[str, Tensor]:
        actions, terms = self.action_units(batch.actions), {}
        previous, gaps = delayed(actions), batch.gaps[..., None].float()
        present = ~batch.observations.isnan()
        seen = self._completed(batch, present, previous)
        memory, _ = self.lstm(self.memory_input(seen, previous, gaps))
        noisy = self.sensors.kinds == 0 if self.sensors else torch.ones_like(present[0, 0])
        if self.observation_denoiser is not None and noisy.any():
            context = self.context(delayed(memory), delayed(seen), seen, previous, gaps, noisy)
            targets = torch.where(present, batch.observations, self.observation_units.restore(seen))
            rows, counted = batch.observed, (present & noisy)[batch.observed]
            terms["observation"] = self.observation_denoiser.loss(
                targets[rows], context[rows], generator, None if counted.all() else counted
            )
        if not noisy.all() and (linked := batch.observed[:, 1:]).any():
            # Exact channels need no denoising, but predicting them teaches the memory.
            moved = self.exact_model(torch.cat([memory, actions], -1)[:, :-1][linked])
            errors = (moved - within(seen, _MEMORY_LIMIT).diff(dim=1)[linked])[:, ~noisy]
            terms["exact"] = (errors.square().mean(0) + _EXACT_PRECISION**2).log().sum() / 2
        if batch.acted.any():
            situations = torch.cat([memory, actions], -1)[batch.acted]
            rewards = batch.rewards[batch.acted][:, None]
            predicted = self.reward_model(situations)
            terms["reward_model"] = functional.mse_loss(predicted, self.reward_units(rewards))
            if self.reward_denoiser is not None:
                terms["reward"] = self.reward_denoiser.loss(rewards, situations, generator)
        if self.metric is not None and batch.observed[:, 1:].any():
            rows, t = some_steps(batch.observed[:, 1:], _METRIC_STEPS, generator)
            terms |= self.metric.losses(
                memory[rows, t], actions[rows, t], memory[rows, t + 1], self.reward_model
            )
        return terms

    def calibrate(self, episodes: Sequence[Episode]) -> None:
        settings = self.settings
        stated = None if settings.noise_std is None else np.array(settings.noise_std)
        if self.sensors is not None:
            self.sensors.survey(episodes, stated)
        episodes = [
            each._replace(observations=self.screened(each.observations)) for each in episodes
        ]
        seen = np.concatenate([each.observations for each in episodes], dtype=np.float64)
        actions = np.concatenate([each.actions for each in episodes])
        paid = np.concatenate([each.rewards for each in episodes], dtype=np.float64)[:, None]
        self.observation_units.calibrate(seen)
        self.action_units.calibrate(actions)
        self.reward_units.calibrate(paid)
        if self.observation_denoiser is not None:
            centre = self.observation_units.centre.cpu().numpy()
            data = torch.from_numpy(np.where(np.isnan(seen), centre, seen))
            noise, delta = torch.from_numpy(self._noise(episodes, stated)), settings.delta
            if self.sensors is not None and (noisy := self.sensors.noisy).any():
                delta = diffusion_units(data[:, noisy], noise[noisy], None)[0]
            self.observation_denoiser.calibrate(data, noise, delta)
        if self.reward_denoiser is not None and len(paid):
            level = SCHEDULE.std(settings.delta) if settings.delta else settings.reward_noise_std
            self.reward_denoiser.calibrate(
                torch.from_numpy(paid), torch.tensor([level], dtype=torch.float64), settings.delta
            )
        if self.sensors is not None:
            gaps = self.gaps(np.concatenate([each.elapsed for each in episodes]))[:, None]
            self._mute(np.concatenate([_constant(each) for each in (seen, actions, gaps)]))
        self.ready.fill_(True)

    def identify(self, episodes: Sequence[Episode]) -> None:
        noisy = self.sensors.noisy if self.sensors else np.ones(self.settings.obs_dim, bool)
        if self.kalman is None or self.observation_denoiser is None or not noisy.any():
            return

        def standard(values: Array, units: Units) -> Array:
            return np.asarray((values - units.centre.cpu().numpy()) / units.scale.cpu().numpy())

        modelled, known, first = (
            np.flatnonzero(noisy),
            np.flatnonzero(~noisy),
            self.settings.action_dim,
        )
        scaled = [
            Episode(standard(seen, self.observation_units), standard(done, self.action_units), paid)
            for seen, done, paid, *_ in episodes
        ]
        scaled = [driven(each, modelled, known) for each in scaled]
        noise = (self.observation_denoiser.noise_std / self.observation_units.scale).cpu().numpy()
        model = statespace.fit_state_space(scaled, noise[noisy], self.kalman.capacity)
        inputs = np.concatenate([np.arange(first), first + known, first + len(noisy) + known])
        self.kalman.adopt(model, noise[noisy], modelled, inputs)

    @torch.no_grad()
    def reweigh(self, batch: Batch, *, forget: bool) -> None:
        """Choose the linear share w that minimises Stein's unbiased estimate of the error.

        With linear estimate l and network estimate n of a channel,

            w = Σ [(l - n)(o - n) - σ² ∂(l - n)/∂o] / Σ (l - n)²

        needs no clean values. By Tweedie's formula, σ² ∂n/∂o is the posterior variance.
        """
        if self.kalman is None or self.observation_denoiser is None:
            return
        rows = []
        for step in self._scan_batch(batch):
            network, linear = step.beliefs
            gap = linear.change - network.change
            benefit = -gap * network.change - (linear.variance - network.variance)
            rows.append(torch.as_tensor(library(gap).stack([benefit, gap * gap]) * step.accepted))
        variance = self.observation_denoiser.noise_std.square()
        found = torch.stack(rows, 2)[:, batch.observed].double().sum(1) * variance
        kept = 0.0 if forget else 0.5 ** (int(batch.observed.sum()) / _EVIDENCE_HALF_LIFE)
        self.evidence.mul_(kept).add_(found)
        benefit, total = self.evidence + _LINEAR_HEAD_START * variance * self.settings.has_guard
        self.linear_share.copy_((benefit / total).nan_to_num(0).clamp(0, 1))

    def with_evidence(self, state: Tensor, source: Tensor) -> Tensor:
        if self.guard is not None:
            state = state.clone()
            self._record(state).copy_(self._record(source))
        return state

    def second_start(self, states: Tensor) -> Tensor | None:
        if self.sensors is None:
            return None
        record = self._record(states).sum(0, keepdim=True)
        record[..., 0] = 0  # the recent past of one episode is not that of another
        fallen = quiet.allowance(record, self.sensors.signal_roughness, 0) < _CLEARLY_QUIETER
        start = torch.zeros_like(states[:1])
        self._record(start).copy_(record * fallen[..., None, None])
        return start if fallen.any() else None

    def _record(self, state: Tensor) -> Tensor:
        record: Tensor = record_in(state.split(self.state_sizes, -1)[-1], self.settings.obs_dim)
        return record

    def _scan_batch(self, batch: Batch) -> Iterator[Stepped]:
        start = batch.gaps.new_zeros(len(batch.gaps), sum(self.state_sizes), dtype=torch.float32)
        return self._scan(start, batch.observations, delayed(batch.actions), batch.gaps)

    def _scan(
        self, state: Tensor, observations: Tensor, previous_actions: Tensor, gaps: Tensor
    ) -> Iterator[Stepped]:
        as_numpy = self.runs_in_numpy and not torch.is_grad_enabled()
        stepper, given = (
            Stepper(self, as_numpy=as_numpy),
            (observations, previous_actions, gaps[..., None]),
        )
        row, *inputs = (each.detach().numpy() if as_numpy else each for each in (state, *given))
        for t in range(observations.shape[1]):
            step = stepper.step(row, *(each[:, t] for each in inputs))
            row = step.state
            yield step

    def _std(self, variance: Tensor) -> Tensor:
        return variance.detach().sqrt() * self.sensors.noise if self.sensors else variance

    def _completed(self, batch: Batch, present: Tensor, previous_actions: Tensor) -> Tensor:
        units = self.observation_units
        seen: Tensor = within(
            units(torch.where(present, batch.observations, units.centre)), FARTHEST
        )
        if present.all():
            return seen
        with torch.no_grad():
            given = [
                each.numpy() if self.runs_in_numpy else each
                for each in (seen, present, previous_actions)
            ]
            return torch.as_tensor(Stepper(self, as_numpy=self.runs_in_numpy).completed(*given))

    def _noise(self, episodes: Sequence[Episode], stated: Array | None) -> Array:
        if self.sensors is not None:
            return np.asarray(self.sensors.noise.cpu().numpy())
        if self.settings.delta is not None:
            return np.full(self.settings.obs_dim, SCHEDULE.std(self.settings.delta))
        if stated is not None:
            return stated
        least = 1e-4 * self.observation_units.scale.cpu().numpy()
        return np.asarray(np.maximum(fit_noise(episodes, np.ones(len(least), bool))[0], least))

    @torch.no_grad()
    def _mute(self, constant: Array) -> None:
        """Zero the weights on the memory's inputs that never varied. Training cannot set them.

        Left at random, they would upset everything on the day that such an input first moves.
        """
        assert self.observation_denoiser is not None
        columns = torch.from_numpy(np.flatnonzero(constant)).to(self.ready.device)
        self.lstm.get_parameter("weight_ih_l0")[:, columns] = 0
        if isinstance(network := self.observation_denoiser.network, MixtureScore):
            network.get_parameter("head.0.weight")[:, self.settings.memory_dim + columns] = 0


def _constant(rows: Array) -> Array:
    highest, lowest = np.fmax.reduce(rows, initial=-np.inf), np.fmin.reduce(rows, initial=np.inf)
    return np.asarray(highest <= lowest)
