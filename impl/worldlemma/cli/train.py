"""`worldlemma train`."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from worldlemma._core.errors import InputError
from worldlemma.cli._terminal import Device, progress_bar

_METHODS = (
    "csr-adm (corrected; the default) or csr-adm-paper (as printed); the ablations "
    "no-bisimulation, reward-denoising, observation-denoising and memory; the baselines raw, "
    "stack, recurrent, dbc, dmbp (an online adaptation) and dmbp-clean (as published); or "
    "dreamer, the default for discrete actions."
)
_PRESETS = (
    "For SAC: small, locomotion, paper (Tables 3 and 4) or debug. For dreamer: catch, cartpole, "
    "crafter, pong, crafter-paper, pong-paper or debug.  [default: by task]"
)


def train(
    task: Annotated[
        str,
        typer.Argument(
            help="Pendulum, Hopper, Walker or Ant, alone or with -P or -V; LinearGaussian; "
            "Catch, Crafter or Pong; or a Gymnasium id.",
            metavar="TASK",
        ),
    ],
    out: Annotated[Path, typer.Option(help="The run folder: new, empty, or this same run's.")],
    method: Annotated[str | None, typer.Option(help=_METHODS)] = None,
    preset: Annotated[str | None, typer.Option(help=_PRESETS)] = None,
    steps: Annotated[
        str | None, typer.Option(metavar="N", help="Environment steps, such as 16000 or 50k.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(min=0, help="Seed of every random choice.  [default: 0]")
    ] = None,
    noise: Annotated[
        float | None,
        typer.Option(
            help="Standard deviation of the observation and reward noise.  [default: 0.1; "
            "2 in the paper preset]"
        ),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="KEY=VALUE", help="Any other setting, such as sac.hidden=128,128."
        ),
    ] = None,
    device: Device = None,
) -> None:
    """Train an agent: SAC on a noisy control task, or DreamerV3 on one with discrete actions.

    Run the same command again to continue an interrupted run, or with more --steps to lengthen a
    finished one. `worldlemma audit` reads the folder.
    """
    from worldlemma.envs.tasks import CONTROL_TASKS, PIXEL_TASKS

    task = {name.lower(): name for name in CONTROL_TASKS}.get(task.lower(), task)
    options = {"steps": steps, "seed": seed, "noise": noise}
    overrides = [f"{key}={value}" for key, value in options.items() if value is not None]
    overrides += settings or []
    has_frames = task.capitalize().removesuffix("-84") in PIXEL_TASKS
    if has_frames and method not in (None, "dreamer"):
        raise InputError(f"{task} shows frames, which only dreamer reads. Leave out --method.")
    if has_frames or method == "dreamer" or (method is None and _has_discrete_actions(task)):
        if task in CONTROL_TASKS:
            raise InputError(
                f"{task} has continuous actions, and dreamer needs discrete ones. "
                "Leave out --method."
            )
        if noise is not None:
            raise InputError(f"Dreamer adds no noise to {task}. Leave out --noise.")
        _train_dreamer(task.lower() if has_frames else task, out, preset, overrides, device)
    else:
        chosen = [] if method is None else [f"method={method}"]
        _train_sac(task, out, preset, chosen + overrides, device)
    print(f"Run folder: {out} (learning_curve.png, metrics.jsonl, checkpoints)")


def _has_discrete_actions(task: str) -> bool:
    import gymnasium

    if task not in gymnasium.registry and ":" not in task:  # one of ours, or a mistake
        return False
    try:
        with closing(gymnasium.make(task, disable_env_checker=True)) as env:
            return isinstance(env.action_space, gymnasium.spaces.Discrete)
    except (gymnasium.error.Error, ImportError):
        return False  # SAC's trainer says why it cannot be made


def _train_sac(
    task: str, out: Path, preset: str | None, overrides: list[str], device: str | None
) -> None:
    from worldlemma import agents

    config = agents.configure(task, preset, overrides=overrides)
    with progress_bar() as progress:
        last = agents.train(config, out, progress, device=device).evaluations[-1]
    print(f"{config.title} on {config.conditions}, {last.step} steps")
    print(
        f"Clean return over {len(last.returns)} episodes: mean {last.mean:.1f}, "
        f"from {min(last.returns):.1f} to {max(last.returns):.1f}"
    )
    if last.collapse:
        print(last.collapse)


def _train_dreamer(
    task: str, out: Path, preset: str | None, overrides: list[str], device: str | None
) -> None:
    from worldlemma.dreamer import training

    chosen = [] if device is None else [f"device={device}"]
    config = training.configure(task, preset, chosen + overrides)
    with progress_bar() as progress:
        training.train(config, out, progress)
    print(f"DreamerV3 on {config.env}, {config.steps} steps")
