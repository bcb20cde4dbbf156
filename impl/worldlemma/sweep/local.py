"""Running jobs on this machine. Each has its own process, so a crash takes no other with it."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from worldlemma._core.storage import explain_write_errors
from worldlemma.sweep.records import log_path

_POLL_SECONDS = 2.0


def run_locally(
    out: Path, names: Sequence[str], workers: int, watch: Callable[[], None]
) -> dict[str, str]:
    """Run the jobs, calling `watch` now and then. Returns how each one's process ended.

    Every job reads from one pipe, and exits when it closes. So however this process ends, none
    is left behind.
    """
    lifeline, held = os.pipe()
    pool = ThreadPoolExecutor(workers)
    try:
        futures = {name: pool.submit(_run, out, name, lifeline) for name in names}
        while wait(futures.values(), timeout=_POLL_SECONDS).not_done:
            watch()
        return {name: future.result() for name, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        os.close(held)
        pool.shutdown()
        os.close(lifeline)


def _run(out: Path, name: str, lifeline: int) -> str:
    command = [sys.executable, "-u", "-m", "worldlemma.sweep.worker", str(out), name]
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    path = log_path(out, name)
    with explain_write_errors(path), path.open("ab") as log:
        status = subprocess.call(command, stdin=lifeline, stdout=log, stderr=log, env=environment)
    ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
    return f"Its process {ending}."
