"""Auditing whole runs: joins the readers, the measurements and the report."""

from worldlemma.auditing.runs import audit_run

__all__ = ["audit_run"]
