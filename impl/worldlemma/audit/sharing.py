"""Runs of one task are compared on the same experience, to which each contributes alike.

An agent that has failed sees little, and predicts that little well. On its own frames it can
therefore score better than a healthy one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from worldlemma._core.errors import InputError
from worldlemma._core.wording import joined
from worldlemma.audit.cache import digest
from worldlemma.audit.experience import read_saved_frames
from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Snapshot
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.experience import measure_sample
from worldlemma.audit.measures.modules import unwrapped
from worldlemma.audit.measures.sample import ReplaySample
from worldlemma.audit.playing.playground import Playground
from worldlemma.protocols import Clips, Described, Run, Traits

SHARED_FILES = "shared-frames-*.npz"


@dataclass(frozen=True)
class Meaning:
    """What a run's steps and columns stand for, which their shapes do not show. None if unknown.

    Attributes:
        repeat: The environment's frames for each action.
        frames_per_step: Those for each of the run's steps.
        order: The names of the observation's parts, where it joins several.
    """

    repeat: int | None = None
    frames_per_step: int | None = None
    order: tuple[str, ...] | None = None

    @classmethod
    def of(cls, run: Run) -> Meaning:
        """From the newest of its checkpoints that loads."""
        traits = Traits()
        for checkpoint in reversed(run.checkpoints):
            with suppress(InputError):
                agent = unwrapped(checkpoint.load())
                traits = agent.traits if isinstance(agent, Described) else traits
                break
        if traits.interface is None:
            return cls(frames_per_step=1 if run.counts_frames else None)
        several = (keys for keys in (traits.input_keys, traits.extra_keys) if keys[1:])
        order, repeat = (
            [name for keys in several for name, _ in keys],
            traits.interface.action_repeat,
        )
        return cls(repeat, 1 if run.counts_frames else repeat, tuple(order))


@dataclass(frozen=True)
class Member:
    """A run in a comparison, with its own experience."""

    name: str
    run: Run
    own: FrameSet
    playground: Playground | None = None
    meaning: Meaning = Meaning()


@dataclass(frozen=True)
class Company:
    """The runs of one task.

    Attributes:
        names: Theirs.
        pooled: The experience that they share. None if each is measured on its own alone.
        file: Where that is saved.
    """

    names: tuple[str, ...]
    pooled: FrameSet | None = None
    file: Path | None = None
    notes: tuple[str, ...] = ()


def companies(members: Sequence[Member], share: bool | None, out: Path | None) -> list[Company]:
    """Each member's.

    Args:
        share: True takes all the runs to be of one task, and False pools nothing.

    Raises:
        InputError: If `share` is True, and the runs' observations or actions differ in shape.
    """
    tasks: list[list[Member]] = []
    for member in members:
        if share and _layout(member) != _layout(members[0]):
            raise InputError(
                f"{members[0].name} and {member.name} cannot share their experience: one has "
                f"{_layout(members[0])}, and the other {_layout(member)}. Leave out --share."
            )
        peers = next((t for t in tasks if share or _of_one_task(t[0], member)), None)
        if peers is None:
            tasks.append(peers := [])
        peers.append(member)
    found = [_company(peers, share, out) for peers in tasks]
    return [next(c for c in found if member.name in c.names) for member in members]


def _layout(member: Member) -> str:
    frames, clips = member.own.observations, member.own.clips
    words = [f"{frames.dtype} observations of shape {frames.shape[1:]}"]
    if clips is not None:
        words.append(f"{clips.actions.shape[-1]} action values")
    if (extras := member.own.extras if clips is None else clips.extras) is not None:
        words.append(f"{extras.shape[-1]} extra values")
    return joined(words)


def _of_one_task(first: Member, second: Member) -> bool:
    """By their tasks' names. Where a trainer saves none, by whether they see alike.

    That is, their mean observations lie closer together than their observations vary. Two
    Atari games do not.
    """
    if first.playground is not None:
        return True
    if first.run.task is not None and second.run.task is not None:
        return _plain(first.run.task) == _plain(second.run.task)
    if _layout(first) != _layout(second):
        return False
    a, b = (_some(m.own.observations, 256).astype(np.float32) for m in (first, second))
    return not np.square(a.mean(0) - b.mean(0)).sum() > a.var(0).sum() + b.var(0).sum()


def _plain(task: str) -> str:
    """One trainer's dmc_walker_walk is another's walker-walk."""
    return re.sub(r"^(dmc|gym)_|[-_ ]", "", task.casefold())


def _obstacle(peers: Sequence[Member]) -> str | None:
    """Why one run's model would be wrong on another's experience of the same task, if it would."""
    orders = [member.meaning.order for member in peers]
    repeats = [m.playground.repeat if m.playground else m.meaning.repeat for m in peers]
    for descriptions in (
        [f"has {_layout(member)}" for member in peers],
        [None if n is None else f"has the action repeat {n}" for n in repeats],
        [None if keys is None else f"observes {joined(keys) or 'one array'}" for keys in orders],
    ):
        named = {words: m.name for words, m in zip(descriptions, peers, strict=True) if words}
        if len(named) > 1:
            return "; ".join(f"{name} {words}" for words, name in named.items())
    return None


def _company(peers: Sequence[Member], share: bool | None, out: Path | None) -> Company:
    names = tuple(member.name for member in peers)
    if share is False or len({member.own.sha256 for member in peers}) == 1:
        return Company(names)
    if not share and (obstacle := _obstacle(peers)):
        remedy = "To compare their measures, audit only those that agree."
        note = f"The runs cannot share their experience: {obstacle}. {remedy}"
        return Company(names, notes=(note,))
    donors = sorted(filter(_is_sound, peers), key=lambda m: m.own.sha256) or list(peers)
    # The frames stay while the runs' own do. The sample is renewed as a run doubles in length.
    ages = [(m.own.sha256, m.own.drawn_for and m.own.drawn_for.step.bit_length()) for m in donors]
    file = out and out / SHARED_FILES.replace("*", digest(ages)[:8])
    notes = tuple(_notes(peers, donors, share))
    with suppress(InputError):
        if file is not None:
            return Company(names, read_saved_frames(file), file, notes)
    pooled = pool([member.own for member in donors])
    if file is not None:
        pooled.save(file)
    return Company(names, pooled, file, notes)


def _is_sound(member: Member) -> bool:
    """A replay whose actions are shifted, say, would make every other run's model look wrong."""
    sample = member.own.sample
    return sample is None or not diagnose([Snapshot(measure_sample(sample))]).findings


