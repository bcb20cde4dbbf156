"""Measuring one checkpoint's model on a run's frame set."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from worldlemma._core.errors import InputError
from worldlemma._core.progress import Progress, silent
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.encoder import ProtocolName, measure_encoder
from worldlemma.audit.measures.encoder.checked import RowEncoder
from worldlemma.audit.measures.encoder.given import as_function
from worldlemma.audit.measures.estimate import Figures, as_columns, unmeasured
from worldlemma.audit.measures.inputs import Inputs, as_tensor
from worldlemma.audit.measures.measuring_mode import measuring_mode, module_behind
from worldlemma.audit.measures.prediction import ERRORS, filter_clips
from worldlemma.protocols import Described, SequenceModel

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
        if isinstance(model, Described) and model.traits.unit_pixels:
            self._inputs.require_pixels()
        with measuring_mode(model, self.device, torch.float32):
            errors, encode = self._prepare(model)
            encoder = measure_encoder(
                encode,
                self._inputs,
                self.device,
                protocol=self.method.protocol,
                seed=self.method.seed,
                region=self.method.region,
                root=module_behind(model),
                progress=progress,
            )
        return as_columns(encoder.figures | errors) | {
            "units": encoder.units,
            "layers": [asdict(layer) for layer in encoder.layers],
            "notes": list(encoder.notes),
            "lee_picture": encoder.picture and asdict(encoder.picture),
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
