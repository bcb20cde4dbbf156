"""The calibration protocol and its controls, with the auditor's own formulas."""

from functools import partial

import numpy as np
from hypothesis import strategies as st

import worldlemma_spec as spec
from worldlemma.audit import calibration as auditor
from worldlemma_spec import for_all, strategies
from worldlemma_spec.audit import calibration, significance

windows = strategies.calibration_windows(zero_rhs=True)
shares = st.integers(1, 20).map(lambda twentieths: twentieths / 20)
units = st.sampled_from([1.0, 0.01, 3.0, 100.0])


@for_all(run=strategies.training_runs(), min_share=1)
def test_the_whole_protocol(run):
    channels = dict(zip(("kappa", "tc", "lee"), run.channels, strict=True))
    gaps = auditor.performance_gap(run.returns)
    yield calibration.gap_is_normalised_regret(run.returns, gaps)
    scaled = [auditor.robust_scale(channel) for channel in run.channels]
    yield from map(calibration.channel_is_scaled, run.channels, scaled)

    steps = 50_000 * np.arange(1, len(gaps) + 1)
    result = auditor.calibrate(steps, run.returns, channels, window=(0, int(steps[-1])))
    yield calibration.beta_star(gaps, sum(scaled), result.beta_star)
    yield calibration.beta_quantile(gaps, sum(scaled), 0.9, result.beta_90)
    yield calibration.beta_floor(run.returns, result.beta_star)


@for_all(window=windows, share=shares, gap_unit=units, rhs_unit=units)
def test_each_beta_is_the_least_that_covers_and_scales_with_the_axes(
    window, share, gap_unit, rhs_unit
):
    quantile = partial(auditor.beta_quantile, share=share)
    yield calibration.beta_star(*window, auditor.beta_star(*window))
    yield calibration.beta_quantile(*window, share, quantile(*window))
    yield calibration.beta_has_units(*window, gap_unit=gap_unit, rhs_unit=rhs_unit, beta=quantile)


def calibrate(gaps, rhs):
    return {
        "beta_star": auditor.beta_star(gaps, rhs),
        "beta_50": auditor.beta_quantile(gaps, rhs, 0.5),
        "beta_90": auditor.beta_quantile(gaps, rhs, 0.9),
        "beta_fit": auditor.beta_fit(gaps, rhs),
    }


@spec.parametrize(calibrate, contract="calibration")
def test_the_auditor_meets_the_calibration_contract(clause):
    clause()


@for_all(window=windows, level=shares, min_share=1)
def test_the_conformal_beta_covers_a_held_out_checkpoint(window, level):
    return significance.conformal_coverage(*window, level, rule=auditor.conformal_beta)


def test_the_conformal_beta_is_no_larger_than_it_must_be():
    gaps, rhs = np.arange(1.0, 21), np.ones(20)
    for level in (0.5, 0.9, 0.95):
        significance.conformal_coverage(
            gaps, rhs, level, rule=auditor.conformal_beta
        ).assert_tight()


@for_all(window=strategies.calibration_windows(max_size=6, zero_rhs=True), min_share=1)
def test_the_permutation_p_counts_every_pairing(window):
    return significance.exact_permutation_p(*window, auditor.permutation_p(*window))


@for_all(window=strategies.calibration_windows(max_size=4), level=shares, min_share=1)
def test_the_permutation_test_keeps_its_level(window, level):
    return significance.permutation_test_is_valid(*window, level, p_value=auditor.permutation_p)


@for_all(run=strategies.training_runs(), beta=st.sampled_from([0.5, 1.0, 3.0]), min_share=1)
def test_leaving_a_channel_out_never_raises_coverage(run, beta):
    gaps = auditor.performance_gap(run.returns)
    scaled = {str(i): auditor.robust_scale(channel) for i, channel in enumerate(run.channels)}
    for ablation in auditor.leave_one_out(gaps, scaled, beta).values():
        yield significance.ablation_cannot_help(gaps, sum(scaled.values()), beta, ablation.coverage)


@for_all(window=strategies.calibration_windows(min_size=10, max_size=10), min_share=1, effort=0.5)
def test_the_papers_windows_agree_at_least_half_the_time(window):
    papers = range(6), range(10), range(1, 10)
    return significance.overlapping_windows_agree(*window, papers, beta=auditor.beta_star)
