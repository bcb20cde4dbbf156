"""TorchRL's estimators and its parts of DreamerV3. Its `done` is either flag."""

from functools import partial

import pytest
import torch

import worldlemma_spec as spec
from properties.product.spec.libraries.findings import EVEN_BINS, findings, matching

pytest.importorskip("torchrl", reason="TorchRL is not installed: run `tox -e libraries`")
from tensordict import TensorDict
from torchrl.data.postprocs import MultiStep
from torchrl.modules.functional import symexp, symlog
from torchrl.modules.models.model_based import two_hot_encode
from torchrl.objectives import categorical_kl_balanced, categorical_kl_terms
from torchrl.objectives.tdmpc2 import symlog_two_hot
from torchrl.objectives.value import functional

VECTORISED = {
    "gae": functional.vec_generalized_advantage_estimate,
    "lambda_returns": functional.vec_td_lambda_return_estimate,
}


def never_zero(function):
    """A λ within the contracts' tolerance of 0, and above the 1e-7 at which TorchRL cuts off."""
    return lambda *arrays, gamma, lam: function(*arrays, gamma=gamma, lam=lam or 1e-6)


def columns(*arrays):
    return [torch.tensor(array)[None, :, None] for array in arrays]


def gae(estimate, rewards, values, next_values, terminated, truncated, *, gamma, lam):
    arrays = columns(values, next_values, rewards, terminated | truncated, terminated)
    return estimate(gamma, lam, *arrays)[0].flatten()


def lambda_returns(estimate, rewards, next_values, terminated, truncated, *, gamma, lam):
    arrays = columns(next_values, rewards, terminated | truncated, terminated)
    return estimate(gamma, lam, *arrays).flatten()


def n_step(rewards, next_values, terminated, truncated, *, gamma, n, flag="terminated"):
    """`MultiStep` moves what is under "next" forwards, all but its own `done_keys`."""
    keys = "reward", "value", "done", "terminated", "truncated", "moved_terminated"
    arrays = columns(
        rewards, next_values, terminated | truncated, terminated, truncated, terminated
    )
    steps = TensorDict({"next": dict(zip(keys, arrays, strict=True))}, [1, len(rewards)])
    steps = MultiStep(gamma, n)(steps)
    future = steps["gamma"][..., None] * ~steps["next", flag] * steps["next", "value"]
    return (steps["next", "reward"] + future).flatten()


def coding(x):
    return {"symlog": symlog(torch.tensor(x)), "symexp": symexp(torch.tensor(x))}


def two_hot(values, bins):
    return two_hot_encode(torch.tensor(values), torch.tensor(bins))


def tdmpc2_two_hot(values, bins):
    return symlog_two_hot(symexp(torch.tensor(values))[:, None], bins[0], bins[-1], len(bins))


def kl_terms(q, p, dynamics, representation, free_nats):
    terms = categorical_kl_terms(q, p, free_nats, unimix=0.0)
    return dynamics * terms[0] + representation * terms[1]


def kl_balanced(q, p, dynamics, representation, free_nats):
    """It takes one weight, and averages over the groups."""
    total = dynamics + representation
    return total * q.shape[1] * categorical_kl_balanced(q, p, dynamics / total, free_nats)


def balance(loss_of, posterior, prior, **weights):
    q, p = (torch.tensor(logits, requires_grad=True) for logits in (posterior, prior))
    loss = loss_of(q, p, **weights)
    loss.backward()
    return {"loss": loss, "posterior_gradient": q.grad, "prior_gradient": p.grad}


@pytest.mark.parametrize(
    ("contract", "function", "clauses"),
    [
        ("gae", partial(gae, functional.generalized_advantage_estimate), None),
        ("gae", never_zero(partial(gae, VECTORISED["gae"])), None),
        ("lambda_returns", partial(lambda_returns, functional.td_lambda_return_estimate), None),
        ("lambda_returns", never_zero(partial(lambda_returns, VECTORISED["lambda_returns"])), None),
        ("n_step", partial(n_step, flag="moved_terminated"), None),
        ("symlog", coding, None),
        ("two_hot", two_hot, None),
        ("two_hot", tdmpc2_two_hot, EVEN_BINS),
        ("kl_balancing", partial(balance, kl_terms), None),
    ],
)
def test_it_conforms(contract, function, clauses):
    assert findings(function, contract, clauses=clauses) == {}


def test_its_other_kl_has_the_free_nats_that_its_docstring_warns_of():
    found = findings(partial(balance, kl_balanced), "kl_balancing")
    assert found == {"spares_the_free_nats": ["gives the free nats to each group"]}


@pytest.mark.parametrize("adapter", [gae, lambda_returns])
def test_the_vectorised_estimators_raise_at_a_lambda_of_zero(adapter):
    function = partial(adapter, VECTORISED[adapter.__name__])
    (failure,) = spec.check(function, contract=adapter.__name__, fail_fast=True).failures
    assert isinstance(failure.error, IndexError)
    assert failure.inputs["lam"] == 0


def test_multi_step_leaves_each_flag_at_its_own_step():
    assert findings(n_step, "n_step") == matching(
        "masks the value by the first step's flag", "stops_at_termination", "any_endings"
    )
