"""The gate: an experiment starts only if the properties have passed for what it will run.

A pass belongs to one source (the two imported packages and the suite), one set of library
versions and one device. The suite records its own passes, from `properties/conftest.py`, so a
full run counts whoever started it.
"""

from __future__ import annotations

import hashlib
import json
import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from worldlemma._core.errors import InputError, import_extra
from worldlemma._core.storage import explain_write_errors, read_json, write_file, write_json

if TYPE_CHECKING:
    import torch

__all__ = ["GateError", "require_properties"]

FORMAT = 1
SUITE = "properties/mathematics"
"""The properties that an experiment waits for. The product's other tests are not among them."""
INSIDE_SUITE = "WORLDLEMMA_INSIDE_PROPERTIES"
"""Set while the suite runs, so that an experiment under test does not start the suite again."""

_LIBRARIES = (
    *("ale-py", "crafter", "gymnasium", "hypothesis", "numba", "numpy", "pot", "pybullet"),
    *("pybullet-envs-gymnasium", "safetensors", "scipy", "stable-baselines3", "sympy", "torch"),
)
_MOST_WORKERS = 8
_OVERRIDE = "or pass --skip-properties, which the results will record"


class GateError(InputError):
    """The properties failed, or cannot be run here."""


def require_properties(
    device: str | torch.device | None = None, *, override: bool = False
) -> dict[str, Any]:
    """Make sure that the properties have passed here, running them if they have not.

    Args:
        device: Where the experiment will compute. By default CUDA when present.
        override: Go ahead without a pass.

    Returns:
        The record to store with the results, as plain JSON data. Its `status` is "passed",
        "overridden", or "inside-tests" when the suite itself is the caller.

    Raises:
        GateError: If the properties fail, or there is no checkout to find them in.
    """
    name, gpu = describe_device(device)
    checkout = _find_checkout()
    setting = Setting.current(checkout)
    if override or os.environ.get(INSIDE_SUITE):
        return setting.record("overridden" if override else "inside-tests", name)
    if checkout is None:
        raise GateError(
            "Experiments start only after the properties have passed, and those are in the "
            f"worldlemma checkout. Run from there, set WORLDLEMMA_CHECKOUT to it, {_OVERRIDE}."
        )
    ledger = Ledger(checkout, setting)
    return ledger.find_pass(name) or _earn_pass(ledger, name, gpu)


@dataclass(frozen=True)
class Setting:
    """The source and the library versions that a pass belongs to."""

    source: str
    libraries: dict[str, str]

    @classmethod
    def current(cls, checkout: Path | None) -> Setting:
        """Of the packages that are imported, which need not be the checkout's, and its suite."""
        roots = [_package_folder("worldlemma"), _package_folder("worldlemma_spec")]
        if checkout is not None:
            roots += [checkout / name for name in ("properties", "conftest.py", "pyproject.toml")]
            roots += sorted(checkout.glob("experiments/bounds/*.py"))  # properties import these
        versions = {name: version for name in _LIBRARIES if (version := _version(name))}
        return cls(_hash_files(roots), {"python": platform.python_version(), **versions})

    def record(self, status: str, device: str) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "status": status,
            "source": self.source,
            "libraries": self.libraries,
            "device": device,
            "passed_at": None,
            "tests": None,
        }


@dataclass(frozen=True)
class Ledger:
    """The passes on record for one setting: a file for each device."""

    checkout: Path
    setting: Setting

    @property
    def folder(self) -> Path:
        """Inside the checkout, where tox and every cluster node see it, if that is writable."""
        if os.access(self.checkout, os.W_OK):
            return self.checkout / ".gate"
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "worldlemma/gate"

    def path(self, device: str, suffix: str) -> Path:
        return self.folder / f"{self._key}-{_short_hash(device)}{suffix}"

    def find_pass(self, device: str) -> dict[str, Any] | None:
        """The record of a pass. A damaged record is no pass."""
        try:
            record = read_json(self.path(device, ".json"), newest_format=FORMAT)
        except InputError:
            return None
        wanted = self.setting.record("passed", device)
        same = all(record.get(key) == value for key, value in wanted.items() if value)
        return record if same else None

    def add_pass(self, device: str, *, passed: int, skipped: int) -> None:
        self.create_folder()
        record = self.setting.record("passed", device)
        record["passed_at"] = datetime.now(UTC).isoformat(timespec="seconds")
        record["tests"] = {"passed": passed, "skipped": skipped}
        write_json(self.path(device, ".json"), record)

    def revoke(self) -> None:
        """Forget the passes: a property has since failed for this very setting."""
        with explain_write_errors(self.folder):
            for record in self.folder.glob(f"{self._key}-*.json"):
                record.unlink(missing_ok=True)

    def create_folder(self) -> None:
        if not (self.folder / ".gitignore").exists():
            write_file(self.folder / ".gitignore", "*\n")

    @property
    def _key(self) -> str:
        return _short_hash(json.dumps([self.setting.source, self.setting.libraries]))


