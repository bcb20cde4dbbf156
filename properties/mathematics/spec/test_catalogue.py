"""Every claim of both papers carries the evidence that its status calls for, and it all runs."""

import pkgutil
import re
from importlib import import_module

import pytest

import worldlemma_spec as spec
from worldlemma_spec import Status, catalogue

CLAIMS = spec.claims()
each_claim = pytest.mark.parametrize("claim", CLAIMS, ids=lambda claim: claim.name)


@pytest.mark.parametrize(
    "evidence",
    [pytest.param(item, id=f"{c.name}-{item.name}") for c in CLAIMS for item in c.evidence],
)
def test_evidence(evidence):
    evidence.verify()
    assert evidence.description


@each_claim
def test_status_is_backed_by_evidence(claim):
    kinds = {item.kind for item in claim.evidence}
    if claim.status is Status.REFUTED:
        assert "counterexample" in kinds
        assert spec.find_claim(claim.repair).status is not Status.REFUTED
        assert not claim.statement.rpartition("\n\n")[2].startswith(" "), "end on what is wrong"
    elif not claim.checkable:
        assert claim.status in (Status.ASYMPTOTIC, Status.PREMISE)
        assert claim.statement, "say why no finite check exists"
    elif claim.status is Status.PREMISE:
        assert "counterexample" in kinds
        assert kinds & {"example", "tight"}
    else:
        assert kinds
        assert "counterexample" not in kinds
        if claim.sides and claim.sides[1] == "<=" and claim.status is not Status.ASYMPTOTIC:
            assert "tight" in kinds or re.search(
                r"not\s+tight|never\s+tight|loose", claim.statement
            )


def test_names_are_distinct_and_belong_to_their_paper():
    assert len({claim.name.replace(".", "") for claim in CLAIMS}) == len(CLAIMS)
    for paper in catalogue.PAPERS:
        assert all(re.fullmatch(rf"{paper}\.[a-z0-9.-]+", c.name) for c in spec.claims(paper))


@pytest.mark.parametrize("paper", catalogue.PAPERS)
def test_no_claim_is_left_out_of_the_chapters(paper):
    package = import_module(f"worldlemma_spec.{paper}")
    names = [
        module.name for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    ]
    defined = {claim for name in names for claim in catalogue.claims_in(import_module(name))}
    assert defined == set(spec.claims(paper))


@pytest.mark.parametrize(
    "statement",
    [
        *("Definition 2.1", "Definition 2.2", "Definition 2.3", "Assumption 2.4", "Theorem 2.5"),
        *("Assumption A.1", "Lemma A.2", "Assumptions A.3 and A.5", "Lemma A.4", "Proposition 1"),
        *("Corollaries 1 and 2", "Eqs. 8 and 9"),
        *(f"Eq. {number}" for number in (1, 2, 3, 4, 5, 6, 7, 10, 11, 12)),
    ],
)
def test_each_numbered_statement_of_the_auditing_paper_has_a_claim(statement):
    assert any(re.search(rf"{re.escape(statement)}\b", c.source) for c in spec.claims("audit"))


def test_statements_refer_only_to_claims_that_exist():
    mentioned = {
        name.rstrip(".")
        for claim in CLAIMS
        for name in re.findall(r"(?<![\w.])(?:audit|csr)\.[a-z][a-z0-9.-]*", claim.statement)
    }
    assert mentioned
    assert mentioned <= {claim.name for claim in CLAIMS}
