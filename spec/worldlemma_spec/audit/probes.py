"""Measuring distortion

Section 3.2 estimates κ from the encoder's Jacobian J at each input, by 128 random unit probes v:

    κ̂ = max ‖Jv‖ / (min ‖Jv‖ + 1e-8)

J has n columns and singular values σ. The claims that take an `estimate` judge an estimator.

Notation:
    J, n              the encoder's Jacobian at one input, and its number of columns
    σ, σ_min, σ_max   its singular values, the smallest and the largest
    v, ε              a random unit probe, and the step taken along it
    κ̂                 the probe ratio
    PR                the participation ratio: about how many singular values are large
    U                 the directions in which the inputs vary most
"""

from __future__ import annotations

import numpy as np

from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.statement import Against, Grade, Status, claim

PROBES = 128


def probe_lengths(jacobian: Array, *, seed: int = 0) -> Array:
    """‖Jv‖ for each of the paper's random unit probes."""
    probes = np.random.default_rng(seed).standard_normal((jacobian.shape[1], PROBES))
    return np.asarray(np.linalg.norm(jacobian @ probes, axis=0) / np.linalg.norm(probes, axis=0))


def probe_ratio(jacobian: Array, *, seed: int = 0) -> float:
    """κ̂ at one input."""
    lengths = probe_lengths(jacobian, seed=seed)
    return float(lengths.max() / (lengths.min() + 1e-8))


def condition_number(jacobian: Array) -> float:
    """σ_max/σ_min over all input directions. Infinite if J compresses or loses a direction."""
    full_rank = np.linalg.matrix_rank(jacobian) == jacobian.shape[1]
    return float(np.linalg.cond(jacobian)) if full_rank else np.inf


@claim(
    "audit.probes-printed",
    source="Sections 3.2, 3.5",
    status=Status.REFUTED,
    repair="audit.probes",
    grade=Grade.FALSE_RESULT,
    against=Against.SHIPPED,
)
def probes_are_conservative(jacobian: Array, estimate: float) -> Outcome:
    """The probe ratio estimates the condition number, and errs on the large side.

        σ_max / σ_min ≤ κ̂

    It errs on the small side. In many dimensions all random probes are stretched about equally,
    so κ̂ stays near 1 while a direction collapses.
    """
    return Outcome(lhs=condition_number(jacobian), rhs=estimate)


@probes_are_conservative.counterexample
def one_lost_direction() -> Outcome:
    """Of 256 singular values one is 1e-6 and the rest are 1. κ̂ is about 1.01."""
    jacobian = np.diag([1e-6] + [1.0] * 255)
    return probes_are_conservative(jacobian, probe_ratio(jacobian))


@claim("audit.probes", source="Section 3.2", status=Status.REPAIRED, against=Against.SHIPPED)
def probes_are_a_lower_bound(jacobian: Array, estimate: float) -> Outcome:
    """The probe ratio is a lower bound on the condition number.

        σ_min ≤ ‖Jv‖ ≤ σ_max for each probe,    so κ̂ ≤ σ_max / σ_min

    A constant encoder has κ̂ = 0, the best score there is.
    """
    # The 1e-8 in κ̂, and finite differences, move it by up to a part in a million.
    return Outcome(lhs=estimate, rhs=condition_number(jacobian), rtol=1e-6)


@probes_are_a_lower_bound.tight
def scaled_isometry() -> Outcome:
    """J = 3I stretches every probe alike."""
    return probes_are_a_lower_bound(3 * np.eye(4), probe_ratio(3 * np.eye(4)))


@claim(
    "audit.probe-spread", source="Section 3.2", status=Status.ASYMPTOTIC, against=Against.SHIPPED
)
def probes_track_participation(jacobian: Array, estimate: float) -> Outcome:
    """What the probe ratio does measure is how many directions carry the signal.

        κ̂ → exp(2.6 √(2/PR − 2/n))    as PR = (Σσ²)² / Σσ⁴ grows

    ‖Jv‖² has relative variance about 2/PR − 2/n, and 128 normal draws span 5.2 standard
    deviations. The finite check: for PR ≥ 32, the mean of κ̂ over inputs is within 4% of this.
    """
    squares = np.linalg.svd(jacobian, compute_uv=False) ** 2
    participation = squares.sum() ** 2 / (squares**2).sum()
    variance = max(0.0, 2 / participation - 2 / jacobian.shape[1])
    return Outcome(
        hypotheses={"PR ≥ 32": participation >= 32 - 1e-9},
        lhs=estimate,
        relation="==",
        rhs=np.exp(2.6 * np.sqrt(variance)),
        rtol=0.04,
    )


@probes_track_participation.example
def three_quarters_lost() -> Outcome:
    """Keeping 64 of 256 directions makes the condition number infinite, and κ̂ about 1.5."""
    jacobian = np.eye(256)[:64]
    ratios = [probe_ratio(jacobian, seed=seed) for seed in range(32)]
    return probes_track_participation(jacobian, float(np.mean(ratios)))


