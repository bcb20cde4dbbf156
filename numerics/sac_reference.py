"""The spec's judgement of a learner's own targets, for the tests and benchmarks of SAC."""

import numpy as np
import torch

from properties.mathematics.agents import textbook
from worldlemma_spec.contracts import sac_target


def assert_regresses_on_the_specs_target(sac, batch):
    """What the critics' loss was taken against is `sac_target`'s reference, on these networks."""
    noise = torch.randn(batch.actions.shape, generator=torch.Generator().manual_seed(0))
    temperature = sac.log_temperature.exp()
    terms = sac.gradients.of_critics(batch, noise.to(temperature.device), temperature)

    _, _, rewards, following, continues = (column.cpu().double() for column in batch)
    actor, targets = ([x.cpu() for x in textbook.leaves(each)] for each in (sac.actor, sac.targets))
    with torch.no_grad():
        actions, log_density = textbook.draw(actor, following, noise)
        next_q = textbook.apply(targets, following, actions, normalised=sac.settings.layer_norm)
    if sac.settings.bootstrap == "mean":  # as two critics that agree on it
        next_q = next_q.mean(dim=0).expand_as(next_q)
    ended = continues.numpy() == 0
    arrays = rewards.numpy(), next_q[..., 0].numpy(), log_density.numpy()
    case = sac_target.Batch(*arrays, ended, np.zeros_like(ended))
    wanted = sac_target.target(case, gamma=sac.settings.discount, alpha=temperature.item())
    for found in (terms.values - terms.errors).cpu():
        textbook.close(found, wanted)
