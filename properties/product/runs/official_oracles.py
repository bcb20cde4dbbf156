"""The three layouts of the official trainer."""

import numpy as np

from properties.product.runs.oracle import Oracle, correlate, gated, sigmoid, spread, symexp


class Current(Oracle):
    eps, centred, vector_first, bias = 1e-4, False, True, True

    def blockwise(self, name, x, size):
        x = x.reshape(len(x), self.s.blocks, -1)
        shape = (*x.shape[1:], size // self.s.blocks)
        y = np.einsum("bgi,gio->bgo", x, self.draw(name + "/kernel", shape, shape[1] ** -0.5))
        return self.biased(name, y.reshape(len(x), -1))

    def conv(self, name, x, size, **options):
        return self.biased(name, correlate(x, self.kernel(name, x, size, "hwio"), **options))

    def encode(self, x):
        for i, size in enumerate(self.s.channels):
            keeps = self.s.outer and i == 0
            x = self.conv(f"enc/cnn{i}", x, size, stride=2 if self.s.strided and not keeps else 1)
            if not (keeps or self.s.strided):
                x = x.reshape(len(x), x.shape[1] // 2, 2, -1, 2, size).max((2, 4))
            x = self.act(self.norm(f"enc/cnn{i}norm", x))
        return x.reshape(len(x), -1)

    def numbered(self, name, x):
        return self.mlp(lambda i: f"{name}{i}", lambda i: f"{name}{i}norm", x)

    def nested(self, name, x):
        return self.mlp(lambda i: f"{name}/mlp/linear{i}", lambda i: f"{name}/mlp/norm{i}", x)

    def encode_vector(self, x):
        return self.numbered("enc/mlp", x)

    def cell(self, deter, stoch, action):
        inputs = enumerate([deter, stoch, np.clip(action, -1, 1)])
        message = np.hstack([self.unit(f"dyn/dynin{i}", f"dyn/dynin{i}norm", x) for i, x in inputs])
        slices = np.split(deter, self.s.blocks, -1)
        x = np.hstack([np.hstack([part, message]) for part in slices])
        for i in range(self.s.layers):
            x = self.blockwise(f"dyn/dynhid{i}", x, self.s.deter)
            x = self.act(self.norm(f"dyn/dynhid{i}norm", x))
        gates = np.split(self.blockwise("dyn/dyngru", x, 3 * self.s.deter), self.s.blocks, -1)
        return np.hstack([gated(*pair) for pair in zip(gates, slices, strict=True)])

    def prior(self, x):
        return self.dense("dyn/priorlogit", self.numbered("dyn/prior", x), self.stoch)

    def posterior(self, x):
        return self.dense("dyn/obslogit", self.numbered("dyn/obs", x), self.stoch)

    def doubled(self, name, x, size):
        return self.conv(
            name, spread(x, 1) if self.s.strided else x.repeat(2, 1).repeat(2, 2), size
        )

    def kept(self, name, x, size):
        return self.conv(name, x, size)

    def decode(self, deter, stoch):
        grid, cells = self.grid, int(np.prod(self.grid))
        slices = np.split(self.blockwise("dec/sp0", deter, cells), self.s.blocks, -1)
        x = np.concatenate([part.reshape(len(deter), *grid[:2], -1) for part in slices], -1)
        x += self.dense("dec/sp2", self.unit("dec/sp1", "dec/sp1norm", stoch), cells).reshape(
            x.shape
        )
        x = self.act(self.norm("dec/spnorm", x))
        for i, size in reversed(list(enumerate(self.s.channels[:-1]))):
            x = self.act(self.norm(f"dec/conv{i}norm", self.doubled(f"dec/conv{i}", x, size)))
        last = self.kept if self.s.outer else self.doubled
        return sigmoid(last("dec/imgout", x, self.s.image[2]))

    def decode_vector(self, deter, stoch):
        x = self.nested("dec", np.hstack([stoch, deter]))
        return self.vector_heads(lambda key: f"dec/vec/{key}/pred", x)

    def heads(self, deter, stoch):
        x = np.hstack([deter, stoch])
        reward = self.dense("rew/head/logits", self.nested("rew", x), self.s.bins)
        return reward, self.dense("con/head/logit", self.nested("con", x), 1)

    @property
    def folded(self):
        return 1 - 1 / self.s.horizon if self.s.folded else 1

    def behaviour(self, deter, stoch):
        x, size = np.hstack([deter, stoch]), self.s.actions
        hidden, head = self.nested("pol", x), "pol/head/action/"
        first = self.dense(head + ("mean" if self.s.continuous else "logits"), hidden, size)
        policy = self.policy(first, lambda: self.dense(head + "stddev", hidden, size), 0.0)
        chances = self.binned("val/head/logits", self.nested("val", x))
        return policy | {"value": self.value(chances, "lo", "hi")}

    def value(self, chances, low, high):
        """The bins lie evenly in symlog space on either side of zero, and are averaged outside."""
        half = symexp(np.linspace(-20, 0, -(-self.s.bins // 2)))
        value = chances @ np.append(half, -half[::-1][self.s.bins % 2 :])

        def average(name, mean):
            return self.draw(f"valnorm/{name}/value", (), 0.02, mean)

        if self.s.value_norm == "moments":
            mean, square = (average(*a) / average("corr", 0.5) for a in [("mean", 1), ("sqrs", 9)])
            return mean + np.sqrt(square - mean**2) * value
        if self.s.value_norm == "range":
            return average(low, -1) + (average(high, 2) - average(low, -1)) * value
        return value


class Mid2024(Current):
    """Always strided. Computed under today's names, which `stored` turns into that year's."""

    @property
    def vector_keys(self):
        return list(self.s.vectors)

    def doubled(self, name, x, size):
        return self.conv(name, spread(x), size, before=-(-self.s.kernel // 2))

    def kept(self, name, x, size):
        return self.conv(name, x, size, before=self.s.kernel // 2)

    def decode_vector(self, deter, stoch):
        x = self.numbered("dec/mlp", np.hstack([deter, stoch]))
        return self.vector_heads(lambda key: f"dec/out_{key}/out", x)

    def heads(self, deter, stoch):
        x, bins = np.hstack([deter, stoch]), self.s.bins
        reward = self.dense("rew/dist/out", self.numbered("rew/h", x), bins + bins % 2)
        return reward[:, :bins], self.dense("con/dist/out", self.numbered("con/h", x), 1)

    def behaviour(self, deter, stoch):
        x, s = np.hstack([deter, stoch]), self.s
        hidden = self.numbered("actor/h", x)
        first = self.dense("actor/action/out", hidden, s.actions)
        policy = self.policy(
            first, lambda: self.dense("actor/action/std", hidden, s.actions), s.unimix
        )
        chances = self.binned("critic/dist/out", self.numbered("critic/h", x), s.bins + s.bins % 2)
        return policy | {"value": self.value(chances, "low", "high")}

    def stored(self):
        renames = {
            **{
                "norm/": "/norm/",
                "val/norm": "valnorm",
                "sp/norm": "spacenorm",
                "enc/cnn": "enc/conv",
            },
            **{"dynhid": "dyn", "dyngru": "dyncore", "prior": "img"},
            **{"sp0": "space0", "sp1": "space1hid", "sp2": "space1"},
        }
        weights = self.weights
        for today, then in renames.items():
            weights = {name.replace(today, then): value for name, value in weights.items()}
        return {f"agent/{name}": value for name, value in weights.items()}


class Early2023(Oracle):
    allows_gaussian = True

    @property
    def bias(self):
        return not self.s.normed

    @property
    def vector_keys(self):
        return list(self.s.vectors)

    def named(self, name, x):
        return self.unit(name, f"{name}/norm", x)

    def numbered(self, name, x):
        return self.mlp(lambda i: f"{name}/h{i}", lambda i: f"{name}/h{i}/norm", x)

    def residuals(self, stage, x):
        for block in range(self.s.residual_blocks):
            skip = x
            for name in (f"{stage}b{block}conv1", f"{stage}b{block}conv2"):
                x = self.act(self.norm(f"{name}/norm", x))
                x = self.biased(name, correlate(x, self.kernel(name, x, x.shape[-1], "hwio", 3)))
            x = x + skip
        return x

    def encode(self, x):
        for i, size in enumerate(self.s.channels):
            name = f"enc/cnn/s{i}res"
            x = self.biased(
                name, correlate(x, self.kernel(name, x, size, "hwio"), stride=2), self.bias
            )
            x = self.residuals(f"enc/cnn/s{i}", self.act(self.norm(f"{name}/norm", x)))
        return (self.act(x) if self.s.residual_blocks else x).reshape(len(x), -1)

    def encode_vector(self, x):
        return self.numbered("enc/mlp", x)

    def start(self):
        return super().start("rssm/initial")

    def cell(self, deter, stoch, action):
        message = self.named("rssm/img_in", np.hstack([stoch, np.clip(action, -1, 1)]))
        gates = self.dense("rssm/gru", np.hstack([deter, message]), 3 * self.s.deter, self.bias)
        return gated(self.norm("rssm/gru/norm", gates), deter)

    def prior(self, x):
        return self.dense("rssm/img_stats", self.named("rssm/img_out", x), self.statistics)

    def posterior(self, x):
        return self.dense("rssm/obs_stats", self.named("rssm/obs_out", x), self.statistics)

    def decode(self, deter, stoch):
        x = self.dense("dec/cnn/in", np.hstack([deter, stoch]), int(np.prod(self.grid)))
        x = x.reshape(len(x), *self.grid)
        for i, size in enumerate([*self.s.channels[-2::-1], self.s.image[2]]):
            name, last = f"dec/cnn/s{i}res", i == len(self.s.channels) - 1
            x = self.residuals(f"dec/cnn/s{i}", x)
            x = correlate(spread(x), self.kernel(name, x, size, "hwoi"), before=2)
            x = self.biased(name, x, last or self.bias)
            x = x if last else self.act(self.norm(f"{name}/norm", x))
        return sigmoid(x) if self.s.sigmoid else x + 0.5

    def decode_vector(self, deter, stoch):
        x = self.numbered("dec/mlp", np.hstack([deter, stoch]))
        return self.vector_heads(lambda key: f"dec/mlp/dist_{key}/out", x)

    def heads(self, deter, stoch):
        x = np.hstack([deter, stoch])
        reward = self.dense("rew/dist_out/out", self.numbered("rew", x), self.s.bins)
        return reward, self.dense("cont/dist_out/out", self.numbered("cont", x), 1)

    def behaviour(self, deter, stoch):
        x, size = np.hstack([deter, stoch]), self.s.actions
        actor, critic = "task_behavior/ac/actor", "task_behavior/critic/net"
        hidden = self.numbered(actor, x)
        first = self.dense(f"{actor}/dist_out/out", hidden, size)
        policy = self.policy(
            first, lambda: self.dense(f"{actor}/dist_out/std", hidden, size), self.s.unimix
        )
        return policy | {
            "value": self.symlog_value(f"{critic}/dist_out/out", self.numbered(critic, x))
        }
