"""An audit's outputs: audit.json, metrics.csv, report.html and the terminal summary.

A document is one run's part of audit.json.
"""

from worldlemma.audit.report.outputs import guard_results, write_outputs
from worldlemma.audit.report.terminal import terminal_summary

__all__ = ["guard_results", "terminal_summary", "write_outputs"]
