"""The report's film strips: real, reconstructed and imagined observations, side by side."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldlemma.audit.measures.examination import Examination
from worldlemma.audit.measures.png import as_png
from worldlemma.audit.measures.sample import WARM_UP, inputs_of

_SEEN, _IMAGINED_FRAMES, _IMAGINED_VECTORS = 2, 8, 16
_STRIPS, _COLUMNS = 2, 6


def film(examination: Examination) -> dict[str, Any] | None:
    """The newest clips that lie within one episode. The agent sees `seen` steps of each.

    Images come as PNG strips in base64, and vectors as (T, columns) for the most varied columns.
    """
    sample, states, agent = examination.sample(), examination.states(), examination.checked()
    clips, shape = sample.clips, tuple(sample.mean_input.shape)
    images = len(shape) == 3
    imagined = _IMAGINED_FRAMES if images else _IMAGINED_VECTORS
    steps = slice(WARM_UP, min(WARM_UP + _SEEN + imagined, clips.is_first.shape[1]))
    whole = np.flatnonzero(~clips.is_first[:, 1 : steps.stop].any(1))
    if not whole.size or steps.stop <= WARM_UP + _SEEN:
        return None
    chosen = np.unique(whole[[-1, len(whole) * 3 // 4][: _STRIPS if images else 1]]).tolist()
    filtered = states[chosen, steps]
    dreamt = list(filtered[:, :_SEEN].unbind(1))
    for step in range(WARM_UP + _SEEN, steps.stop):
        action = torch.tensor(clips.actions[chosen, step]).to(states)
        dreamt.append(agent.imagine(dreamt[-1], action, examination.method.seed + step))
    rows = {"real": inputs_of(clips, chosen, steps)}
    for name, shown in (("reconstructed", filtered), ("imagined", torch.stack(dreamt, 1))):
        rows[name] = agent.decode(shown.flatten(0, 1), shape).cpu().unflatten(0, shown.shape[:2])
    if images:
        strips = [
            {name: as_strip(row[n]) for name, row in rows.items()} for n in range(len(chosen))
        ]
        return {"seen": _SEEN, "steps": filtered.shape[1], "strips": strips}
    variety = rows["real"][0].var(0).masked_fill(rows["imagined"][0, 0].isnan(), -1)
    columns = sorted(
        c for c in variety.argsort(descending=True)[:_COLUMNS].tolist() if variety[c] >= 0
    )
    names = column_names(examination, shape[0])
    return {
        "seen": _SEEN,
        "columns": [names[c] for c in columns],
        "curves": {name: row[0][:, columns].tolist() for name, row in rows.items()},
    }


def column_names(examination: Examination, count: int) -> list[str]:
    """Of the entries of an observation that is a vector."""
    names = [f"{key}[{i}]" for key, width in examination.traits.input_keys for i in range(width)]
    return names if len(names) == count else [f"Column {c}" for c in range(count)]


def as_strip(frames: Tensor) -> str:
    """Frames (T, C, H, W) in a row. Shown are the first three channels, or else the last."""
    channels = frames.shape[1]
    shown = frames[:, :3] if channels % 3 == 0 else frames[:, -1:].expand(-1, 3, -1, -1)
    spaced = torch.nn.functional.pad(shown.nan_to_num().clamp(0, 1), (0, 1), value=1.0)
    return as_png(spaced.permute(1, 2, 0, 3).flatten(2))
