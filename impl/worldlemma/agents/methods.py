"""The table of control methods. Each is a front end, which makes features, and a learner."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch

from worldlemma.agents.baselines import dbc, dmbp, frames, recurrent
from worldlemma.agents.causal import CausalFrontEnd
from worldlemma.agents.front_end import FrontEnd
from worldlemma.agents.sac import SAC

if TYPE_CHECKING:
    from worldlemma.agents.settings import TrainConfig


class Method(NamedTuple):
    """How to assemble an agent. Each part is given the size of its input and of an action."""

    title: str
    """`TrainConfig.title` adds "corrected" or "as printed"."""
    front_end: Callable[[int, int, TrainConfig, torch.device], FrontEnd]
    learner: type[SAC] = SAC
    needs_noise: bool = False
    """Whether it is told the noise level, which must then be positive."""
    trains_clean: bool = False
    """Whether it is trained without noise or faults, and meets them only when it is evaluated."""


METHODS = {
    "csr-adm": Method("CSR-ADM", CausalFrontEnd),
    "csr-adm-paper": Method("CSR-ADM", CausalFrontEnd),
    "no-bisimulation": Method("CSR-ADM without selection or bisimulation", CausalFrontEnd),
    "reward-denoising": Method("CSR-ADM's reward denoising alone", CausalFrontEnd),
    "observation-denoising": Method("CSR-ADM's observation denoising alone", CausalFrontEnd),
    "memory": Method("CSR-ADM's memory alone", CausalFrontEnd),
    "raw": Method("SAC on raw observations", frames.raw),
    "stack": Method("SAC on stacked frames", frames.stacked),
    "dbc": Method("DBC", dbc.front_end, dbc.DBC),
    "dmbp": Method("DMBP (online adaptation)", dmbp.DMBP, needs_noise=True),
    "dmbp-clean": Method(
        "DMBP (as published: trained on clean states)",
        dmbp.CleanDMBP,
        needs_noise=True,
        trains_clean=True,
    ),
    "recurrent": Method("Recurrent SAC", recurrent.Memories, recurrent.RecurrentSAC),
}
