"""Tables as people have them: spreadsheets, TensorBoard and Weights & Biases exports, and logs.

A file gives the result that its clean form would, or an `InputError` that names the ambiguity.
"""

from worldlemma.tables.returns import read_returns
from worldlemma.tables.series import Repeats, find_returns, find_steps, series_by_step
from worldlemma.tables.table import Table, read_table
from worldlemma.tables.writing import csv_text, write_table

__all__ = [
    "Repeats",
    "Table",
    "csv_text",
    "find_returns",
    "find_steps",
    "read_returns",
    "read_table",
    "series_by_step",
    "write_table",
]