def describe_device(device: str | torch.device | None) -> tuple[str, int | None]:
    """The name that a pass is filed under, such as "cuda: NVIDIA H100", and the GPU's index."""
    if device == "cpu":
        return "cpu", None
    import torch

    from worldlemma._core.devices import resolve_device

    resolved = resolve_device(device)
    if resolved.type == "cpu":
        return "cpu", None
    return f"cuda: {torch.cuda.get_device_name(resolved)}", resolved.index or 0


def usable_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _earn_pass(ledger: Ledger, device: str, gpu: int | None) -> dict[str, Any]:
    """Run the suite. Jobs that start together take turns, and share the first one's result."""
    import_extra("pytest", extra="test")
    ledger.create_folder()
    failure_log = ledger.path(device, ".log")
    earlier_failure = _identity(failure_log)
    print(f"The properties have not passed for this source on {device} yet.", file=sys.stderr)
    with explain_write_errors(ledger.folder), FileLock(ledger.path(device, ".lock")):
        if record := ledger.find_pass(device):
            return record
        if _identity(failure_log) == earlier_failure:
            status, output = _run_suite(ledger.checkout, gpu)
            if record := ledger.find_pass(device):
                return record
            if status == 0:
                raise GateError(
                    f"The properties ran, but not as a full pass on {device} of the source that "
                    "this experiment started with. If a file changed meanwhile, run again."
                )
            write_file(failure_log, output)
    raise GateError(f"The properties failed: see {failure_log}. Fix the cause, {_OVERRIDE}.")


def _run_suite(checkout: Path, gpu: int | None) -> tuple[int, str]:
    """Run pytest, echoing it to stderr. Returns its exit status and output."""
    command = [sys.executable, "-m", "pytest", SUITE, "-q", "-x", "-p", "no:cacheprovider"]
    if find_spec("xdist") and (cores := usable_cores()) > 1:
        command += ["-n", str(min(cores, _MOST_WORKERS)), "--dist", "worksteal"]
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")}
    environment[INSIDE_SUITE] = "1"
    if gpu is None:
        command += ["-m", "not gpu"]
    else:  # the suite tests the first GPU that it sees
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
    lines = []
    with subprocess.Popen(
        command,
        cwd=checkout,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as suite:
        for line in suite.stdout or ():
            print(line, end="", file=sys.stderr)
            lines.append(line)
    return suite.returncode, "".join(lines)


def _find_checkout() -> Path | None:
    """The one that is named, else the one that this file is in, else the working directory."""
    if named := os.environ.get("WORLDLEMMA_CHECKOUT"):
        if not _is_checkout(Path(named)):
            raise GateError(f"WORLDLEMMA_CHECKOUT is {named}, which is no worldlemma checkout.")
        return Path(named).resolve()
    candidates = (_package_folder("worldlemma").parent.parent, Path.cwd())
    return next((folder for folder in candidates if _is_checkout(folder)), None)


def _is_checkout(folder: Path) -> bool:
    marks = ("properties/conftest.py", "impl/worldlemma/gate.py")
    return all((folder / mark).is_file() for mark in marks)


def _package_folder(name: str) -> Path:
    """Where a package would be imported from, without importing it."""
    found = find_spec(name)
    if found is None or found.origin is None:
        raise GateError(f"The package {name} is missing. Install worldlemma again.")
    return Path(found.origin).resolve().parent


def _hash_files(roots: list[Path]) -> str:
    """SHA-256 of the names and contents under `roots`, leaving out caches and hidden files."""
    digest = hashlib.sha256()
    for root in roots:
        for path in sorted(root.rglob("*")) if root.is_dir() else [root]:
            name = path.relative_to(root.parent)
            ignored = any(part.startswith(".") or part == "__pycache__" for part in name.parts)
            if path.is_file() and not ignored:
                digest.update(name.as_posix().encode() + b"\0")
                digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _version(library: str) -> str | None:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return None


def _short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _identity(path: Path) -> tuple[int, int] | None:
    """Changes whenever the file is replaced."""
    return (path.stat().st_ino, path.stat().st_mtime_ns) if path.exists() else None
