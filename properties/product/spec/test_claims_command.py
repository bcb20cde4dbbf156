"""`worldlemma claims`, and the manual's page that it generates."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import worldlemma_spec as spec

PAGE = Path(__file__).parents[3] / "docs/reference/claims.md"


def test_the_list_has_every_claim_with_its_status(command):
    rows = command("claims").out.splitlines()
    for claim, row in zip(spec.claims(), rows, strict=False):
        assert re.match(rf"{re.escape(claim.name)} +{claim.status} ", row)
    assert rows[-1].startswith(f"{len(spec.claims())} claims")


def test_the_list_narrows_to_a_paper_and_a_status(command):
    listed = json.loads(command("claims", "audit", "--status", "As-Printed", "--json").out)[
        "claims"
    ]
    assert {(claim["paper"], claim["status"]) for claim in listed} == {("audit", "as printed")}


def test_one_claim_is_shown_in_full(command):
    shown = command("claims", "audit.lemma-a.4-printed").out
    for part in ("refuted", "Lemma A.4", "G(L_Z, L) · LEE", "Hypotheses", "Counterexample", "lhs="):
        assert part in shown
    assert "Use instead: audit.lemma-a.4\n" in shown


def test_json_gives_hypotheses_and_both_sides(command):
    document = json.loads(command("claims", "--json").out)
    by_name = {claim["name"]: claim for claim in document["claims"]}
    assert (document["format"], len(by_name)) == (1, len(spec.claims()))
    gap = by_name["audit.value-gap"]
    assert gap["hypotheses"] == ["π lifts an optimal latent policy"]
    assert (gap["lhs"], gap["relation"]) == ("case.gap(policy)", "<=")
    assert gap["rhs"] == "2 * case.error / (1 - case.gamma)"


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["audit.theorem-25"], "audit.theorem-2.5"),
        (["gronwall"], "audit.gronwall"),
        (["?"], "worldlemma claims"),
        (["--status", "true"], "as-printed"),
        (["audit.eq-2", "--status", "refuted"], "Leave it out"),
        (["--markdown", "--json"], "nothing else"),
    ],
)
def test_bad_input_names_the_remedy(command, arguments, remedy):
    result = command("claims", *arguments)
    assert (result.status, result.out) == (2, "")
    assert remedy in result.err


def test_the_manual_page_is_current(command):
    current = PAGE.read_text(encoding="utf-8") == command("claims", "--markdown").out
    assert current, "run: worldlemma claims --markdown > docs/reference/claims.md"


def test_the_errata_grade_each_refuted_claim(command):
    rows = [line for line in command("claims", "--markdown").out.splitlines() if line[:3] == "| ["]
    assert len(rows) == sum(claim.status is spec.Status.REFUTED for claim in spec.claims())
    assert all(len(re.findall(r"(?<!\\)\|", row)) == 6 for row in rows)
    assert {row.split(" | ")[1] for row in rows} == set(spec.Grade)


def test_a_claim_says_what_was_proved_and_what_it_is_checked_against(command):
    shown = command("claims", "audit.lemma-a.4").out
    assert "Proved by sympy, only that its tight instance is tight:" in shown
    assert "Checked against: the spec alone" in shown
    assert "Used by: audit.value-gap-printed" in command("claims", "audit.eq-4-printed").out


def run_without(modules, code):
    """Run code where importing any of these modules fails, on a terminal that is only ASCII."""
    script = f"import sys; sys.modules.update(dict.fromkeys({modules!r}))\n{code}"
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


def test_the_command_needs_no_slow_import():
    code = "from worldlemma.cli import main; main(['claims', '--json'])"
    output = run_without(["torch", "scipy", "sympy", "hypothesis"], code)
    assert len(json.loads(output)["claims"]) == len(spec.claims())


def test_the_spec_needs_neither_torch_nor_pytest_nor_the_implementation():
    code = (
        "import worldlemma_spec as spec, worldlemma_spec.strategies\n"
        "[spec.find_contract(name) for name in spec.contract_names()]\n"
        "print(spec.check(lambda z: 0.0, contract='total_correlation', shrink=False).passed)"
    )
    assert run_without(["torch", "pytest", "worldlemma"], code).strip() == "False"
