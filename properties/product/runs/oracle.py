"""The five layouts' forward passes in plain NumPy, written apart from the model under test.

A weight is drawn when it is first used, under the trainer's name and in the trainer's layout.
So one pass gives both a checkpoint's weights and the outputs that a reader must reproduce.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

STEPS = 5
IS_FIRST = np.array([True, False, False, True, False])


@dataclass(frozen=True)
class Shape:
    """The settings of a run. A layout ignores those that its trainer lacks."""

    image: tuple | None = (16, 16, 3)
    vectors: dict = field(default_factory=dict)
    """Sizes by key, in the environment's order."""
    actions: int = 3
    continuous: bool = False
    channels: tuple = (4, 6)
    kernel: int = 4
    deter: int = 8
    hidden: int = 5
    groups: int = 3
    classes: int = 4
    layers: int = 2
    bins: int = 255
    activation: str = "silu"
    normed: bool = True
    unimix: float = 0.01
    strided: bool = False
    outer: bool = False
    absolute: bool = False
    sigmoid: bool = False
    learned_start: bool = True
    residual_blocks: int = 0
    blocks: int = 2
    gaussian: bool = False
    decoder: bool = True
    horizon: int = 333
    folded: bool = True
    """Whether the continuation head is trained on the discounted flag."""
    value_norm: str | None = None
    """"moments" or "range"."""


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def symlog(x):
    return np.sign(x) * np.log1p(np.abs(x))


def symexp(x):
    return np.sign(x) * np.expm1(np.abs(x))


def softmax(logits, unimix=0.0):
    odds = np.exp(logits)
    return (1 - unimix) * odds / odds.sum(-1, keepdims=True) + unimix / logits.shape[-1]


ACTIVATIONS = {
    "silu": lambda x: x * sigmoid(x),
    "relu": lambda x: np.maximum(x, 0),
    "elu": lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
}


