"""The statements of both papers, as code that can judge any implementation.

`audit` and `csr` hold the claims, `strategies` the cases to try them on, and `contracts` what
`check` asks of your own functions. Nothing here imports torch or the implementation.
"""

from worldlemma_spec.catalogue import claims, find_claim
from worldlemma_spec.conformance import Conformance, check, parametrize
from worldlemma_spec.contract import Contract
from worldlemma_spec.contracts import contract_names, find_contract
from worldlemma_spec.failure import Failure
from worldlemma_spec.outcome import Outcome, Verdict, identities
from worldlemma_spec.search import for_all
from worldlemma_spec.statement import Against, Claim, Evidence, Grade, Status, claim, uncheckable

__all__ = [
    "Against",
    "Claim",
    "Conformance",
    "Contract",
    "Evidence",
    "Failure",
    "Grade",
    "Outcome",
    "Status",
    "Verdict",
    "check",
    "claim",
    "claims",
    "contract_names",
    "find_claim",
    "find_contract",
    "for_all",
    "identities",
    "parametrize",
    "uncheckable",
]
