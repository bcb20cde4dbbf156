"""Scalars for TensorBoard."""

from __future__ import annotations

import time
from collections.abc import Mapping
from pathlib import Path

EVENTS = "events.out.tfevents.worldlemma"


def append_scalars(file: Path, step: int, values: Mapping[str, float]) -> None:
    """Add one event. The file grows in place, which is how a running TensorBoard follows it."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    event = Event(wall_time=time.time(), step=int(step))
    for name, value in values.items():
        event.summary.value.add(tag=name, simple_value=value)
    with file.open("ab") as events:
        RecordWriter(events).write(event.SerializeToString())
