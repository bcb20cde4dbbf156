"""The checkers' own tests: outcomes, evidence and `for_all`."""

import numpy as np
import pytest
import sympy
from hypothesis import strategies as st

from worldlemma_spec import Outcome, Status, Verdict, claim, for_all, identities, uncheckable


@claim("test.small", source="nowhere", status=Status.PREMISE)
def small(x):
    """A natural number is small.

        x ≤ 5

    Six is not.
    """
    return Outcome(hypotheses={"x ≥ 0": x >= 0}, lhs=x, rhs=5)


@pytest.mark.parametrize(
    ("lhs", "relation", "rhs", "verdict"),
    [
        (1, "<=", 2, Verdict.HOLDS),
        (1, "==", 2, Verdict.VIOLATED),
        (0.1 + 0.2, "==", 0.3, Verdict.HOLDS),
        (1 + 1e-8, "<=", 1, Verdict.VIOLATED),
        ([1, 3], "<=", 2, Verdict.VIOLATED),
        (np.nan, "<=", np.inf, Verdict.VIOLATED),
        ([0, 0], "<=", [1, np.nan], Verdict.VIOLATED),
        (np.nan, "==", np.nan, Verdict.VIOLATED),
        (np.inf, "==", np.inf, Verdict.HOLDS),
        (1e300, "==", np.inf, Verdict.VIOLATED),
        (np.inf, "<=", 1e300, Verdict.VIOLATED),
        ([], "<=", 1, Verdict.VACUOUS),
    ],
)
def test_verdicts(lhs, relation, rhs, verdict):
    outcome = Outcome(lhs=lhs, relation=relation, rhs=rhs)
    assert outcome.verdict is verdict
    assert bool(outcome) == (verdict is Verdict.HOLDS)


def test_an_unknown_relation_is_refused():
    with pytest.raises(ValueError, match="swap the sides"):
        Outcome(lhs=1, relation=">=", rhs=2)


def test_a_vacuous_outcome_is_no_pass():
    with pytest.raises(AssertionError, match=r"test\.small vacuous: needs x ≥ 0"):
        small(-1).assert_holds()


def test_tight_means_equal_and_not_zero():
    assert small(5).tight
    assert not small(4.95).tight
    assert not Outcome(lhs=[0, 1], rhs=[0, 2]).tight
    assert not Outcome(lhs=np.inf, rhs=np.inf).tight
    assert not Outcome(lhs=[1, 3], rhs=[1, 2]).tight


def test_the_entry_shown_is_one_that_tells_something():
    assert Outcome(lhs=[0, 1], rhs=[0, 2]).worst() == (1, 2)
    assert Outcome(lhs=[1, 1], rhs=[0, 2]).worst() == (1, 0)


def test_a_claim_reads_its_own_source():
    assert small.title == "A natural number is small."
    assert small.statement == "    x ≤ 5\n\nSix is not."
    assert (small.hypotheses, small.sides) == (["x ≥ 0"], ("x", "<=", "5"))
    assert small.code.startswith("def small(x):\n    return Outcome(")


@pytest.mark.parametrize(
    ("kind", "good", "bad"),
    [("counterexample", 6, [5, -1, np.nan]), ("tight", 5, [4, 6, -1]), ("example", 4, [6, -1])],
)
def test_evidence_must_be_what_it_says(kind, good, bad):
    def evidence(x):
        fresh = claim("test.fresh", source="nowhere", status=Status.PREMISE)(small.function)
        getattr(fresh, kind)(lambda: Outcome(lhs=x, rhs=5) if np.isnan(x) else fresh(x))
        return fresh.evidence[0]

    assert evidence(good).verify().worst() == (good, 5)
    for x in bad:
        with pytest.raises(AssertionError):
            evidence(x).verify()


def test_a_refuted_claim_must_name_its_repair():
    with pytest.raises(ValueError, match="repair"):
        claim("test.wrong", source="nowhere", status=Status.REFUTED)(small.function)


def test_an_uncheckable_claim_never_passes():
    @uncheckable("test.rate", source="nowhere", status=Status.ASYMPTOTIC)
    def rate():
        """It converges."""

    assert rate().vacuous
    assert (rate.title, rate.sides) == ("It converges.", None)


def test_a_proof_fails_on_the_step_that_is_wrong():
    x = sympy.Symbol("x")
    square = ((x + 1) ** 2, x**2 + 2 * x + 1)
    assert identities({"square": square}).holds
    wrong = identities({"square": square, "matrix": (x * sympy.eye(2), sympy.eye(2))})
    assert wrong.violated
    assert wrong.note == "not proved: matrix"
    assert identities({}).vacuous


def test_for_all_shrinks_a_violation():
    with pytest.raises(AssertionError, match="6 <= 5 is false"):
        for_all(x=st.integers(0, 1000))(lambda x: small(x))()


def test_for_all_fails_when_too_few_cases_meet_the_hypotheses():
    mostly_negative = st.integers(-20, 1)
    for_all(x=mostly_negative, min_share=0.05)(lambda x: small(x))()
    with pytest.raises(AssertionError, match=r"met the hypotheses of test\.small.*x ≥ 0"):
        for_all(x=mostly_negative)(lambda x: [small(x), Outcome(lhs=0, rhs=1)])()
    with pytest.raises(AssertionError, match="No outcome"):
        for_all(x=mostly_negative)(lambda x: [])()


@pytest.mark.parametrize("shift", [0, 1])
@for_all(x=st.integers(0, 4))
def test_for_all_leaves_other_arguments_to_pytest(shift, x):
    yield small(x + shift)


def test_a_bound_no_better_than_the_trivial_one_is_vacuous_unless_attained():
    assert Outcome(lhs=1, rhs=9, trivial_rhs=10).holds
    assert Outcome(lhs=10, rhs=10, trivial_rhs=10).tight
    assert Outcome(lhs=2, rhs=3, trivial_lhs=1).holds
    assert Outcome(lhs=41, rhs=40, trivial_rhs=10).violated
    assert Outcome(lhs=0.5, rhs=3, trivial_lhs=1).vacuous
    assert Outcome(lhs=1, rhs=10, trivial_rhs=10).vacuous
    assert str(Outcome(lhs=1, rhs=40, trivial_rhs=10)).startswith("vacuous: 1 <= 40 is no better")


def test_for_all_fails_when_too_few_bounds_beat_the_trivial_one():
    def bound(x):
        return Outcome(lhs=0, rhs=x, trivial_rhs=3)

    for_all(x=st.integers(1, 20), min_share=1)(bound)()
    for options in ({"x": st.integers(3, 20)}, {"x": st.integers(1, 20), "min_useful": 0.5}):
        with pytest.raises(AssertionError, match="beat the trivial one in only"):
            for_all(**options)(bound)()
