"""The recurrent state-space model's equations, for each layout that the trainers use."""

from dataclasses import replace

import pytest
import torch
from scipy import stats
from torch.nn.functional import layer_norm, linear, silu

from worldlemma.dreamer.architecture import Architecture, Gaussian, Recurrence, Stack, Style
from worldlemma.dreamer.rssm import RSSM, State, sample_one_hot

B, A, H, E = 5, 3, 6, 7
close = torch.testing.assert_close
DENSE = Architecture(
    actions=A,
    recurrence=Recurrence(H, 4, action_clip=0.8),
    groups=2,
    classes=4,
    prior=Stack((5,)),
    posterior=Stack((5,)),
    unimix=0.2,
    vector=1,
    vector_encoder=Stack((E,)),
)
BLOCKS = replace(
    DENSE,
    recurrence=Recurrence(H, 4, Style(bias=True), blocks=2, block_layers=2, learned_start=False),
    absolute=True,
)
GAUSSIAN = replace(DENSE, groups=8, classes=1, gaussian=Gaussian(squash="softplus", floor=0.1))


def luck():
    return torch.Generator().manual_seed(1)


def random_case(architecture):
    rssm, generator = RSSM(architecture), torch.Generator().manual_seed(0)
    for weight in rssm.parameters():
        weight.data = torch.randn(weight.shape, generator=generator)
    deter, stoch, action, embedding = (torch.randn(B, n, generator=generator) for n in (H, 8, A, E))
    return rssm, State(deter, stoch), action.requires_grad_(), embedding


def normed(unit, x):
    return layer_norm(x, x.shape[-1:], unit.norm.scale, unit.norm.shift, 1e-3)


def by_blocks(layer, *inputs):
    return [x @ w + b for x, w, b in zip(inputs, layer.weight, layer.bias.chunk(2), strict=True)]


def gru(gates, deter):
    reset, candidate, update = gates.chunk(3, 1)
    update = torch.sigmoid(update - 1)
    return update * torch.tanh(torch.sigmoid(reset) * candidate) + (1 - update) * deter


def advanced(rssm, state, action):
    cell = rssm.cell
    if not rssm.architecture.recurrence.blocks:
        action = action / (action.detach().abs() / 0.8).clamp(min=1)
        message = silu(
            normed(cell.input, linear(torch.cat([state.stoch, action], 1), cell.input.layer.weight))
        )
        return gru(
            normed(
                cell.gates, linear(torch.cat([state.deter, message], 1), cell.gates.layer.weight)
            ),
            state.deter,
        )
    messages = [unit(x) for unit, x in zip(cell.inputs, (*state, action), strict=True)]
    halves = [torch.cat([half, *messages], 1) for half in state.deter.chunk(2, 1)]
    for unit in cell.units:
        halves = silu(normed(unit, torch.cat(by_blocks(unit.layer, *halves), 1))).chunk(2, 1)
    assert len(cell.units) == 2
    return torch.cat(list(map(gru, by_blocks(cell.gates, *halves), state.deter.chunk(2, 1))), 1)


def belief(rssm, outputs):
    """The belief, its mean, and a draw with the gradient that training gives it."""
    if rssm.architecture.gaussian:
        mean, deviation = outputs[:, :8], torch.nn.functional.softplus(outputs[:, 8:]) + 0.1
        noise = torch.tensor(stats.norm.ppf(torch.rand(mean.shape, generator=luck()))).float()
        return torch.stack([mean, deviation], 2), mean, mean + deviation * noise
    chances = 0.8 * outputs.view(-1, 2, 4).softmax(2) + 0.2 / 4
    levels = torch.rand(len(chances), 2, 1, generator=luck())
    drawn = torch.eye(4)[torch.searchsorted(chances.cumsum(2), levels)[..., 0]]
    return chances, chances.flatten(1), (drawn + chances - chances.detach()).flatten(1)


@pytest.mark.parametrize(
    "architecture", [DENSE, BLOCKS, GAUSSIAN], ids=["dense", "blocks", "normal"]
)
def test_a_step_is_a_gated_update_and_then_a_draw(architecture):
    rssm, state, action, embedding = random_case(architecture)
    start = State(torch.zeros(1, H), torch.zeros(1, 8))
    if architecture.recurrence.learned_start:
        prior, mean, _ = belief(rssm, rssm.prior_net(rssm.start.tanh()[None]))
        likeliest = mean if architecture.gaussian else torch.eye(4)[prior.argmax(2)].flatten(1)
        start = State(rssm.start.tanh()[None], likeliest)
        assert not RSSM(architecture).start.any()
    close(rssm.initial(B).features, torch.cat(start, 1).expand(B, -1))

    first = torch.tensor([0.0, 1, 0, 0, 1])[:, None]
    reset = State(*(first * new + (1 - first) * old for new, old in zip(start, state, strict=True)))
    deter = advanced(rssm, reset, action * (1 - first))
    seen = embedding if architecture.absolute else torch.cat([deter, embedding], 1)
    posterior, mean, drawn = belief(rssm, rssm.posterior_net(seen))
    observed, found = rssm.observe(state, action, embedding, first[:, 0], luck())
    close((found, rssm.mean(found)), (posterior, mean), rtol=1e-4, atol=1e-5)
    law = rssm.distribution(found)
    close(torch.stack([law.loc, law.scale], 2) if architecture.gaussian else law.probs, found)
    assert rssm.distribution(found * torch.nan).entropy().isnan().all()

    ahead = advanced(rssm, state, action)
    imagined = ahead, belief(rssm, rssm.prior_net(ahead))[2]
    for step, due in ((observed, (deter, drawn)), (rssm.imagine(state, action, luck()), imagined)):
        pair = step.features, torch.cat(due, 1)
        close(*pair, rtol=1e-4, atol=1e-5)
        close(*(torch.autograd.grad(x.sin().sum(), action) for x in pair), rtol=1e-3, atol=1e-4)


def test_a_draw_never_falls_on_a_class_without_mass_or_at_infinity():
    rssm, *_ = random_case(DENSE)
    assert rssm.quantile(torch.tensor([[0, 0.5, 0.5, 0]] * 2), torch.tensor([0, 0.5])).tolist() == [
        *(0, 1, 0, 0),
        *(0, 0, 1, 0),
    ]
    ends = RSSM(GAUSSIAN).quantile(torch.tensor([[0.0, 1]] * 2), torch.tensor([0, 1 - 2**-24]))
    assert ends.tolist() == pytest.approx(stats.norm.ppf([2**-24, 1 - 2**-24]), rel=1e-5)
    shares = sample_one_hot(torch.tensor([0.1, 0.6, 0.3]).expand(4000, 3), luck()).mean(0)
    assert shares.tolist() == pytest.approx([0.1, 0.6, 0.3], abs=0.03)  # four sigma
