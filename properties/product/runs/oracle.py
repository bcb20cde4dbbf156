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


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def symlog(x):
    return np.sign(x) * np.log1p(np.abs(x))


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

    def __init__(self, shape, seed=0):
        self.s, self.random, self.weights = shape, np.random.default_rng(seed), {}
        self.act = ACTIVATIONS[shape.activation]
        self.stoch = shape.groups * shape.classes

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

    def probabilities(self, logits):
        odds = np.exp(logits.reshape(len(logits), self.s.groups, self.s.classes))
        return (1 - self.s.unimix) * odds / odds.sum(
            -1, keepdims=True
        ) + self.s.unimix / self.s.classes

    def one_hot(self, indices):
        return np.eye(self.s.classes)[indices].reshape(len(indices), -1)

    def start(self, name=None):
        if name is None or not self.s.learned_start:
            return np.zeros((1, self.s.deter)), np.zeros((1, self.stoch))
        deter = np.tanh(self.draw(name, self.start_shape)).reshape(1, -1)
        return deter, self.one_hot(self.probabilities(self.prior(deter)).argmax(-1))

    @property
    def start_shape(self):
        return (self.s.deter,)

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
            rows.append((deter, stoch, self.probabilities(self.posterior(seen))))
        deter, stoch, posterior = map(np.concatenate, zip(*rows, strict=True))
        vector = self.decode_vector(deter, stoch) if s.vectors else None
        reward, going_on = self.heads(deter, stoch)
        return found | {
            "embed": parts[0],
            "deter": deter,
            "stoch": stoch,
            "post_probs": posterior,
            "prior_probs": self.probabilities(self.prior(deter)),
            "recon": self.decode(deter, stoch)
            if s.image
            else np.sign(vector) * np.expm1(abs(vector)),
            "reward_logits": reward,
            "cont_prob": sigmoid(going_on[:, 0]),
        }

    def vector_heads(self, name, x):
        return np.hstack([self.dense(name(k), x, self.s.vectors[k]) for k in self.vector_keys])
