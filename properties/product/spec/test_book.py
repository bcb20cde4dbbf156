"""The book's pages, before MkDocs turns them into a site."""

import posixpath
import re
from xml.etree import ElementTree

import pytest

import worldlemma_spec as spec
from worldlemma_spec.book import mathml, pages


def outline(formula):
    """The structure of the MathML, with its layout left out."""

    def shown(node):
        parts = [shown(child) for child in node]
        if node.tag in ("math", "mrow"):
            return "".join(parts)
        return f"{node.tag[1:]}⟨{'; '.join(parts)}⟩" if parts else node.text or ""

    return " … ".join(map(shown, ElementTree.fromstring(mathml.display(formula))))


@pytest.mark.parametrize(
    ("formula", "structure"),
    [
        ("a + b c / (1 − γ) ≤ d/e", "a+frac⟨bc; 1−γ⟩≤d/e"),
        ("2e / (1 − γ)² · x", "frac⟨2e; sup⟨(1−γ); 2⟩⟩⋅x"),
        ("sup |f| / |x|^b", "supfrac⟨|f|; sup⟨|x|; b⟩⟩"),
        ("√ᾱ_δ x + √(1 − p)", "sqrt⟨sub⟨over⟨α; ¯⟩; δ⟩⟩x+sqrt⟨1−p⟩"),
        ("E|x − y|² ≤ p(x | y)", "Esup⟨|x−y|; 2⟩≤p(x|y)"),
        ("‖d‖∞ = max_a d_ij^(1/p)", "sub⟨‖d‖; ∞⟩=under⟨max; a⟩subsup⟨d; ij; 1/p⟩"),
        ("V* > p_k₀    for all s", "sup⟨V; ∗⟩>sub⟨p; sub⟨k; 0⟩⟩ … foralls"),
        ("one slope / another", "oneslope/another"),
    ],
)
def test_formulas_keep_their_meaning(formula, structure):
    assert outline(formula) == structure


@pytest.mark.parametrize("formula", ["f(x", "x)", "|x"])
def test_a_stray_bracket_is_refused(formula):
    with pytest.raises(ValueError, match=re.escape(formula)):
        mathml.display(formula)


def test_every_claim_has_its_place_and_every_link_arrives(monkeypatch):
    monkeypatch.setattr(pages, "_result", lambda evidence: "")  # the properties run the evidence
    book = {path: text for part in pages.sections().values() for path, text in part.items()}
    places = {
        f"{path}#{name}" for path, text in book.items() for name in re.findall(r"\{#(.*?)\}", text)
    }
    refuted = [claim for claim in spec.claims() if claim.repair]
    assert len(places) == len(spec.claims()) + len(refuted)
    assert book["spec/errata.md"].count('class="pair"') == len(refuted)
    for path, text in book.items():
        for link in re.findall(r"\]\((\S+\.md#\S+?)\)", text):
            assert posixpath.normpath(posixpath.join(posixpath.dirname(path), link)) in places
        for formula in re.findall(r"<math.*?</math>", text):
            assert not {"_", "^", "*"} & {
                node.text for node in ElementTree.fromstring(formula).iter("mi")
            }
