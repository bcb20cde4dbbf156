"""The auditor and the golden cases, in the forms that the spec's claims take."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from worldlemma import audit_encoder
from worldlemma.audit.measures.encoder import dependence
from worldlemma.audit.measures.encoder.scatter import Scatter


def as_tensor(latents):
    return latents if torch.is_tensor(latents) else torch.tensor(np.array(latents, np.float64))


def scatter_of(latents):
    return Scatter(as_tensor(latents))


def paper_total_correlation(latents, ridge=dependence.RIDGE):
    return dependence.printed_tc(scatter_of(latents), ridge).value


def gaussian_total_correlation(latents, shrinkage=0.0):
    return dependence.gaussian_tc(as_tensor(latents), shrinkage)


def debiased_total_correlation(latents):
    return getattr(dependence.debiased_tc(scatter_of(latents)), "value", None)


def audit_around(encoder, point, device="cpu", **options):
    """Audit on a tiny cloud about one point, which spans every direction."""
    offsets = 1e-7 * np.random.default_rng(0).standard_normal((len(point) + 4, len(point)))
    return audit_encoder(encoder, torch.tensor(point + offsets, device=device), **options)


def golden(kind):
    """Parametrise a test by the `inputs` and `expected` of each golden case of one kind."""
    cases = json.loads((Path(__file__).parents[2] / "golden/audit.json").read_bytes())["cases"]
    chosen = [case for case in cases if case["kind"] == kind]
    assert chosen, kind
    rows = [pytest.param(case["inputs"], case["expected"], id=case["id"]) for case in chosen]
    return pytest.mark.parametrize(("inputs", "expected"), rows)
