"""What a check found, in a form that a test can state."""

import worldlemma_spec as spec

EVEN_BINS = ["between_bins", "on_a_bin", "beyond_the_ends"]


def findings(function, contract, **options):
    """For each clause that fails, the names of the mistakes that it matches."""
    result = spec.check(function, contract=contract, **{"cases": 8, "shrink": False, **options})
    assert all(failure.outcome is not None for failure in result.failures), str(result)
    return {f.clause: [mistake.name for mistake in f.mistakes] for f in result.failures}


def matching(mistake, *clauses):
    """The findings in which each of these clauses matches this mistake alone."""
    return {clause: [mistake] for clause in clauses}
