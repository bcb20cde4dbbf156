"""Total correlation: the lemmas on discrete codes, and the auditor's estimators."""

import numpy as np
import pytest
import torch

import worldlemma_spec as spec
from properties.mathematics.theorems.auditor import (
    debiased_total_correlation,
    gaussian_total_correlation,
    paper_total_correlation,
)
from worldlemma_spec import for_all, strategies
from worldlemma_spec.audit import dependence, identifiability


@for_all(coding=strategies.codings(), min_share=1, effort=2)
def test_information_and_not_tc_bounds_the_reward_error(coding):
    yield identifiability.tc_by_entropies(coding.codes, coding.masses)
    yield identifiability.tc_is_not_negative(coding.codes, coding.masses)
    yield identifiability.sup_error_by_mass(coding)
    yield identifiability.rms_error_by_mmse(coding)
    yield identifiability.mmse_by_information(coding)
    yield identifiability.reward_error_by_information(coding)


@for_all(sample=strategies.gaussian_samples(counts=(8, 50)), min_share=1)
def test_the_estimators_compute_their_formulas(sample, device):
    latents = torch.tensor(sample.rows, device=device)
    yield dependence.gaussian_formula(sample.rows, gaussian_total_correlation(latents))
    yield dependence.what_the_formula_computes(sample.rows, paper_total_correlation(latents))


def test_debiasing_removes_the_bias():
    """Seeded, since the claim is statistical and a search would find its false alarms."""
    covariance = np.kron(np.eye(3), dependence.pair(0.8))
    samples = np.random.default_rng(0).multivariate_normal(np.zeros(6), covariance, (200, 12))

    def outcome(estimator):
        return dependence.debiased_tc(covariance, np.array([estimator(z) for z in samples]))

    outcome(debiased_total_correlation).assert_holds()
    assert outcome(gaussian_total_correlation).violated


@spec.parametrize(gaussian_total_correlation, contract="total_correlation", cases=20)
def test_the_gaussian_estimator_meets_the_contract(clause):
    clause()


@spec.parametrize(debiased_total_correlation, contract="total_correlation", cases=20)
def test_the_debiased_estimator_meets_the_contract(clause):
    clause()


@pytest.mark.parametrize("factor", [1, 0.5])
def test_the_printed_estimator_does_not_even_when_halved(factor):
    def estimator(latents):
        return factor * paper_total_correlation(latents)

    result = spec.check(estimator, contract="total_correlation", shrink=False, fail_fast=True)
    assert result.failures[0].outcome.violated
