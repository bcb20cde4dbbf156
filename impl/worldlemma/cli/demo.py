"""`worldlemma demo`."""

from __future__ import annotations

from pathlib import Path

from worldlemma.cli._terminal import Device
from worldlemma.cli.audit import Out, audit
from worldlemma.cli.calibrate import Overwrite

RUN = Path(__file__).parents[1] / "demo" / "crafter"
_HELD_OUT = 3


def demo(
    out: Out = Path("worldlemma-demo"), device: Device = None, overwrite: Overwrite = False
) -> None:
    """Audit the small Crafter agent that comes with worldlemma.

    The bound is calibrated on all but the last three checkpoints, which are held out.
    """
    from worldlemma.runs import open_run

    steps = [checkpoint.step for checkpoint in open_run(RUN).checkpoints]
    window = f"{steps[0]}:{steps[-1 - _HELD_OUT]}"
    audit([RUN], out, window=window, device=device, overwrite=overwrite)
