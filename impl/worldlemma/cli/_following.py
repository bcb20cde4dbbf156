"""`worldlemma watch --audit`: keeping checkpoints in one thread, and auditing them in another."""

from __future__ import annotations

import threading
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from worldlemma._core.devices import resolve_device
from worldlemma._core.errors import InputError
from worldlemma.audit.findings.catalogue import parse_kinds
from worldlemma.audit.following import Follower
from worldlemma.audit.options import Options
from worldlemma.audit.playing.environment import Environment
from worldlemma.audit.playing.observations import Misfit
from worldlemma.audit.report.outputs import OtherResultError, guard_results, read_documents
from worldlemma.cli._auditing import fail_with
from worldlemma.protocols import Run
from worldlemma.runs.formats.limits import reading
from worldlemma.runs.trainer import files, stamp
from worldlemma.runs.trainers import detect

_RETRY_SECONDS = 60
"""A trainer may write its replay, or finish its save, some time after the weights."""


class Vigil:
    """Audits the run in `folder`, which `opener` opens, into `out`.

    Raises:
        InputError: At once, for what waiting cannot mend.
    """

    def __init__(
        self,
        folder: Path,
        opener: Callable[[], Run],
        out: Path,
        options: Options,
        fail_on: list[str],
        patience: int,
    ) -> None:
        self._folder, self._opener, self._out = folder, opener, out
        self._fatal, self._patience = parse_kinds(fail_on), patience
        resolve_device(options.device)
        with _never_replacing(out):
            guard_results(out, list(read_documents(out)))
        if options.env is not None:
            Environment.of(options.env, options.env_options).make().close()
        self._follower = Follower(out, options)

    def audit(self) -> None:
        """Bring the report up to date."""
        with _never_replacing(self._out):
            for text in self._follower.update(self._opener()):
                print(text, flush=True)

    def end_on_a_fault(self) -> None:
        """End the command, if the newest checkpoints have a finding that `--fail-on` names."""
        if found := self._follower.persisting(self._fatal, self._patience):
            raise fail_with(f"found {', '.join(found)}")

    def keep(self, look: Callable[[], bool], interval: float) -> None:
        """Until interrupted. An audit can take longer than a checkpoint lasts, so `look` has a
        thread of its own."""
        stopped = threading.Event()

        def keep_looking(again: bool) -> None:
            while again and not stopped.wait(interval):
                again = look()

        with ThreadPoolExecutor(1) as thread:
            keeping = thread.submit(keep_looking, look())
            print(f"The report will be kept current at {self._out / 'report.html'}.", flush=True)
            if found := self._follower.persisting(self._fatal, self._patience):
                print(
                    f"The last audit found {', '.join(found)}. The next checkpoint decides.",
                    flush=True,
                )
            try:
                self._audit_changes(lambda: keeping.done() and keeping.result(), interval)
            finally:
                stopped.set()

    def _audit_changes(self, raise_any_failure: Callable[[], object], interval: float) -> None:
        """A checkpoint that an earlier watcher judged ends nothing: the run may be mended since."""
        audited: object = []
        said, judged, retry, wait = set[str](), self._follower.newest, float("inf"), _RETRY_SECONDS
        while True:
            raise_any_failure()
            if (saves := self._saves()) and (saves != audited or time.monotonic() > retry):
                wait = 2 * wait if saves == audited else _RETRY_SECONDS
                audited, retry = saves, float("inf")
                try:
                    self.audit()
                except (Misfit, OtherResultError, BrokenPipeError):
                    raise
                except InputError as error:
                    retry = time.monotonic() + _RETRY_SECONDS
                    if str(error) not in said:
                        said.add(str(error))
                        print(f"Not audited yet. {error}", flush=True)
                except Exception:  # such as a lack of memory, which must lose no checkpoint
                    traceback.print_exc()
                    print(
                        "The audit failed, and is tried again at the next checkpoint.", flush=True
                    )
                else:
                    if self._follower.newest != judged:
                        self.end_on_a_fault()
                    if self._follower.behind:
                        retry = time.monotonic() + wait
            time.sleep(interval)

    def _saves(self) -> list[tuple[Path, tuple[int, int]]]:
        """The trainer's checkpoint files as they are now. None is read."""
        with suppress(InputError), reading(self._folder):
            trainer = detect(self._folder, {})
            return [(path, stamp(path)) for path in files(trainer.folder, *trainer.checkpoints)]
        return []


@contextmanager
def _never_replacing(out: Path) -> Iterator[None]:
    """A watcher has no --overwrite to suggest."""
    try:
        yield
    except OtherResultError as error:
        raise OtherResultError(
            f"{out} holds a result from other inputs or options. Name another folder with --audit."
        ) from error
