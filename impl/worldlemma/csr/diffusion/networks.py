"""The score networks: mixture, MLP and UNet.

Each maps (noisy (B, D), level (B, 1) or (), condition (B, C)) to the score of the clean law plus
Gaussian noise of that level. `spread` holds each channel's standard deviation in the data, and
keeps the weights' inputs and outputs near unit size when the channels differ widely.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from worldlemma.csr.diffusion.mixture import Mixture

_LEVEL_FEATURES = 9


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Initialise modules from `seed`, and leave the global generator as it was."""
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield


def perceptron(inputs: int, hidden: int, outputs: int, *, gain: float = 1.0) -> nn.Sequential:
    """Two hidden layers. `gain` scales the last layer's initial weights."""
    last = nn.Linear(hidden, outputs)
    with torch.no_grad():
        last.weight.mul_(gain)
        last.bias.mul_(gain)
    return nn.Sequential(
        nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, hidden), nn.SiLU(), last
    )


class ScoreNetwork(nn.Module):
    """What the three networks share."""

    spread: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("spread", torch.ones(dim))


class MixtureScore(ScoreNetwork):
    """The condition sets a Gaussian mixture, and the score follows in closed form.

    The mixture never sees the noisy value, so its score is that of one law at every level,
    including those below δ that no data reaches.
    """

    axes: Tensor | None

    def __init__(
        self, dim: int, condition_dim: int, hidden: int, components: int, *, rotated: bool
    ) -> None:
        super().__init__(dim)
        # One row to a component: logit, mean, log standard deviation and factor.
        self.base = nn.Parameter(0.1 * torch.randn(components, 1 + 3 * dim))
        self.register_buffer("axes", torch.eye(dim).repeat(components, 1, 1) if rotated else None)
        self.head = None
        if condition_dim:
            self.head = perceptron(condition_dim, hidden, self.base.numel(), gain=0.1)
            self.drift = nn.Linear(condition_dim, dim, bias=False)
            nn.init.zeros_(self.drift.weight)

    @torch.no_grad()
    def start_from(self, weights: Tensor, means: Tensor, variances: Tensor, axes: Tensor) -> None:
        """Take the given mixture as the law under an empty condition."""
        self.axes = axes.to(self.base).contiguous()
        widths = self._widths().to(variances)
        log_stds = (variances.sqrt() / widths).clamp(min=1e-9).log()
        parts = [weights.log()[:, None], means / self.spread.to(means), log_stds]
        self.base.copy_(torch.cat([*parts, torch.zeros_like(means)], -1))

    def law(self, condition: Tensor) -> Mixture:
        """The clean law of each row."""
        dim = len(self.spread)
        values = self.base.expand(len(condition), -1, -1)
        if self.head is not None:
            values = values + self.head(condition).view(values.shape)
        logits, means, log_stds, factors = values.split([1, dim, dim, dim], -1)
        if self.head is not None:
            means = means + self.drift(condition)[:, None]
        widths = self._widths()
        variances = (log_stds.clamp(max=8).exp() * widths).square()
        return Mixture(logits[..., 0], means * self.spread, variances, factors * widths, self.axes)

    def forward(self, noisy: Tensor, level: Tensor, condition: Tensor) -> Tensor:
        return self.law(condition).score(noisy, level)

    def _widths(self) -> Tensor:
        """The data's spread along each component's axes."""
        if self.axes is None:
            return self.spread
        return (self.axes * self.spread[:, None]).square().sum(1).sqrt()


class _FreeFormScore(ScoreNetwork):
    """A Gaussian's score plus a learned correction, scaled so that its target has unit size."""

    def forward(self, noisy: Tensor, level: Tensor, condition: Tensor) -> Tensor:
        width = (self.spread.square() + level.square()).sqrt()
        log_level = level.log().expand(len(noisy), 1)
        angles = log_level * noisy.new_tensor([0.25, 0.5, 1.0, 2.0])
        context = torch.cat([log_level / 4, angles.sin(), angles.cos(), condition], -1)
        scaled = noisy / width
        return (self.correction(scaled, context) * self.spread / level - scaled) / width

    def correction(self, scaled: Tensor, context: Tensor) -> Tensor:
        raise NotImplementedError


class MLPScore(_FreeFormScore):
    """A perceptron on the noisy value, the level and the condition."""

    def __init__(self, dim: int, condition_dim: int, hidden: int) -> None:
        super().__init__(dim)
        self.layers = perceptron(dim + _LEVEL_FEATURES + condition_dim, hidden, dim, gain=0.1)

    def correction(self, scaled: Tensor, context: Tensor) -> Tensor:
        correction: Tensor = self.layers(torch.cat([scaled, context], -1))
        return correction


class _Block(nn.Module):
    """A residual pair of convolutions, scaled and shifted by an embedding of the context."""

    def __init__(self, width: int, embedding: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(width, width, 3, padding=1)
        self.second = nn.Conv1d(width, width, 3, padding=1)
        self.modulation = nn.Linear(embedding, 2 * width)

    def forward(self, signal: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[..., None].chunk(2, 1)
        hidden = self.first(functional.silu(signal)) * (1 + scale) + shift
        change: Tensor = self.second(functional.silu(hidden))
        return signal + change


class UNetScore(_FreeFormScore):
    """A two-scale 1-D UNet along the channels. Table 4 names a UNet and gives no sizes.

    Channels are not interchangeable as pixels are, so each has a learned position code, and the
    embedding that modulates the blocks sees the whole vector.
    """

    def __init__(self, dim: int, condition_dim: int, hidden: int, width: int = 16) -> None:
        super().__init__(dim)
        self.embed = perceptron(dim + _LEVEL_FEATURES + condition_dim, hidden, hidden)
        self.lift = nn.Conv1d(1, width, 1)
        self.position = nn.Parameter(0.5 * torch.randn(width, dim))
        self.fine, self.coarse = _Block(width, hidden), _Block(2 * width, hidden)
        self.down = nn.Conv1d(width, 2 * width, 3, stride=2, padding=1)
        self.join = nn.Conv1d(3 * width, width, 1)
        self.last = _Block(width, hidden)
        self.project = nn.Conv1d(width, 1, 1)

    def correction(self, scaled: Tensor, context: Tensor) -> Tensor:
        embedding = self.embed(torch.cat([scaled, context], -1))
        fine = self.fine(self.lift(scaled[:, None]) + self.position, embedding)
        coarse = self.coarse(self.down(fine), embedding)
        stretched = coarse.repeat_interleave(2, -1)[..., : fine.shape[-1]]
        joined = self.last(self.join(torch.cat([fine, stretched], 1)), embedding)
        correction: Tensor = self.project(joined)
        return correction[:, 0]


def score_network(
    kind: str, dim: int, condition_dim: int, *, hidden: int, components: int, rotated: bool = False
) -> ScoreNetwork:
    """The network of the given kind. `components` and `rotated` concern the mixture alone."""
    if kind == "mixture":
        return MixtureScore(dim, condition_dim, hidden, components, rotated=rotated)
    if kind == "mlp":
        return MLPScore(dim, condition_dim, hidden)
    return UNetScore(dim, condition_dim, hidden)
