"""SAC's gradients on the CPU, with the backward pass written out.

At SAC's sizes, recording and walking an autograd graph costs more than the arithmetic. Here every
array is allocated once, torch multiplies the matrices, and one compiled loop does all that lies
between two products. A property holds the results to autograd's.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from worldlemma.agents.experience import Batch
from worldlemma.agents.sac import kernels
from worldlemma.agents.sac.losses import (
    LOG_STD_RANGE,
    ActorTerms,
    CriticTerms,
    Gradients,
    Networks,
)
from worldlemma.agents.sac.perceptrons import Perceptrons

if TYPE_CHECKING:
    from worldlemma.agents.settings import SACSettings

_Step = Callable[[], object]


class _Pass:
    """A network's two passes on B rows, as lists of calls whose arguments are ready.

    Taking a view costs as much as a small product, so none is taken here after the start.

    Args:
        shared: A pass of the same shape, whose arrays this one overwrites. Fewer arrays stay in
            the processor's cache.

    Attributes:
        inputs: (B, in), to fill before `forward`.
        outputs: (C, B, out).
        slope: (C, B, out), to fill with a loss's gradient at the outputs before `backward`.
    """

    def __init__(self, network: Perceptrons, rows: int, shared: _Pass | None = None) -> None:
        count, (width, *widths) = network.count, network.sizes
        self._arrays: list[list[Tensor]] = (
            shared._arrays
            if shared
            else [
                [torch.zeros(rows, width).expand(count, -1, -1)]
                + [torch.zeros(count, rows, size) for size in widths[:-1]],
                *([torch.zeros(count, rows, size) for size in widths] for _ in range(2)),
            ]
        )
        units, sums, slopes = self._arrays
        self.inputs, self.outputs = units[0][0].numpy(), sums[-1].numpy()
        self.slope = slopes[-1].numpy()
        self._first = slopes[0], network.layers[0][0].mT
        self._forward: list[_Step] = []
        self._backward: list[_Step] = []
        self._learning: list[_Step] = []

        *hidden, (matrix, bias) = network.layers
        *gradients, (at_matrix, at_bias) = network.views(network.gradient)
        for i, (layer, at_layer) in enumerate(zip(hidden, gradients, strict=True)):
            own = sums[i].numpy()
            gains = network.normalised, np.zeros((count, rows), np.float32)
            self._forward += [
                partial(torch.bmm, units[i], layer[0], out=sums[i]),
                partial(kernels.activate, own, layer[1].numpy(), *gains, units[i + 1].numpy()),
            ]
            back: list[_Step] = [
                partial(kernels.deactivate, slopes[i].numpy(), own, *gains, at_layer[1].numpy())
            ]
            if i:
                back.append(partial(torch.bmm, slopes[i], layer[0].mT, out=slopes[i - 1]))
            self._backward[:0] = back
            self._learning.append(partial(torch.bmm, units[i].mT, slopes[i], out=at_layer[0]))

        self._learning.append(partial(np.sum, self.slope, axis=1, out=at_bias.numpy()[:, 0]))
        if widths[-1] == 1:
            last = units[-1].numpy(), matrix.numpy()[..., 0]
            results = slopes[-2].numpy(), at_matrix.numpy()[..., 0]
            read = partial(kernels.read_out, *last, bias.numpy()[:, 0, 0], self.outputs[..., 0])
            self._forward.append(read)
            self._backward.insert(0, partial(kernels.unread, self.slope[..., 0], *last, *results))
        else:
            self._forward.append(partial(torch.baddbmm, bias, units[-1], matrix, out=sums[-1]))
            self._backward.insert(0, partial(torch.bmm, slopes[-1], matrix.mT, out=slopes[-2]))
            self._learning.append(partial(torch.bmm, units[-1].mT, slopes[-1], out=at_matrix))

    def forward(self) -> None:
        for step in self._forward:
            step()

    def backward(self, *, learn: bool) -> None:
        """Overwrites the network's `gradient`, which is whole only if it is to `learn`."""
        for step in self._backward + self._learning * learn:
            step()

    def slope_at(self, columns: slice) -> Tensor:
        """After `backward`, each network's slope (C, B, ·) at these inputs."""
        slope, matrix = self._first
        return torch.bmm(slope, matrix[:, :, columns])


class CompiledGradients(Gradients):
    """`Gradients` for batches of the set size, on the CPU.

    `of_actor` spoils the critics' gradient, so it comes first.
    """

    def __init__(self, networks: Networks, settings: SACSettings, *, slopes: bool) -> None:
        super().__init__(networks, settings, slopes=slopes)
        rows = settings.batch_size
        self._actor, self._critics = _Pass(networks.actor, rows), _Pass(networks.critics, rows)
        self._targets = _Pass(networks.targets, rows, shared=self._critics)
        width = networks.critics.sizes[0] - networks.actor.sizes[-1] // 2
        self._features, self._actions, self._rows = slice(width), slice(width, None), rows
        self._values, self._slope = self._critics.outputs[..., 0], self._critics.slope[..., 0]

    def of_critics(self, batch: Batch, noise: Tensor, temperature: Tensor) -> CriticTerms:
        critics, log_density = self._critics, self._draw(batch.next_features, noise, self._targets)
        target = self._target(batch, torch.from_numpy(self._values), log_density, temperature)
        critics.inputs[:, self._features] = batch.features.numpy()[:, self._networks.critic_inputs]
        critics.inputs[:, self._actions] = batch.actions.numpy()
        critics.forward()
        errors = self._values - target.numpy()
        np.divide(errors, self._rows, out=self._slope)
        critics.backward(learn=True)
        slope = critics.slope_at(self._features).sum(dim=0) if self._slopes else None
        return CriticTerms(torch.from_numpy(self._values.copy()), torch.from_numpy(errors), slope)

    def of_actor(self, features: Tensor, noise: Tensor, temperature: Tensor) -> ActorTerms:
        actor, critics = self._actor, self._critics
        log_density = self._draw(features, noise, critics)
        first_is_lower = self._values[0] <= self._values[1]
        self._slope[0], self._slope[1] = first_is_lower, ~first_is_lower
        self._slope /= -self._rows
        critics.backward(learn=False)
        kernels.undraw(
            actor.outputs[0],
            noise.numpy(),
            LOG_STD_RANGE,
            critics.inputs,
            critics.slope_at(self._actions).numpy(),
            temperature.item() / self._rows,
            actor.slope[0],
        )
        actor.backward(learn=True)
        slope = actor.slope_at(slice(None))[0] if self._slopes else None
        return ActorTerms(torch.from_numpy(self._values.copy()), log_density, slope)

    def _draw(self, features: Tensor, noise: Tensor, critics: _Pass) -> Tensor:
        """Draw actions, and run `critics` on them. Gives their log density."""
        actor, given, log_density = self._actor, features.numpy(), np.empty(self._rows, np.float32)
        actor.inputs[:] = given[:, self._networks.actor_inputs]
        actor.forward()
        critics.inputs[:, self._features] = given[:, self._networks.critic_inputs]
        kernels.draw(actor.outputs[0], noise.numpy(), LOG_STD_RANGE, critics.inputs, log_density)
        critics.forward()
        return torch.from_numpy(log_density)
