"""Grids of training runs, denoising trials and audits, on local processes or on Slurm."""

from worldlemma.sweep.grid import Job, Sweep, list_presets, load_sweep
from worldlemma.sweep.plots import plot_curves
from worldlemma.sweep.report import write_report
from worldlemma.sweep.results import read_results
from worldlemma.sweep.running import job_states, report_sweep, run_sweep, submit_sweep
from worldlemma.sweep.tables import markdown_tables

__all__ = [
    "Job",
    "Sweep",
    "job_states",
    "list_presets",
    "load_sweep",
    "markdown_tables",
    "plot_curves",
    "read_results",
    "report_sweep",
    "run_sweep",
    "submit_sweep",
    "write_report",
]
