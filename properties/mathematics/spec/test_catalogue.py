"""Every claim of both papers carries the evidence that its status calls for, and it all runs."""

import graphlib
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

import worldlemma_spec as spec
from worldlemma_spec import Against, Status, catalogue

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
        assert claim.grade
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


def test_proofs_rest_on_claims_that_exist_and_never_on_themselves():
    graph = {claim.name: claim.uses for claim in CLAIMS}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


def test_a_repair_rests_on_nothing_refuted():
    refuted = {claim.name for claim in CLAIMS if claim.status is Status.REFUTED}
    assert refuted == {claim.name for claim in CLAIMS if claim.grade}
    assert not [c for c in CLAIMS if c.status is Status.REPAIRED and refuted & {*c.uses}]


def test_a_claim_is_checked_against_what_it_says():
    """A claim that names more than the spec is called where the implementation is.

    That its arguments come from the implementation is for a reader of the property to see.
    """
    suite, contracts = Path(__file__).parents[1], Path(spec.__file__).with_name("contracts")
    texts = {path.name: path.read_text("utf-8") for path in contracts.glob("*.py")}
    for path in suite.rglob("test_*.py"):
        text = path.read_text("utf-8")
        if re.search(r"^from (worldlemma\b|experiments|.*\.(solver|auditor) )", text, re.MULTILINE):
            texts[str(path.relative_to(suite))] = text
    trained = (
        "theorems/test_trained_models.py",
        "theorems/test_nonlinear_encoders.py",
        "denoiser.py",
    )
    searched = {Against.SHIPPED: "".join(texts.values())}
    searched[Against.TRAINED] = "".join(texts[name] for name in trained)
    assert not [
        claim
        for claim in CLAIMS
        if claim.against in searched
        and not re.search(rf"\b{claim.function.__name__}\b", searched[claim.against])
    ]
