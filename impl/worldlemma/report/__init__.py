"""An audit's outputs: audit.json, metrics.csv, report.html and the terminal summary.

A document is one run's part of audit.json.
"""

from worldlemma.report.outputs import guard_results, write_outputs
from worldlemma.report.summary import terminal_summary

__all__ = ["guard_results", "terminal_summary", "write_outputs"]
