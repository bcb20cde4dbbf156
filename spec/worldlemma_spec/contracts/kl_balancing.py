"""KL balancing

Dreamer pulls its prior p towards its posterior q harder than q towards p, and not at all once
they are close (Hafner et al., "Mastering Diverse Domains through World Models"). sg stops the
gradient, and each KL is summed over a state's G categorical groups.

    loss = mean( β_dyn max(free, KL(sg(q) ‖ p)) + β_rep max(free, KL(q ‖ sg(p))) )

The two terms have the same value, so a misplaced sg shows only in the gradients. The function
returns those too, with respect to the logits. q and p are their softmax, with no uniform mixture.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from hypothesis import strategies as st

from worldlemma_spec.contract import Contract
from worldlemma_spec.contracts._returns import agrees
from worldlemma_spec.outcome import Array, Outcome
from worldlemma_spec.strategies.laws import lattice
from worldlemma_spec.subject import Subject

contract = Contract(
    "kl_balancing",
    "balance(posterior, prior, dynamics=, representation=, free_nats=)"
    " -> loss, posterior_gradient and prior_gradient, for logits of shape (B, G, K)",
)


def _divergences(posterior: Array, prior: Array) -> tuple[Array, Array, Array]:
    """Each group's KL(q ‖ p), shape (B, G, 1), and its gradients in the logits of q and of p."""
    q, p = (np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True) for x in (posterior, prior))
    kl = (q * np.log(q / p)).sum(axis=-1, keepdims=True)
    return kl, q * (np.log(q / p) - kl), p - q


def _answer(loss: Any, posterior_gradient: Array, prior_gradient: Array) -> dict[str, Any]:
    return {
        "loss": loss,
        "posterior_gradient": posterior_gradient,
        "prior_gradient": prior_gradient,
    }


def balance(
    posterior: Array, prior: Array, *, dynamics: float, representation: float, free_nats: float
) -> dict[str, Any]:
    """The reference, with gradients in closed form."""
    kl, at_posterior, at_prior = _divergences(posterior, prior)
    states = kl.sum(axis=1, keepdims=True)
    share = (states > free_nats) / len(kl)
    return _answer(
        (dynamics + representation) * np.maximum(states, free_nats).mean(),
        representation * share * at_posterior,
        dynamics * share * at_prior,
    )


def _judge(function: Subject, logits: Array, **weights: Any) -> Iterator[Outcome]:
    answer, expected = function(*logits, **weights), balance(*logits, **weights)
    yours = {name: answer.field(name).array(np.shape(due)) for name, due in expected.items()}
    for name, due in expected.items():
        yield agrees(name, yours[name], due)


def _logits(*shape: int) -> Array:
    """Posterior and prior, ever further apart from one state to the next."""
    posterior, change = np.random.default_rng(0).standard_normal((2, *shape))
    reach = np.linspace(0.2, 2.5, shape[0])[:, None, None]
    return np.stack([posterior, posterior + reach * change]).round(2)


_WEIGHTS: dict[str, Any] = {
    "dynamics": st.sampled_from([1.0, 0.5, 0.8]),
    "representation": st.sampled_from([0.1, 0.2, 0.0]),
}
_DREAMER = {"dynamics": 0.5, "representation": 0.1}


@contract.clause(
    logits=lattice((2, 1, 1, 2), -2, 2) | lattice((2, 2, 2, 3), -2, 2),
    pinned=[{"logits": _logits(4, 3, 5), **_DREAMER}],
    effort=0.5,
    **_WEIGHTS,
)
def balances_the_gradients(function: Subject, **case: Any) -> Iterator[Outcome]:
    """With no free nats, `dynamics` weighs the prior's gradient and `representation` the other."""
    return _judge(function, **case, free_nats=0.0)


@contract.clause(
    logits=lattice((2, 2, 2, 2), -2, 2),
    free_nats=st.sampled_from([1.0, 0.3]),
    pinned=[{"logits": _logits(4, 3, 5), "free_nats": 1.0, **_DREAMER}],
    effort=0.5,
    **_WEIGHTS,
)
def spares_the_free_nats(function: Subject, **case: Any) -> Iterator[Outcome]:
    """A state whose KL, summed over groups, is below `free_nats` counts as that and has no pull."""
    return _judge(function, **case)


