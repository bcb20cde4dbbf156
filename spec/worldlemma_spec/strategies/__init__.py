"""Hypothesis strategies for the cases that the claims speak of."""
