"""`worldlemma demo`."""

from __future__ import annotations

from pathlib import Path

from worldlemma.cli._terminal import Device
from worldlemma.cli.audit import Out, audit
from worldlemma.cli.calibrate import Overwrite

RUN = Path(__file__).parents[1] / "demo" / "crafter"
PAIR = (RUN.with_name("catch-healthy"), RUN.with_name("catch-failing"))
_HELD_OUT = 3


def demo(
    out: Out = Path("worldlemma-demo"), device: Device = None, overwrite: Overwrite = False
) -> None:
    """Audit the small agents that come with worldlemma.

    The first is a Crafter world model through its training, with the paper's bound calibrated on
    all but its last three checkpoints. Then come two Catch agents, each from one checkpoint: a
    healthy one, and one that fails to learn.
    """
    from worldlemma.runs import open_run

    steps = [checkpoint.step for checkpoint in open_run(RUN).checkpoints]
    window = f"{steps[0]}:{steps[-1 - _HELD_OUT]}"
    audit([RUN], out, window=window, device=device, overwrite=overwrite)
    for run in PAIR:
        print()
        audit([run], out / run.name, device=device, overwrite=overwrite)
