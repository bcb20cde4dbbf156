"""Carrying out one job, in a process of its own: `python -m worldlemma.sweep.worker OUT NAME`."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from worldlemma._core.errors import InputError
from worldlemma._core.settings import config_from_json
from worldlemma.gate import require_properties
from worldlemma.sweep.kinds import KINDS
from worldlemma.sweep.records import read_record, write_record

_SECONDS_BETWEEN_REPORTS = 10.0


def perform(out: Path, name: str) -> bool:
    """Do the job, record how it ended, and say whether it finished.

    The job passes the gate itself. It may start days after the sweep did, on another device.
    """
    record, reported = read_record(out, name), -math.inf

    def report(label: str, done: float, total: float) -> None:
        nonlocal reported
        if time.monotonic() - reported >= _SECONDS_BETWEEN_REPORTS and total:
            reported, record.progress = time.monotonic(), done / total
            write_record(out, name, record)
            print(f"{label}: {record.progress:.0%}", flush=True)

    try:
        gate = require_properties(record.device, override=record.skip_properties)
        record.state, record.gates = "started", record.gates + [gate] * (gate not in record.gates)
        write_record(out, name, record)
        kind = KINDS[record.kind]
        settings = config_from_json(kind.settings, record.settings)
        record.result = kind.perform(settings, out / name, record.device, report)
        record.state, record.progress = "finished", 1.0
    except Exception as error:
        traceback.print_exc()
        explained = isinstance(error, InputError)
        record.state, record.error = "failed", str(error) if explained else repr(error)
    write_record(out, name, record)
    return record.state == "finished"


def _exit_with_parent() -> None:
    """The sweep holds standard input open, so its end means that the sweep has gone."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.exit(0 if perform(Path(sys.argv[1]), sys.argv[2]) else 1)
