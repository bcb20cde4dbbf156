"""Read training runs, with the trainers absent and without running anything from their files."""

from worldlemma.runs.frames import load_frames
from worldlemma.runs.returns import returns_from_table
from worldlemma.runs.run import open_run

__all__ = ["load_frames", "open_run", "returns_from_table"]