def correlate(x, kernel, *, stride=1, before=None, out=None):
    """x (B, H, W, I) with kernel (k, k, I, O), after `before` rows of zeros; SAME by default."""
    k = len(kernel)
    out = out or [-(-n // stride) for n in x.shape[1:3]]
    totals = [max((o - 1) * stride + k - n, 0) for o, n in zip(out, x.shape[1:3], strict=True)]
    pads = [(t // 2 if before is None else before, k + 1) for t in totals]
    windows = sliding_window_view(np.pad(x, [(0, 0), *pads, (0, 0)]), (k, k), (1, 2))
    windows = windows[:, ::stride, ::stride][:, : out[0], : out[1]]
    return np.tensordot(windows, kernel, ([4, 5, 3], [0, 1, 2]))


def spread(x, offset=0):
    """x on every second row and column of a grid of zeros."""
    grid = np.zeros((len(x), 2 * x.shape[1], 2 * x.shape[2], x.shape[3]))
    grid[:, offset::2, offset::2] = x
    return grid


def gated(gates, deter):
    reset, candidate, update = np.split(gates, 3, -1)
    update = sigmoid(update - 1)
    return update * np.tanh(sigmoid(reset) * candidate) + (1 - update) * deter


class Oracle:
    """What the layouts share. Subclasses say how each part is named and wired."""

    names = ("/kernel", "/bias", "/scale", "/bias")
    jax, eps, centred = True, 1e-3, True
    vector_first = False
    allows_gaussian = False

    def __init__(self, shape, seed=0):
        self.s, self.random, self.weights = shape, np.random.default_rng(seed), {}
        self.act = ACTIVATIONS[shape.activation]
        self.gaussian = shape.gaussian and self.allows_gaussian
        self.stoch = shape.groups * (1 if self.gaussian else shape.classes)
        self.statistics = self.stoch * (2 if self.gaussian else 1)

    def draw(self, name, shape, scale=0.3, mean=0.0):
        if name not in self.weights:
            self.weights[name] = (mean + scale * self.random.normal(size=shape)).astype(np.float32)
        return self.weights[name].astype(np.float64)

    def biased(self, name, y, bias=True):
        return y + self.draw(name + self.names[1], y.shape[-1:]) if bias else y

    def dense(self, name, x, size, bias=True):
        shape = (x.shape[-1], size) if self.jax else (size, x.shape[-1])
        weight = self.draw(name + self.names[0], shape, x.shape[-1] ** -0.5)
        return self.biased(name, x @ (weight if self.jax else weight.T), bias)

    def kernel(self, name, x, size, order, k=None):
        """As (k, k, I, O), having been stored in `order`."""
        k = k or self.s.kernel
        sizes = {"h": k, "w": k, "i": x.shape[-1], "o": size}
        stored = self.draw(
            name + self.names[0], [sizes[a] for a in order], (k * k * sizes["i"]) ** -0.5
        )
        return np.einsum(f"{order}->hwio", stored)

    def norm(self, name, x):
        if not self.s.normed:
            return x
        x = x - x.mean(-1, keepdims=True) if self.centred else x
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + self.eps)
        x = x * self.draw(name + self.names[2], x.shape[-1:], mean=1.0)
        return x + self.draw(name + self.names[3], x.shape[-1:]) if self.centred else x

    def unit(self, layer, norm, x, size=None):
        return self.act(self.norm(norm, self.dense(layer, x, size or self.s.hidden, self.bias)))

    def mlp(self, layer, norm, x):
        for i in range(self.s.layers):
            x = self.unit(layer(i), norm(i), x)
        return x

    def belief(self, outputs):
        if self.gaussian:
            mean, raw = np.split(outputs, 2, -1)
            return np.stack([mean, 2 * sigmoid(raw / 2) + 0.1], -1)
        return softmax(outputs.reshape(len(outputs), self.s.groups, -1), self.s.unimix)

    def policy(self, first, second, unimix):
        """From the actor's output layers. Only continuous actions call for the second."""
        if not self.s.continuous:
            return {"policy_probs": softmax(first, unimix)}
        return {"policy_mean": np.tanh(first), "policy_std": 0.9 * sigmoid(second() + 2) + 0.1}

    def binned(self, name, x, outputs=None):
        """The probabilities of a critic's bins, which a bias keeps from the extreme ones."""
        outputs = outputs or self.s.bins
        self.draw(name + self.names[1], (outputs,), mean=-2 * np.abs(np.linspace(-20, 20, outputs)))
        return softmax(self.dense(name, x, outputs)[:, : self.s.bins])

    def symlog_value(self, name, x):
        return symexp(self.binned(name, x) @ np.linspace(-20, 20, self.s.bins))

    def one_hot(self, indices):
        return np.eye(self.s.classes)[indices].reshape(len(indices), -1)

    def start(self, name=None):
        if name is None or not self.s.learned_start:
            return np.zeros((1, self.s.deter)), np.zeros((1, self.stoch))
        deter = np.tanh(self.draw(name, self.start_shape)).reshape(1, -1)
        prior = self.belief(self.prior(deter))
        return deter, prior[..., 0] if self.gaussian else self.one_hot(prior.argmax(-1))

    @property
    def start_shape(self):
        return (self.s.deter,)

    @property
    def folded(self):
        return 1

    @property
    def vector_keys(self):
        return sorted(self.s.vectors)

    @property
    def grid(self):
        halvings = len(self.s.channels) - self.s.outer
        return (self.s.image[0] >> halvings, self.s.image[1] >> halvings, self.s.channels[-1])

    def run(self):
        """Random experience, and the trainer's outputs on it."""
        s, random = self.s, self.random
        found = {"is_first": IS_FIRST, "reward": random.normal(size=STEPS).astype(np.float32)}
        found["observations"] = {
            key: 3 * random.normal(size=(STEPS, size)).astype(np.float32)
            for key, size in s.vectors.items()
        }
        chosen = np.eye(s.actions)[random.integers(s.actions, size=STEPS)]
        actions = 2 * random.normal(size=chosen.shape) if s.continuous else chosen
        found["prev_action"] = actions.astype(np.float32)
        parts = []
        if s.image:
            found["image"] = random.integers(256, size=(STEPS, *s.image), dtype=np.uint8)
            parts.append(self.encode(found["image"] / 255 - 0.5))
        if s.vectors:
            found["vector"] = np.hstack([found["observations"][key] for key in self.vector_keys])
            parts.append(self.encode_vector(symlog(found["vector"])))
        embedding = np.hstack(parts[::-1] if self.vector_first else parts)
        rows = []
        for t, first in enumerate(IS_FIRST):
            deter, stoch = self.start() if first else rows[-1][:2]
            deter = self.cell(deter, stoch, found["prev_action"][t, None] * (not first))
            seen = embedding[t, None] if s.absolute else np.hstack([deter, embedding[t, None]])
            stoch = self.one_hot(random.integers(s.classes, size=(1, s.groups)))
            stoch = random.normal(size=(1, s.groups)) if self.gaussian else stoch
            rows.append((deter, stoch, self.belief(self.posterior(seen))))
        deter, stoch, posterior = map(np.concatenate, zip(*rows, strict=True))
        if s.vectors and s.decoder:
            found["recon_extras" if s.image else "recon"] = symexp(self.decode_vector(deter, stoch))
        if s.image and s.decoder:
            found["recon"] = self.decode(deter, stoch)
        reward, going_on = self.heads(deter, stoch)
        found |= self.behaviour(deter, stoch)
        return found | {
            "embed": parts[0],
            "deter": deter,
            "stoch": stoch,
            "post_probs": posterior,
            "prior_probs": self.belief(self.prior(deter)),
            "imagined_deter": self.cell(deter, stoch, found["prev_action"]),
            "continuation": np.minimum(sigmoid(going_on[:, 0]) / self.folded, 1),
            "reward_logits": reward,
            "cont_prob": sigmoid(going_on[:, 0]),
        }

    def vector_heads(self, name, x):
        return np.hstack([self.dense(name(k), x, self.s.vectors[k]) for k in self.vector_keys])
