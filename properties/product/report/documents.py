"""Made-up audit.json documents, to render without auditing anything."""

import base64
import io
from dataclasses import asdict

import numpy as np
from matplotlib.image import imsave

from worldlemma._core.storage import strict_json
from worldlemma.audit.calibration import calibrate_checkpoints
from worldlemma.audit.measures.paper import CORRECTED_CHANNELS, PAPER_METRICS, PRINTED_CHANNELS

CHANNELS = PRINTED_CHANNELS + CORRECTED_CHANNELS
NO_DECODER = "The model has no decoder."


def checkpoints(count, metrics, seed):
    generator = np.random.default_rng(seed)
    progress = np.linspace(0, 1, count)
    columns = {"return": 1 + 6 * np.sqrt(progress) + generator.normal(0, 0.5, count)}
    for name in metrics:
        drift = -generator.uniform(0.2, 1) * progress + generator.normal(0, 0.1, count)
        columns[name] = 10 ** generator.uniform(-3, 4) * np.exp(drift)
    return [
        {"step": 50_000 * (index + 1), "episodes": 12}
        | {name: values[index] for name, values in columns.items()}
        | {"intervals": {name: columns[name][index] * np.array([0.95, 1.05]) for name in metrics}}
        | {"reconstruction_mse": None, "unmeasured": {"reconstruction_mse": NO_DECODER}}
        for index in range(count)
    ]


def picture(step):
    generator = np.random.default_rng(0)
    frame = io.BytesIO()
    imsave(frame, generator.random((8, 8, 3)), format="png")
    return {
        "step": step,
        "frames": [base64.b64encode(frame.getvalue()).decode()] * 3,
        "points": generator.normal(size=(30, 2)),
        "displacements": generator.normal(0.3, 0.1, size=(30, 2)),
        "mean_cosine": 0.58,
    }


def finding(step, kind="collapse"):
    return {
        "step": step,
        "kind": kind,
        "message": "The latents spread over far fewer directions than before.",
        "evidence": [f"Effective rank fell from 41 to 3 by step {step}."],
        "remedy": "Go back to the last healthy checkpoint and lower the learning rate.",
    }


def document(count=12, *, name="crafter-seed0", metrics=CHANNELS, window=None, seed=0, **changes):
    """A run. Each of `changes` sets a metric or the return at every checkpoint."""
    rows = checkpoints(count, [metric for metric in metrics if metric in PAPER_METRICS], seed)
    for row in rows:
        row |= changes
        row["intervals"] = {
            metric: ends
            for metric, ends in row["intervals"].items()
            if metric not in changes and row[metric] is not None
        }
    return strict_json(
        {
            "format": 1,
            "name": name,
            "provenance": {"trainer": "made up", "frames": {"count": 64}, "inputs": name},
            "notes": [],
            "unreadable": [],
            "checkpoints": rows,
            **strict_json(asdict(calibrate_checkpoints(*columns(rows), window=window))),
            "lee_picture": picture(rows[-1]["step"]),
            "findings": [finding(row["step"]) for row in rows[-2:]],
            "verdict": "One kind of fault was found: collapse.",
        }
    )


def columns(rows):
    steps, earned = ([row[key] for row in rows] for key in ("step", "return"))
    measures = {key: [row.get(key) for row in rows] for key in PAPER_METRICS}
    return steps, earned, measures
