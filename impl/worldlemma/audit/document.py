"""One run's part of audit.json."""

from __future__ import annotations

import dataclasses
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from worldlemma import __version__
from worldlemma.audit.calibration import calibrate_checkpoints
from worldlemma.audit.checkpoint import Bench
from worldlemma.audit.findings import diagnose, verdict
from worldlemma.audit.identity import Identity
from worldlemma.audit.options import Options
from worldlemma.audit.report.outputs import FORMAT
from worldlemma.audit.returns import add_return, default_reach
from worldlemma.protocols import Run


def assemble(
    run: Run,
    name: str,
    rows: list[dict[str, Any]],
    unreadable: list[tuple[Path, str]],
    last_notes: list[str],
    origin: dict[str, Any],
    options: Options,
) -> dict[str, Any]:
    """The document of some measured rows, which gain their returns and give up their notes."""
    returns = run.returns if run.returns is not None and len(run.returns.steps) else None
    reach = options.return_window
    if reach is None and returns is not None:
        reach = default_reach([row["step"] for row in rows], returns)
    notes, picture = list(run.notes), None
    for row in rows:
        add_return(row, returns, reach)
        notes += row.pop("notes")
        if drawn := row.pop("lee_picture"):
            picture = {"step": row["step"], **drawn}
    findings = diagnose(rows, nulls=options.latent == "embedding")
    return {
        "format": FORMAT,
        "name": name,
        "verdict": verdict(rows, findings),
        "findings": [dataclasses.asdict(finding) for finding in findings],
        "checkpoints": rows,
        **calibrate_checkpoints(rows, window=options.window, seed=options.seed),
        "lee_picture": picture,
        "notes": list(dict.fromkeys(notes + last_notes)),
        "provenance": {"returns": returns and {"source": returns.source, "window": reach}} | origin,
        "unreadable": [{"path": str(path), "reason": reason} for path, reason in unreadable],
    }


def provenance(
    run: Run, bench: Bench, options: Options, identity: Identity, saved: Path | None
) -> dict[str, Any]:
    """What was measured, on which frames and how. `saved` is the frames' file."""
    return {
        "version": __version__,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(run.path),
        "trainer": run.trainer,
        "task": run.task,
        **dataclasses.asdict(bench.method),
        "device": str(bench.device),
        "libraries": {name: version(name) for name in ("torch", "numpy", "scipy")},
        "frames": {
            "count": len(bench.frames.observations),
            "sha256": bench.frames.sha256,
            "source": "the run's replay" if options.frames is None else str(options.frames),
            "key": options.frames_key,
            "channels": options.frames_channels,
            "file": saved and saved.name,
        },
        "inputs": identity.inputs,
        "options": identity.options,
    }