def _reweighed(on_posterior: float, on_prior: float, *logits: Array, **options: Any) -> Any:
    """The right loss, with other weights on the gradients."""
    changed: dict[str, Any] = options | {"representation": on_posterior, "dynamics": on_prior}
    return balance(*logits, **changed) | {"loss": balance(*logits, **options)["loss"]}


@contract.mistake("has no stop-gradient on the posterior")
def _posterior_pulled(*logits: Array, **options: Any) -> Any:
    """The dynamics term then drags the posterior to the prior. Detach the posterior in it."""
    both = options["dynamics"] + options["representation"]
    return _reweighed(both, options["dynamics"], *logits, **options)


@contract.mistake("has no stop-gradient on the prior")
def _prior_pulled(*logits: Array, **options: Any) -> Any:
    """Detach the prior in the representation term."""
    both = options["dynamics"] + options["representation"]
    return _reweighed(options["representation"], both, *logits, **options)


@contract.mistake("stops no gradient")
def _plain_kl(*logits: Array, **options: Any) -> Any:
    """That is one plain KL. Detach the posterior in one term and the prior in the other."""
    both = options["dynamics"] + options["representation"]
    return _reweighed(both, both, *logits, **options)


@contract.mistake("swaps the two stop-gradients")
def _swapped(*logits: Array, **options: Any) -> Any:
    """The dynamics term trains the prior, so it is the one that detaches the posterior."""
    return _reweighed(options["dynamics"], options["representation"], *logits, **options)


@contract.mistake("takes KL(prior ‖ posterior)")
def _reversed(posterior: Array, prior: Array, **options: Any) -> Any:
    """Both terms are KL(posterior ‖ prior)."""
    swapped = {"dynamics": options["representation"], "representation": options["dynamics"]}
    loss, at_prior, at_posterior = balance(prior, posterior, **options | swapped).values()
    return _answer(loss, at_posterior, at_prior)


@contract.mistake("averages over the groups")
def _group_mean(posterior: Array, prior: Array, *, free_nats: float, **weights: Any) -> Any:
    """A state's KL is the sum over its groups."""
    groups = posterior.shape[1]
    summed = balance(posterior, prior, free_nats=groups * free_nats, **weights)
    return {name: value / groups for name, value in summed.items()}


@contract.mistake("gives the free nats to each group")
def _free_per_group(posterior: Array, prior: Array, **options: Any) -> Any:
    """Sum over the groups first, and then take the maximum."""
    _, groups, classes = posterior.shape
    apart = balance(posterior.reshape(-1, 1, classes), prior.reshape(-1, 1, classes), **options)
    loss, *gradients = (groups * value for value in apart.values())
    return _answer(loss, *(gradient.reshape(posterior.shape) for gradient in gradients))


@contract.mistake("applies the free nats to the batch's mean")
def _free_per_batch(*logits: Array, free_nats: float, **weights: Any) -> Any:
    """DreamerV2 offers that. In DreamerV3 the maximum is taken for each state."""
    loss, *gradients = balance(*logits, free_nats=0, **weights).values()
    floor = free_nats * sum(weights.values())
    return _answer(max(loss, floor), *((loss > floor) * gradient for gradient in gradients))


@contract.mistake("subtracts the free nats")
def _subtracted(*logits: Array, free_nats: float, **weights: Any) -> Any:
    """The gradients are right, but the loss logged is lower than DreamerV3's by a constant."""
    right = balance(*logits, free_nats=free_nats, **weights)
    return right | {"loss": right["loss"] - free_nats * sum(weights.values())}


@contract.mistake("ignores the free nats")
def _none_free(*logits: Array, free_nats: float, **weights: Any) -> Any:
    """Take max(free_nats, KL) for each state."""
    return balance(*logits, free_nats=0, **weights)
