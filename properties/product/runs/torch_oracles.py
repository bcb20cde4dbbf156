"""The layouts of dreamerv3-torch and SheepRL."""

import numpy as np

from properties.product.runs.oracle import ACTIVATIONS, Oracle, correlate, gated, sigmoid, spread


class TorchLayout(Oracle):
    names, jax = (".weight", ".bias", ".weight", ".bias"), False

    def convolutions(self, sequence, x):
        for i, size in enumerate(self.s.channels):
            layer, norm = self.in_sequence(sequence, i)
            x = correlate(x, self.kernel(layer, x, size, "oihw"), stride=2)
            x = self.act(self.norm(norm, self.biased(layer, x, self.bias)))
        return x.transpose(0, 3, 1, 2).reshape(len(x), -1)

    def transposed_convolutions(self, sequence, x):
        padding = -(-(self.s.kernel - 2) // 2)
        for i, size in enumerate([*self.s.channels[-2::-1], self.s.image[2]]):
            (layer, norm), last = self.in_sequence(sequence, i), i == len(self.s.channels) - 1
            kernel = self.kernel(layer, x, size, "iohw")[::-1, ::-1]
            x = correlate(spread(x), kernel, before=self.s.kernel - 1 - padding)
            x = self.biased(layer, x, last or self.bias)
            x = x if last else self.act(self.norm(norm, x))
        return sigmoid(x) if self.s.sigmoid else x + 0.5


class DreamerTorch(TorchLayout):
    bias, allows_gaussian = False, True

    @property
    def start_shape(self):
        return (1, self.s.deter)

    def in_sequence(self, sequence, i):
        place = i * (3 if self.s.normed else 2)
        return f"{sequence}.{place}", f"{sequence}.{place + 1}.norm"

    def labelled(self, name, x):
        return self.mlp(lambda i: f"{name}_linear{i}", lambda i: f"{name}_norm{i}", x)

    def pair(self, name, x):
        return self.unit(f"dynamics._{name}_layers.0", f"dynamics._{name}_layers.1", x)

    def encode(self, x):
        return self.convolutions("encoder._cnn.layers", x)

    def encode_vector(self, x):
        return self.labelled("encoder._mlp.layers.Encoder", x)

    def start(self):
        return super().start("dynamics.W")

    def cell(self, deter, stoch, action):
        x = np.hstack([self.pair("img_in", np.hstack([stoch, action])), deter])
        gates = self.dense("dynamics._cell.layers.GRU_linear", x, 3 * self.s.deter, False)
        return gated(self.norm("dynamics._cell.layers.GRU_norm", gates), deter)

    def prior(self, x):
        return self.dense("dynamics._imgs_stat_layer", self.pair("img_out", x), self.statistics)

    def posterior(self, x):
        return self.dense("dynamics._obs_stat_layer", self.pair("obs_out", x), self.statistics)

    def decode(self, deter, stoch):
        name, cells = "heads.decoder._cnn", int(np.prod(self.grid))
        x = self.dense(f"{name}._linear_layer", np.hstack([stoch, deter]), cells)
        return self.transposed_convolutions(f"{name}.layers", x.reshape(len(x), *self.grid))

    def decode_vector(self, deter, stoch):
        x = self.labelled("heads.decoder._mlp.layers.Decoder", np.hstack([stoch, deter]))
        return self.vector_heads(lambda key: f"heads.decoder._mlp.mean_layer.{key}", x)

    def heads(self, deter, stoch):
        x = np.hstack([stoch, deter])
        reward = self.labelled("heads.reward.layers.Reward", x)
        going_on = self.labelled("heads.cont.layers.Cont", x)
        return (
            self.dense("heads.reward.mean_layer", reward, self.s.bins),
            self.dense("heads.cont.mean_layer", going_on, 1),
        )

    def behaviour(self, deter, stoch):
        x, size = np.hstack([stoch, deter]), self.s.actions
        actor, critic = "_task_behavior.actor", "_task_behavior.value"
        hidden = self.labelled(f"{actor}.layers.Actor", x)
        first = self.dense(f"{actor}.mean_layer", hidden, size)
        policy = self.policy(first, lambda: self.dense(f"{actor}.std_layer", hidden, size), 0.01)
        hidden = self.labelled(f"{critic}.layers.Value", x)
        return policy | {"value": self.symlog_value(f"{critic}.mean_layer", hidden)}


class SheepRL(TorchLayout):
    @property
    def bias(self):
        return not self.s.normed

    @property
    def vector_keys(self):
        return list(self.s.vectors)

    def in_sequence(self, sequence, i):
        return f"{sequence}._model.{3 * i}", f"{sequence}._model.{3 * i + 1}"

    def sequence(self, name, x, layers, outputs=None):
        for i in range(layers):
            x = self.unit(*self.in_sequence(name, i), x)
        return self.dense(self.in_sequence(name, layers)[0], x, outputs) if outputs else x

    def encode(self, x):
        return self.convolutions("encoder.cnn_encoder.model.0", x)

    def encode_vector(self, x):
        return self.sequence("encoder.mlp_encoder.model", x, self.s.layers)

    def start(self):
        return super().start("rssm.initial_recurrent_state")

    def cell(self, deter, stoch, action):
        layer, norm = self.in_sequence("rssm.recurrent_model.mlp", 0)
        x = self.dense(layer, np.hstack([stoch, action]), self.s.hidden, self.bias)
        x = np.hstack([deter, ACTIVATIONS["silu"](self.norm(norm, x))])
        gates = self.dense("rssm.recurrent_model.rnn.linear", x, 3 * self.s.deter, False)
        return gated(self.norm("rssm.recurrent_model.rnn.layer_norm", gates), deter)

    def prior(self, x):
        return self.sequence("rssm.transition_model", x, 1, self.stoch)

    def posterior(self, x):
        return self.sequence("rssm.representation_model", x, 1, self.stoch)

    def decode(self, deter, stoch):
        name, (height, width, size) = "observation_model.cnn_decoder.model", self.grid
        x = self.dense(f"{name}.0", np.hstack([stoch, deter]), height * width * size)
        x = x.reshape(len(x), size, height, width).transpose(0, 2, 3, 1)
        return self.transposed_convolutions(f"{name}.2", x)

    def decode_vector(self, deter, stoch):
        name = "observation_model.mlp_decoder"
        x = self.sequence(f"{name}.model", np.hstack([stoch, deter]), self.s.layers)
        return self.vector_heads(lambda key: f"{name}.heads.{self.vector_keys.index(key)}", x)

    def heads(self, deter, stoch):
        x, layers = np.hstack([stoch, deter]), self.s.layers
        reward = self.sequence("reward_model", x, layers, self.s.bins)
        return reward, self.sequence("continue_model", x, layers, 1)

    def behaviour(self, deter, stoch):
        x, s = np.hstack([stoch, deter]), self.s
        hidden = self.sequence("actor.model", x, s.layers)
        outputs = self.dense("actor.mlp_heads.0", hidden, s.actions * (1 + s.continuous))
        policy = self.policy(outputs[:, : s.actions], lambda: outputs[:, s.actions :], s.unimix)
        output = self.in_sequence("critic", s.layers)[0]
        return policy | {"value": self.symlog_value(output, self.sequence("critic", x, s.layers))}
