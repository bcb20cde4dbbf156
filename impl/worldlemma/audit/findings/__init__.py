"""From measurements to named faults, their causes and a verdict.

docs/reference/findings.md gives the rules, and docs/studies/faults.md how often they are right.
"""
