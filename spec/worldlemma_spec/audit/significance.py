"""What the calibration can show

The paper supports its bound with held-out coverage, a permutation test, bootstrap intervals, an
ablation and a comparison of windows. Each needs something of the checkpoints that a training run
seldom gives. Wherever possible these claims count every case exactly, in place of sampling.

Notation:
    N          the number of checkpoints in the window
    gap, RHS   a checkpoint's scaled regret, and the sum of its channels. Its score is gap/RHS
    β*, β_q    the least factor that covers all checkpoints, or a share q of them
    p, α       a permutation test's p-value, and its level
    ρ          Spearman's rank correlation
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from worldlemma_spec.audit.calibration import GAPS, RHS, scores, smallest_covering
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.statement import Against, Grade, Status, claim, uncheckable

Rule = Callable[[Array, Array, float], float]
"""(gaps, RHS, level) to β."""


def conformal(gaps: Array, rhs: Array, level: float) -> float:
    """The ⌈level · (N + 1)⌉-th smallest score, or ∞ if there are too few."""
    return smallest_covering(np.append(gaps, 1.0), np.append(rhs, 0.0), level)


def held_out_coverage(gaps: Array, rhs: Array, level: float, rule: Rule) -> float:
    """Hold each checkpoint out in turn, and count how often the others' β covers it.

    For exchangeable checkpoints this is exactly the chance of covering a new one.
    """
    betas = [rule(np.delete(gaps, i), np.delete(rhs, i), level) for i in range(len(gaps))]
    return float(np.mean(scores(gaps, rhs) <= np.array(betas) * (1 + 1e-12)))


def shuffled_share(gaps: Array, rhs: Array) -> float:
    """The share of all N! pairings whose β* is at most the observed one, by listing them."""
    pairings = np.array(list(itertools.permutations(rhs)))
    betas = scores(np.broadcast_to(gaps, pairings.shape), pairings).max(axis=1)
    return float(np.mean(betas <= scores(gaps, rhs).max() * (1 + 1e-12)))


@claim(
    "audit.held-out-printed",
    source="Section 2.3, Table 2",
    status=Status.PREMISE,
    uses=("audit.beta-quantile", "audit.exchangeability"),
)
def quantile_covers_new_checkpoints(gaps: Array, rhs: Array, level: float) -> Outcome:
    """Calibrated on a window and held fixed, β_q covers a share q of new checkpoints.

        q ≤ the chance of covering a new checkpoint

    Using β_q on held-out checkpoints takes this for granted, though the paper never states it.
    Even for exchangeable checkpoints, the k-th smallest of N distinct scores covers only
    k/(N + 1). audit.held-out has the rank that does cover q.
    """
    return Outcome(lhs=level, rhs=held_out_coverage(gaps, rhs, level, smallest_covering))


@quantile_covers_new_checkpoints.example
def equal_scores() -> Outcome:
    """If every checkpoint has the same score, any quantile covers them all."""
    return quantile_covers_new_checkpoints(np.ones(11), np.ones(11), 0.9)


@quantile_covers_new_checkpoints.counterexample
def ten_checkpoints() -> Outcome:
    """From ten checkpoints, as in the paper, β₉₀ covers 9/11."""
    return quantile_covers_new_checkpoints(np.arange(1.0, 12), np.ones(11), 0.9)


@claim(
    "audit.held-out",
    source="Section 2.3",
    status=Status.REPAIRED,
    uses=("audit.exchangeability",),
    against=Against.SHIPPED,
)
def conformal_coverage(gaps: Array, rhs: Array, level: float, *, rule: Rule = conformal) -> Outcome:
    """The split-conformal β covers a new, exchangeable checkpoint with chance at least q.

        β = the ⌈q (N + 1)⌉-th smallest score, or ∞ if that exceeds N

    A finite β at 95% needs 19 checkpoints. The scaling must be fixed beforehand: fitting it on
    the window treats the window and the new checkpoint differently.
    """
    return Outcome(
        hypotheses={"there are two checkpoints or more": len(gaps) > 1},
        lhs=level,
        rhs=held_out_coverage(gaps, rhs, level, rule),
    )


@conformal_coverage.tight
def nine_checkpoints() -> Outcome:
    """The largest of nine distinct scores covers exactly 90%."""
    return conformal_coverage(np.arange(1.0, 11), np.ones(10), 0.9)


@claim("audit.exchangeability", source="Sections 2.3, 3.1", status=Status.PREMISE)
def late_is_like_early(runs: Array) -> Outcome:
    """A late checkpoint's score is like the early ones'.

        N/(N + 1) ≤ the share of runs whose last score is at most the largest of the N before it

    `runs` holds the scores of equally likely runs, one in each row. Training drifts, so this fails
    easily.
    """
    window = runs.shape[1] - 1
    return Outcome(lhs=window / (window + 1), rhs=np.mean(runs[:, -1] <= runs[:, :-1].max(axis=1)))


@late_is_like_early.example
def any_order() -> Outcome:
    """Four scores, equally likely in any order."""
    return late_is_like_early(np.array(list(itertools.permutations([1.0, 2, 3, 4]))))


@late_is_like_early.counterexample
def drifting_scores() -> Outcome:
    """Log-scores rise by 0.3 a checkpoint, with noise 0.3. β* covers 29% of the next ones."""
    noise = np.random.default_rng(0).standard_normal((2000, 11))
    return late_is_like_early(np.exp(0.3 * np.arange(11) + 0.3 * noise))


@claim(
    "audit.permutation-p",
    source="Section 3.5",
    status=Status.REPAIRED,
    uses=("audit.beta-star",),
    against=Against.SHIPPED,
)
def exact_permutation_p(gaps: Array, rhs: Array, p: float) -> Outcome:
    """The permutation test needs no sampling.

        p = Π_{i=0..N−1} (c_i − i) / N!

    c_i counts the right-hand sides that cover the i-th largest gap at the observed β*. The check
    lists all N! pairings.
    """
    few = len(gaps) <= 8
    return Outcome(
        hypotheses={"N ≤ 8, so that the pairings can be listed": few},
        lhs=p,
        relation="==",
        rhs=shuffled_share(gaps, rhs) if few else 0,
    )


@exact_permutation_p.example
def by_the_product() -> Outcome:
    """At β* = 0.5 the gaps 1, 0.6, 0.3 and 0 are covered by 2, 2, 3 and 4 right-hand sides."""
    return exact_permutation_p(GAPS, RHS, 2 * (2 - 1) * (3 - 2) * (4 - 3) / math.factorial(4))


@claim(
    "audit.permutation-printed",
    source="Section 3.5",
    status=Status.REFUTED,
    repair="audit.permutation",
    grade=Grade.MISSING_HYPOTHESIS,
)
def small_p_rules_out_chance(gaps: Array, rhs: Array) -> Outcome:
    """A small permutation p rules out a spurious alignment.

        for independent series, the share with p ≤ 0.05 is at most 0.05

    `gaps` and `rhs` hold one pair of independent series in each row.

    The checkpoints must be exchangeable. Shuffling also destroys their order in time, so two
    series that share only a trend pass.
    """
    p_values = np.array([shuffled_share(*run) for run in zip(gaps, rhs, strict=True)])
    return Outcome(lhs=np.mean(p_values <= 0.05), rhs=0.05)


@small_p_rules_out_chance.counterexample
def shared_trend() -> Outcome:
    """Independent series of six values fall from 1 to 0.2, with 10% noise. All 100 pairs pass."""
    noise = np.random.default_rng(0).standard_normal((2, 100, 6))
    gaps, rhs = np.linspace(1, 0.2, 6) * np.exp(0.1 * noise)
    return small_p_rules_out_chance(gaps, rhs)


@claim(
    "audit.permutation",
    source="Section 3.5",
    status=Status.REPAIRED,
    uses=("audit.exchangeability", "audit.permutation-p"),
    against=Against.SHIPPED,
)
def permutation_test_is_valid(
    gaps: Array,
    rhs: Array,
    level: float,
    *,
    p_value: Callable[[Array, Array], float] = shuffled_share,
) -> Outcome:
    """If every pairing of gaps with right-hand sides is equally likely, the test keeps its level.

        the share of pairings with p ≤ α is at most α

    A trend in both series breaks that hypothesis: see audit.permutation-printed.
    """
    p_values = np.array([p_value(gaps, np.array(order)) for order in itertools.permutations(rhs)])
    return Outcome(lhs=np.mean(p_values <= level + 1e-12), rhs=level)


@permutation_test_is_valid.tight
def proportional() -> Outcome:
    """With RHS proportional to the gap, one pairing of 24 has the smallest p, 1/24."""
    return permutation_test_is_valid(np.arange(1.0, 5), np.arange(1.0, 5), 1 / 24)


@claim("audit.bootstrap", source="Section 3.3, Figures 2 and 4", status=Status.PREMISE)
def bootstrap_covers(x: Array, y: Array) -> Outcome:
    """The 95% block-bootstrap interval for Spearman's ρ covers the truth 95% of the time.

        0.95 ≤ the share of independent pairs of series whose interval contains 0

    `x` and `y` hold one pair in each row. Blocks of two need short memory and many checkpoints.
    The check allows three standard errors. Both of the paper's own intervals contain 0.
    """
    from scipy.stats import rankdata

    runs, length = x.shape
    starts = np.random.default_rng(0).integers(length - 1, size=(200, length // 2, 1))
    resamples = (starts + np.arange(2)).reshape(len(starts), -1)
    a, b = (rankdata(v[:, resamples], axis=-1) - (resamples.shape[1] + 1) / 2 for v in (x, y))
    rho = (a * b).sum(axis=-1) / np.sqrt((a**2).sum(axis=-1) * (b**2).sum(axis=-1))
    low, high = np.percentile(rho, [2.5, 97.5], axis=1)
    covered = np.mean((low <= 0) & (high >= 0))
    return Outcome(lhs=0.95, rhs=covered, tol=3 * np.sqrt(0.95 * 0.05 / runs))


@bootstrap_covers.example
def forty_independent_checkpoints() -> Outcome:
    """Independent noise at 40 checkpoints."""
    return bootstrap_covers(*np.random.default_rng(1).standard_normal((2, 150, 40)))


@bootstrap_covers.counterexample
def ten_steps_of_a_random_walk() -> Outcome:
    """Independent random walks at ten checkpoints."""
    return bootstrap_covers(*np.random.default_rng(1).standard_normal((2, 500, 10)).cumsum(axis=-1))


def _coverage(gaps: Array, rhs: Array, beta: float) -> float:
    return float(np.mean(scores(gaps, rhs) <= beta * (1 + 1e-12)))


@claim(
    "audit.ablation-printed",
    source="Section 3.5",
    status=Status.REFUTED,
    repair="audit.ablation",
    grade=Grade.FALSE_RESULT,
)
def lost_coverage_shows_necessity(gaps: Array, others: Array, channel: Array) -> Outcome:
    """If coverage falls when a channel is left out, that channel is necessary.

        leaving out a channel that the others make redundant keeps the coverage at β*

    At a fixed β, dropping any positive term lowers the bound, so a useless channel passes too. For
    the same reason it raises β*, which is the paper's other argument.
    """
    beta = smallest_covering(gaps, others + channel)
    return Outcome(
        hypotheses={
            "the other channels alone give the gap exactly": np.array_equal(others, gaps),
            "the channel is scaled to [0, 1]": (channel.min(), channel.max()) == (0, 1),
        },
        lhs=_coverage(gaps, others, beta),
        relation="==",
        rhs=_coverage(gaps, others + channel, beta),
    )


@lost_coverage_shows_necessity.counterexample
def channel_that_only_loosens() -> Outcome:
    """The other channels equal the gap. Leaving out a third still cuts the coverage to 25%."""
    return lost_coverage_shows_necessity(GAPS, others=GAPS, channel=np.array([0.5, 1, 0.7, 0]))


@claim("audit.ablation", source="Section 3.5", status=Status.REPAIRED, against=Against.SHIPPED)
def ablation_cannot_help(gaps: Array, rhs: Array, beta: float, without: float) -> Outcome:
    """At a fixed β, leaving a channel out can never raise coverage.

        coverage without the channel ≤ coverage with it

    To learn whether a channel helps, calibrate again without it and compare the bounds' widths.
    """
    return Outcome(lhs=without, rhs=_coverage(gaps, rhs, beta))


@ablation_cannot_help.tight
def channel_off_where_it_matters() -> Outcome:
    """The channel is positive only at a checkpoint that has no gap."""
    without = _coverage(GAPS, RHS - np.array([0, 0, 0, 0.5]), 0.5)
    return ablation_cannot_help(GAPS, RHS, 0.5, without)


@claim(
    "audit.windows",
    source="Section C.2",
    status=Status.REPAIRED,
    uses=("audit.beta-star",),
    against=Against.SHIPPED,
)
def overlapping_windows_agree(
    gaps: Array,
    rhs: Array,
    windows: Sequence[range],
    *,
    beta: Callable[[Array, Array], float] = smallest_covering,
) -> Outcome:
    """Overlapping windows often give the same β* by chance, so their agreement shows little.

        checkpoints in every window / all checkpoints ≤ the chance that all windows agree

    They agree whenever the largest score lies in the overlap. The check places the scores in
    every rotation, with the scaling fixed.
    """
    shared = set(range(len(gaps))).intersection(*windows)
    turns = [(np.roll(gaps, shift), np.roll(rhs, shift)) for shift in range(len(gaps))]
    agree = [len({beta(g[list(w)], r[list(w)]) for w in windows}) == 1 for g, r in turns]
    return Outcome(lhs=len(shared) / len(gaps), rhs=np.mean(agree))


@overlapping_windows_agree.tight
def the_papers_windows() -> Outcome:
    """50k–300k, 50k–500k and 100k–500k share five checkpoints of ten, and agree half the time."""
    windows = range(6), range(10), range(1, 10)
    return overlapping_windows_agree(np.arange(1.0, 11), np.ones(10), windows)


@uncheckable("audit.experiments", source="Figures 2–11, Section C", status=Status.PREMISE)
def reported_experiments() -> None:
    """The measured curves, correlations, run times and the TC-penalty study are as reported.

    No check exists without the authors' checkpoints. Section C.3 reads parallel latent
    displacements as validating LEE; that does not follow, since any encoder whose latents move
    along one line has them, equivariant or not.
    """
