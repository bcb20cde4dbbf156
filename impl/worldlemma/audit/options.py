"""The choices that an audit leaves to its user."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict, get_args

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.encoder import ProtocolName, check_protocol, check_seed
from worldlemma.audit.measures.examination import Latent

StrPath = str | os.PathLike[str]


class Keywords(TypedDict, total=False):
    """Those of the `Options` that `audit_run` takes."""

    frames: StrPath | None
    frames_key: str | None
    frames_channels: Literal["first", "last"] | None
    env: str | Callable[..., Any] | None
    env_options: Mapping[str, Any]
    episodes: int
    action_repeat: int | None
    frame_count: int
    protocol: ProtocolName
    latent: Latent
    window: tuple[int, int] | None
    return_window: int | None
    seed: int
    device: str | None
    overwrite: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to audit. `audit_run` and `compare_runs` describe each."""

    frames: StrPath | None = None
    frames_key: str | None = None
    frames_channels: Literal["first", "last"] | None = None
    env: str | Callable[..., Any] | None = None
    env_options: Mapping[str, Any] = field(default_factory=dict)
    episodes: int = 10
    action_repeat: int | None = None
    share: bool | None = None
    at: int | None = None
    frame_count: int = 5000
    protocol: ProtocolName = "fast"
    latent: Latent = "embedding"
    window: tuple[int, int] | None = None
    return_window: int | None = None
    seed: int = 0
    device: str | None = None
    overwrite: bool = False

    def __post_init__(self) -> None:
        check_protocol(self.protocol)
        check_seed(self.seed)
        if self.latent not in get_args(Latent):
            raise InputError(f"Unknown latent {self.latent!r}. Use 'embedding' or 'posterior'.")
        if self.frames is None and (self.frames_key, self.frames_channels) != (None, None):
            raise InputError(
                "--frames-key and --frames-channels describe a file. Name it with --frames."
            )
        if self.env is not None and self.frames is not None:
            raise InputError("--env and --frames each give the experience. Choose one.")
        if self.env is None and (self.env_options or self.action_repeat):
            raise InputError(
                "--env-option and --action-repeat describe an environment. Name it with --env."
            )
        if self.episodes < 2:
            raise InputError(f"A return's interval needs two episodes, not {self.episodes}.")
        if self.action_repeat is not None and self.action_repeat < 1:
            raise InputError(f"The action repeat is {self.action_repeat}. Give 1 or more.")
        if self.frame_count < 2:
            raise InputError(f"An audit needs at least two frames, not {self.frame_count}.")
        if self.return_window is not None and self.return_window < 0:
            raise InputError(f"The return window is {self.return_window}. Give 0 steps or more.")
        if self.window is not None and self.window[0] > self.window[1]:
            raise InputError(f"The window {self.window} ends before it starts. Swap its ends.")

    @property
    def frames_file(self) -> Path | None:
        """The file that `frames` names."""
        return None if self.frames is None else Path(self.frames).expanduser()
