"""`check` and `parametrize`: what a user sees when a function is right, wrong or broken."""

import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

import worldlemma_spec as spec
from worldlemma_spec.audit.calibration import beta_star

contract = spec.Contract("largest", "largest(values (N,)) -> float")


@contract.clause(values=st.lists(st.integers(0, 100), min_size=1).map(lambda v: np.array(v, float)))
def generated(largest, values):
    return beta_star(values, np.ones_like(values), largest(values).scalar())


@contract.clause(pinned=[{"values": np.array([1000.0])}])
def pinned(largest, values):
    return beta_star(values, np.ones(1), largest(values).scalar())


def test_a_right_function_passes():
    result = spec.check(np.max, contract=contract, cases=10)
    assert result
    assert str(result) == "largest: passed 2 clauses (11 outcomes)"


def test_a_failure_shows_the_shrunk_input_both_sides_and_the_claim():
    result = spec.check(lambda values: min(values.max(), 7), contract=contract)
    assert not result
    assert [failure.clause for failure in result.failures] == ["generated", "pinned"]
    assert result.failures[0].outcome.worst() == (7, 8)
    for part in ("values = array([8.])", "lhs:       7", "rhs:       8", "claims audit.beta-star"):
        assert part in str(result)
    with pytest.raises(AssertionError, match="failed 2 of 2"):
        result.assert_passed()


def test_a_bound_says_which_side_is_yours():
    floor = spec.Contract("floor", "f() -> float")

    @floor.clause(pinned=[{}])
    def is_large(f):
        return spec.Outcome(lhs=2, rhs=f().scalar(), tol=0.25, rtol=0).about("f", yours="rhs")

    assert str(spec.check(lambda: 1, contract=floor).failures[0]).splitlines()[1:] == [
        "  Too small: f.",
        "  yours:     1",
        "  expected:  at least 2",
        "  tolerance: 0.25",
    ]


def sorts_in_place(values):
    values.sort()
    return values[-1]


class Unprintable:
    def tolist(self):
        raise RuntimeError("no data")


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda values: np.nan, "returned NaN"),
        (lambda values: np.inf, "returned an infinite value"),
        (lambda values: values.max(keepdims=True), "returned shape (1,); the contract needs ()"),
        (lambda values: None, "None, which is not made of real numbers"),
        (lambda values: str(values.max()), "not made of real numbers"),
        (lambda values: values.max() + 0j, "not made of real numbers"),
        (lambda values: [1, [2, 3]], "not made of real numbers"),
        (lambda values: Unprintable(), "not made of real numbers"),
        (lambda values: 1 / 0, "raised ZeroDivisionError"),
        (lambda values: sys.exit(1), "raised SystemExit"),
        (lambda: 0, "raised TypeError"),
        (sorts_in_place, "changed its argument 1 in place"),
    ],
)
def test_a_broken_function_is_reported_and_does_not_crash(function, reason):
    (failure,) = spec.check(function, contract=contract, fail_fast=True).failures
    assert reason in str(failure)
    assert "input:     values" in str(failure)


def test_an_input_that_holds_nan_is_not_taken_for_changed():
    gaps = spec.Contract("gaps", "largest(values (N,)) -> float")

    @gaps.clause(pinned=[{"values": np.array([1.0, np.nan])}])
    def skips_nan(largest, values):
        return spec.Outcome(lhs=largest(values).scalar(), relation="==", rhs=1)

    assert spec.check(np.nanmax, contract=gaps)
    assert "in place" in str(spec.check(lambda v: np.nan_to_num(v, copy=False)[0], contract=gaps))


def test_an_exception_keeps_its_traceback():
    with pytest.raises(AssertionError) as raised:
        spec.check(lambda values: 1 / 0, contract=contract).assert_passed()
    assert isinstance(raised.value.__cause__, ZeroDivisionError)


def test_a_function_that_is_wrong_only_once_fails():
    calls = itertools.count()
    assert not spec.check(lambda values: values.max() + (next(calls) == 3), contract=contract)


def test_a_clause_whose_cases_are_vacuous_fails():
    empty = spec.Contract("empty", "f()")
    empty.clause(x=st.integers())(lambda f, x: spec.Outcome(hypotheses={"no": False}, lhs=0, rhs=1))
    assert "met the hypotheses" in str(spec.check(print, contract=empty))


def test_the_seed_fixes_the_cases():
    def cases(seed):
        seen = []
        spec.check(lambda v: seen.append(list(v)) or v.max(), contract=contract, seed=seed, cases=9)
        return seen

    assert cases(1) == cases(1) != cases(2)


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"contract": "tc"}, "total_correlation"),
        ({"contract": None}, "total_correlation"),
        ({"clauses": ["other"]}, "generated, pinned"),
        ({"clauses": []}, "generated, pinned"),
        ({"cases": 0}, "at least 1"),
        ({"function": 3}, r"largest\(values"),
    ],
)
def test_bad_options_are_refused(options, remedy):
    with pytest.raises(ValueError, match=remedy):
        spec.check(**{"function": np.max, "contract": contract, **options})


@pytest.mark.parametrize("name", spec.contract_names())
def test_the_manual_gives_each_contracts_signature(name):
    page = (Path(__file__).parents[3] / "docs/guide/checking.md").read_text(encoding="utf-8")
    call = spec.find_contract(name).signature.partition(" -> ")[0]
    assert f"| `{name}` | `{call}` |" in page


def test_parametrize_makes_a_test_of_each_clause():
    mark = spec.parametrize(lambda values: min(values.max(), 500), contract=contract)
    first, second = mark.args[1]
    assert (first.id, second.id) == ("largest-generated", "largest-pinned")
    first.values[0]()
    with pytest.raises(AssertionError, match="500 == 1000 is false"):
        second.values[0]()