@claim("audit.finite-differences", source="Section 3.2", status=Status.PREMISE)
def probes_survive_rounding(size: int, *, significand_bits: int) -> Outcome:
    """A step of 1e-3 along a unit probe survives rounding.

        ‖(round(x + εv) − x)/ε − v‖ ≤ 0.01    for pixels x in [½, 1), ε = 1e-3

    Spread over a whole image, the step moves each pixel by about 1e-5. This needs float32.
    """
    rng, spacing = np.random.default_rng(0), 2.0**-significand_bits
    pixels = np.round(rng.uniform(0.5, 1, size) / spacing) * spacing
    probe = rng.standard_normal(size)
    probe /= np.linalg.norm(probe)
    moved = np.round((pixels + 1e-3 * probe) / spacing) * spacing
    return Outcome(lhs=np.linalg.norm((moved - pixels) / 1e-3 - probe), rhs=0.01)


@probes_survive_rounding.example
def in_float32() -> Outcome:
    """A 64×64 colour frame in float32: the probe is off by 0.2%."""
    return probes_survive_rounding(64 * 64 * 3, significand_bits=24)


@probes_survive_rounding.counterexample
def in_bfloat16() -> Outcome:
    """The same frame in bfloat16, as Dreamer trains: the whole step is rounded away."""
    return probes_survive_rounding(64 * 64 * 3, significand_bits=8)


@claim(
    "audit.sigma-max",
    source="Definition 2.1, Section 3.2",
    status=Status.REPAIRED,
    against=Against.SHIPPED,
)
def local_lipschitz(
    jacobian: Array, estimate: float, *, rtol: float = 1e-6, tol: float = 1e-9
) -> Outcome:
    """The local Lipschitz constant is the Jacobian's largest singular value.

        max over unit v of ‖Jv‖ = σ_max

    Lanczos iteration on JᵀJ rises to it. The longest of 128 random probes does not: in n
    dimensions it can fall short by a factor of about √n/3.
    """
    return Outcome(lhs=estimate, relation="==", rhs=np.linalg.norm(jacobian, 2), rtol=rtol, tol=tol)


@local_lipschitz.example
def power_iteration() -> Outcome:
    """Twenty products with JᵀJ find the singular value 10 among 255 ones."""
    jacobian, v = np.diag([10.0] + [1.0] * 255), np.ones(256)
    for _ in range(20):
        v = jacobian.T @ (jacobian @ v)
    return local_lipschitz(jacobian, float(np.linalg.norm(jacobian @ v) / np.linalg.norm(v)))


@claim(
    "audit.condition",
    source="Proposition 1, Section 3.2",
    status=Status.REPAIRED,
    uses=("audit.definition-2.1",),
    against=Against.SHIPPED,
)
def condition_on_the_data(jacobian: Array, directions: Array, estimate: float) -> Outcome:
    """The condition number is measured exactly on the directions in which the inputs vary.

        estimate = σ_max(JU) / σ_min(JU),    U = (n, k) orthonormal principal directions

    It takes k products, and is a lower bound on L/L′. Over all n directions the ratio is infinite
    for any encoder that compresses. Keep U fixed when comparing checkpoints.
    """
    gram = directions.T @ directions
    return Outcome(
        hypotheses={"U is orthonormal": np.allclose(gram, np.eye(len(gram)))},
        lhs=estimate,
        relation="==",
        rhs=condition_number(jacobian @ directions),
        rtol=1e-6,
    )


@condition_on_the_data.example
def collapse_is_seen() -> Outcome:
    """An encoder keeps two of three directions and shrinks one of those 1000-fold."""
    return condition_on_the_data(np.diag([1e-3, 1, 0])[:2], np.eye(3)[:, :2], estimate=1000)


@claim("audit.stable-rank", source="Section 3.2", status=Status.REPAIRED, against=Against.SHIPPED)
def probes_give_the_stable_rank(jacobian: Array, estimate: float, *, probes: int) -> Outcome:
    """The probes' mean square does estimate something: the stable rank.

        n · E‖Jv‖² / σ_max² = Σσ² / σ_max²

    The mean over m probes has a relative standard deviation below √(2/m). The check allows five.
    """
    largest = np.linalg.norm(jacobian, 2)
    return Outcome(
        hypotheses={"J is not zero": largest > 0},
        lhs=estimate,
        relation="==",
        rhs=(jacobian**2).sum() / (largest**2 or 1),
        rtol=5 * np.sqrt(2 / probes),
    )


@probes_give_the_stable_rank.example
def eight_live_directions() -> Outcome:
    """A projection of 64 dimensions onto 8."""
    jacobian = np.eye(64)[:8]
    estimate = 64 * np.mean([probe_lengths(jacobian, seed=seed) ** 2 for seed in range(32)])
    return probes_give_the_stable_rank(jacobian, float(estimate), probes=32 * PROBES)
