"""The auditor: measurements of a representation, their calibration, and findings."""
