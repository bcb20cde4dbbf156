"""Measuring one checkpoint's model on a run's frame set."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.borrow import borrowed, owner
from worldlemma.audit.measures.encoder import ProtocolName, as_columns, as_function, measure
from worldlemma.audit.measures.estimate import Figures, unmeasured
from worldlemma.audit.measures.inputs import Inputs, as_tensor
from worldlemma.audit.measures.layers import inspect_layers
from worldlemma.audit.measures.picture import lee_picture
from worldlemma.audit.measures.prediction import ERRORS, filter_clips
from worldlemma.audit.measures.subject import RowEncoder, Subject
from worldlemma.protocols import SequenceModel

Latent = Literal["embedding", "posterior"]


@dataclass(frozen=True)
class Method:
    """Everything besides the model and the frames that a measurement depends on."""

    protocol: ProtocolName = "fast"
    latent: Latent = "embedding"
    seed: int = 0
    region: tuple[int, int] | None = None


class Bench:
    """Measures one model after another on the same frames, in the same way."""

    def __init__(self, frames: FrameSet, method: Method, device: torch.device) -> None:
        self.frames, self.method, self.device = frames, method, device
        self._inputs = Inputs(as_tensor(frames.observations))

    def measure(self, model: object, progress: Progress = silent) -> dict[str, Any]:
        """The model's row of audit.json, with its `units`, `layers`, `notes` and `lee_picture`."""
        if hasattr(model, "stored_dtype"):  # from `open_run`; any other may expect another scale
            self._inputs.require_pixels()
        method, pair = self.method, torch.arange(2)
        with borrowed(model, self.device, torch.float32):
            errors, encoder = self._prepare(model)
            subject = Subject(encoder, self._inputs, self.device, torch.float32, progress)
            figures, notes = measure(subject, method.protocol, method.seed, region=method.region)
            return as_columns(figures | errors) | {
                "units": subject.latents.shape[1],
                "layers": inspect_layers(lambda: subject(subject.take(pair), pair), owner(model)),
                "notes": notes,
                "lee_picture": lee_picture(subject),
            }

    def _prepare(self, model: object) -> tuple[Figures, RowEncoder]:
        """The prediction errors, and the function whose output is the audited latent."""
        clips, encode = self.frames.clips, as_function(model)
        try:
            if not isinstance(model, SequenceModel):
                raise InputError("The model has no dynamics: it lacks trace and posterior.")
            if clips is None:
                raise InputError("The frames came without the actions between them.")
            filtered = filter_clips(model, clips, self.device)
        except InputError as error:
            if self.method.latent == "posterior":
                raise InputError(f"{error} Use --latent embedding.") from error
            return unmeasured(str(error), *ERRORS), lambda x, _rows: encode(x)

        def posterior(x: Tensor, rows: Tensor) -> Tensor:
            return model.posterior(x, filtered.context[rows])

        if self.method.latent == "posterior":
            return filtered.figures, posterior
        return filtered.figures, lambda x, _rows: encode(x)
