"""The choices that an audit leaves to its user."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from worldlemma._core.errors import InputError
from worldlemma.audit.measures.encoder import ProtocolName, check_protocol, check_seed
from worldlemma.audit.measures.examination import Latent

StrPath = str | os.PathLike[str]


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to audit. `audit_run` describes each."""

    frames: StrPath | None = None
    frames_key: str | None = None
    frames_channels: Literal["first", "last"] | None = None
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