def _notes(peers: Sequence[Member], donors: Sequence[Member], share: bool | None) -> Iterator[str]:
    if not share and any(member.run.task is None and not member.playground for member in peers):
        yield (
            "The runs are taken to be of one task because their observations look alike. If they "
            "are not, pass --no-share."
        )
    if left := [m.name for m in peers if m.name not in {donor.name for donor in donors}]:
        yield f"The experience of {joined(left)} has a fault, and is not part of what is shared."


def pool(sets: Sequence[FrameSet]) -> FrameSet:
    """A set of the largest one's size, made of equal and evenly spread parts of each."""
    samples = [each.sample for each in sets if each.sample is not None]
    clips, sample = _pooled_clips([each.clips for each in sets]), None
    if spread := _pooled_clips([each.clips for each in samples]):
        events = _pooled_clips([each.events for each in samples])
        sample = ReplaySample(spread, events, _end_to_end([each.outline for each in samples]))
    frames, extras = (_pooled([vars(each)[name] for each in sets]) for name in ("frames", "extras"))
    return FrameSet(frames, clips, extras, sample)


def _some(rows: NDArray[Any], count: int) -> NDArray[Any]:
    """The middle row of each of `count` equal stretches, or all if there are no more."""
    count = min(count, len(rows))
    return rows[(2 * np.arange(count) + 1) * len(rows) // (2 * count)]


def _pooled(arrays: Sequence[NDArray[Any] | None]) -> NDArray[Any] | None:
    present = [array for array in arrays if array is not None]
    if len(present) < len(arrays):
        return None
    each = -(-max(map(len, present)) // len(present))
    return np.concatenate([_some(array, each) for array in present])


def _pooled_clips(draws: Sequence[Clips | None]) -> Clips | None:
    """Longer clips lose their first steps, so that those which end on an event still do."""
    if not (present := [vars(clips) for clips in draws if clips is not None]):
        return None
    length = min(clips["is_first"].shape[1] for clips in present)
    arrays: dict[str, Any] = {
        name: _pooled([None if c[name] is None else c[name][:, -length:] for c in present])
        for name in present[0]
    }
    arrays["is_first"][:, 0] = True
    return Clips(**arrays)


def _end_to_end(outlines: Sequence[Clips | None]) -> Clips | None:
    if not (present := [vars(clips) for clips in outlines if clips is not None]):
        return None
    whole = (name for name in present[0] if all(clips[name] is not None for clips in present))
    return Clips(**{name: np.concatenate([c[name] for c in present], 1) for name in whole})
