"""An arbitrary replay and an arbitrary agent, with no structure for a slip to hide behind."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Normal

from worldlemma.audit.measures.estimate import NotMeasurable, Unmeasured
from worldlemma.audit.measures.examination import Examination, Method
from worldlemma.audit.measures.sample import ReplaySample
from worldlemma.protocols import Clips, Trace, Traits

D, S, A, DISCOUNT, USUAL_REWARD = 3, 4, 2, 0.8, 0.25
WARM_UP, FEWEST = 4, 8

_random = np.random.default_rng(0)
SEE, MOVE, PUSH, SHOW, ACT, HEADS = (
    torch.tensor(_random.normal(size=shape), dtype=torch.float32)
    for shape in [(D, S), (S, S), (A, S), (S, D), (S, A), (S, 3)]
)


def clips(count=21, length=15, seed=1):
    """A fifth of the rewards are rare ones, of either sign. Some resets follow a terminal frame."""
    random, shape = np.random.default_rng(seed), (count, length)
    first = random.random(shape) < 0.12
    first[:, 0] = True
    rewards = np.where(random.random(shape) < 0.2, 2 * random.normal(size=shape), USUAL_REWARD)
    return Clips(
        np.float32(1 + 0.4 * random.normal(size=(*shape, D)).cumsum(1)),
        np.float32(random.uniform(-1, 2, (*shape, A))),
        np.float32(rewards),
        first,
        None,
        np.roll(first, -1, 1) & (random.random(shape) < 0.6),
    )


def events(count=30):
    """Two thirds end on a rare reward, and the first on a reset, which must not count."""
    made = clips(count, 6, seed=2)
    made.rewards[:, -1] = USUAL_REWARD + np.sin(np.arange(1, count + 1)) * (
        np.arange(count) % 3 < 2
    )
    made.is_first[:, -1] = np.arange(count) == 0
    made.is_terminal[:, -1] = np.arange(count) % 2 == 0
    return made


def agent(luck=0.0, **changes):
    """Its dynamics have noise of size `luck`. A change to None takes that part away."""
    parts = {
        "encode": lambda inputs: (inputs @ SEE).tanh(),
        "posterior": lambda inputs, _context: inputs,
        "imagine": lambda s, a: (
            (0.9 * s + 0.2 * s @ MOVE + 0.1 * a @ PUSH).tanh() + luck * torch.randn_like(s)
        ),
        "decode": lambda s: s @ SHOW,
        "predict_reward": lambda s: 2 + s @ HEADS[:, 0],
        "predict_continuation": lambda s: (2 + s @ HEADS[:, 1]).sigmoid(),
        "value": lambda s: 3 * s @ HEADS[:, 2],
        "policy": lambda s: Normal(s @ ACT, 0.7),
        "traits": Traits(discount=DISCOUNT),
        "traced": lambda state: {},
    } | changes
    made = SimpleNamespace(**{name: part for name, part in parts.items() if part is not None})

    def trace(inputs, _actions, _rewards, _is_first, extras=None):
        state = made.encode(inputs)
        decoded = made.decode(state) if parts["decode"] else None
        found = Trace(state, state[..., :2], 0.5 * state[..., 2:], decoded, state=state)
        return replace(found, **made.traced(state))

    made.trace = trace
    return made


def examine(made=None, replay=None, rare=None):
    replay = clips() if replay is None else replay
    sample = ReplaySample(replay, rare or events())
    cpu = torch.device("cpu")
    return Examination(made or agent(), None, None, replay, sample, Method(seed=3), cpu)


def scored(replay):
    return ~replay.is_first & (np.arange(replay.is_first.shape[1]) >= WARM_UP)


def applied(part, *arrays):
    """A part of the agent on arrays with any leading axes."""
    tensors = [torch.tensor(np.float32(x)).flatten(0, -2) for x in arrays]
    found = part(*tensors).double().numpy()
    return found.reshape(*np.shape(arrays[0])[:-1], *found.shape[1:])


def states(made, replay, *, imagined=False):
    seen = applied(made.encode, replay.observations)
    return applied(made.imagine, np.roll(seen, 1, 1), replay.actions) if imagined else seen


def centred(values, counted):
    return values - np.mean(values[counted], 0, np.float64)


def ratio(above, below, counted, within=(-np.inf, np.inf)):
    """Σ above / Σ below over the counted steps, and the ends of its interval by the delta method.

    Clips are the independent samples. The interval of a ratio that cannot be negative stops at 0.
    """
    kept = np.any(counted, 1)
    a, b = (np.where(counted, x, 0).sum(1, np.float64)[kept] for x in (above, below))
    value = a.sum() / b.sum()
    reach = stats.t.ppf(0.975, len(a) - 1) * stats.sem(a - value * b) / b.mean()
    lowest = max(within[0], 0 if a.min() >= 0 else -np.inf)
    return np.array([value, max(value - reach, lowest), min(value + reach, within[1])])


def r_squared(errors, baseline, counted):
    return 1 - ratio(errors, baseline, counted)[[0, 2, 1]]


def assert_estimates(figures, **expected):
    """Agents answer in float32."""
    for name, numbers in expected.items():
        found = figures[name].value, *figures[name].interval
        assert found == pytest.approx(tuple(numbers), rel=1e-4, abs=1e-6), name


def refusal(family, examination, name):
    """Why the family gives no such measure. Empty if it gives one."""
    try:
        found = family.measure(examination).figures[name]
    except NotMeasurable as error:
        return str(error)
    return found.reason if isinstance(found, Unmeasured) else ""
