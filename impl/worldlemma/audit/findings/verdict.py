"""The diagnosis in a few sentences."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from worldlemma._core.wording import counted, joined, step_text, steps_text
from worldlemma.audit.findings.diagnosis import Diagnosis
from worldlemma.audit.findings.parts import NAMES
from worldlemma.audit.findings.training import Training


def verdict(diagnosis: Diagnosis, training: Training, *, stale: bool = False) -> str:
    """On the newest checkpoint, whose `training` this is, and then on the earlier ones.

    Args:
        stale: Whether there is a newer checkpoint that could not be read.
    """
    lead = f"The newest checkpoint cannot be read, so this is of step {step_text(training.step)}."
    return " ".join([lead] * stale + list(_sentences(diagnosis, training)))


def _sentences(diagnosis: Diagnosis, training: Training) -> Iterator[str]:
    newest = [finding for finding in diagnosis.findings if finding.step == training.step]
    sound = [status.part for status in diagnosis.parts if status.status == "sound"]
    early = [status.part for status in diagnosis.parts if status.too_early]
    absent = [status.part for status in diagnosis.parts if status.absent]
    unjudged = [s.part for s in diagnosis.parts if s.status == "not judged"]
    unjudged = [part for part in unjudged if part not in early + absent]
    if newest:
        root = newest[0]
        yield f"The fault is in the {NAMES[root.part]}. {root.message}"
        follow = [finding.part for finding in newest if finding.consequence_of == root.kind]
        apart = [f.part for f in newest if f.part != root.part and f.part not in follow]
        if follow:
            yield f"That explains the failing {_listed(follow)}."
        if apart:
            yield f"Apart from that, there is a fault in the {_listed(apart)}."
    elif early and "actor" not in sound:
        age = "" if training.updates is None else f"after {counted(training.updates, 'update')}, "
        yield f"It is too early to say: {age}no skill shows yet in the {_listed(early)}."
    elif not (unjudged or early):
        yield f"Every part {'that the agent has' if absent else 'of the agent'} is sound."
    elif sound:
        yield f"Of the agent's parts, the {_listed(sound)} {'are' if sound[1:] else 'is'} sound."
    if early and "actor" in sound and not newest:
        yield f"It is too early to judge the {_listed(early)}."
    if unjudged and not newest:
        yield f"Not judged: the {_listed(unjudged)}."
    if absent and not newest:
        yield f"Absent: the {_listed(absent)}."
    if training.trend is not None:
        yield str(training.trend)
    if past := [f for f in diagnosis.findings if f.kind not in {now.kind for now in newest}]:
        kinds = _listed(finding.kind.replace("_", " ") for finding in past)
        yield f"Earlier there was {kinds}, at {steps_text(sorted({f.step for f in past}))}."


def _listed(names: Iterable[str]) -> str:
    return joined([NAMES.get(name, name) for name in dict.fromkeys(names)])
