"""The weights of SheepRL. Its heads read (z, h), and its decoder's grid has channels first."""

from __future__ import annotations

from dataclasses import replace

from worldlemma.dreamer import WorldModel
from worldlemma.dreamer.architecture import Style
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.replay import Columns
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.translation import (
    TORCH,
    TORCH_ACTIVATIONS,
    Part,
    Translation,
    translating,
)

_ACTIVATIONS = {f"torch.nn.{name}": ours for name, ours in TORCH_ACTIVATIONS.items()}
_IS_NORMED = {
    "sheeprl.models.models.LayerNorm": True,
    "sheeprl.models.models.LayerNormChannelLast": True,
    "torch.nn.LayerNorm": True,
    "torch.nn.Identity": False,
}


def translate(file: CheckpointFile, config: Settings, columns: Columns) -> WorldModel:
    """The model in `file`, which reads the observations in `columns`."""
    path, stored = file.path, file.module_state(file.section("world_model"))
    model = config.under("algo.world_model")
    with translating(path):
        t = Translation(path, stored, TORCH, owned=("",))
        cell = "rssm.recurrent_model"
        t.dense_cell(
            (f"{cell}.mlp._model.0", f"{cell}.mlp._model.1"),
            (f"{cell}.rnn.linear", f"{cell}.rnn.layer_norm"),
            _style(model.under("recurrent_model"), None),
            start="rssm.initial_recurrent_state",
        )
        for target, name in (
            ("rssm.prior_net", "transition_model"),
            ("rssm.posterior_net", "representation_model"),
        ):
            t.stack(target, _sequence(f"rssm.{name}", 1, _style(model.under(name)), output=True))
        t.parts["absolute"] = model.get("decoupled_rssm", bool, False)
        if vectors := columns.vectors:
            t.stack("vector_encoder", _mlp("encoder.mlp_encoder.model", model.under("encoder")))
        if images := columns.images:
            name = "encoder.cnn_encoder.model.0"
            style = _style(model.under("encoder"), "cnn_act", "cnn_layer_norm")
            t.image_encoder(_sequence(name, t.count(name + "._model.{}", 3), style), flatten="chw")
            if config.names("algo.cnn_keys.decoder") == images:
                _decoder(t, model.under("observation_model"))
        elif set(decoded := config.names("algo.mlp_keys.decoder")) == set(vectors):
            name = "observation_model.mlp_decoder"
            heads = [f"{name}.heads.{decoded.index(key)}" for key in vectors]
            mlp = _mlp(f"{name}.model", model.under("observation_model"))
            t.vector_decoder(mlp, heads, stoch_first=True)
        t.ignore("observation_model.mlp_decoder." if "decoder" in t.parts else "observation_model.")
        for target, name, settings in (
            ("reward_head", "reward_model", "reward_model"),
            ("continue_head", "continue_model", "discount_model"),
        ):
            t.head(target, _head(name, model.under(settings)), stoch_first=True)
        return t.build(
            classes=model.get("discrete_size", int),
            unimix=config.get("algo.unimix", float),
            observes_reward=vectors == ("reward",),
        )


def _style(part: Settings, activation: str | None = "dense_act", norm: str = "layer_norm") -> Style:
    """A part's style. The recurrent model's activation cannot be set: it is SiLU."""
    normed = part.choose(f"{norm}.cls", _IS_NORMED)
    return Style(
        part.choose(activation, _ACTIVATIONS) if activation else "silu",
        "layer" if normed else "none",
        part.get(f"{norm}.kw.eps", float, 1e-5),
        bias=not normed,
    )


def _sequence(name: str, count: int, style: Style, *, output: bool = False) -> Part:
    """Each layer is followed in its sequence by a norm, if only an identity, and an activation."""
    units = [(f"{name}._model.{3 * i}", f"{name}._model.{3 * i + 1}") for i in range(count)]
    return Part(units, style, f"{name}._model.{3 * count}" if output else None)


def _mlp(name: str, part: Settings) -> Part:
    return _sequence(name, part.count("mlp_layers"), _style(part, norm="mlp_layer_norm"))


def _head(name: str, part: Settings) -> Part:
    return _sequence(name, part.count("mlp_layers"), _style(part), output=True)


def _decoder(t: Translation, settings: Settings) -> None:
    name = "observation_model.cnn_decoder.model"
    style = _style(settings, "cnn_act", "cnn_layer_norm")
    style = replace(style, eps=settings.get("mlp_layer_norm.kw.eps", float, 1e-5))  # as it does
    part = _sequence(f"{name}.2", t.count(name + ".2._model.{}", 3) - 1, style, output=True)
    decoder = t.image_decoder(part, "torch")
    t.layer("decoder.from_state", f"{name}.0")
    t.move_last("decoder.from_state.weight", 0, t.stoch)
    for key in ("decoder.from_state.weight", "decoder.from_state.bias"):
        by_channel = t.weights[key].unflatten(0, (decoder.channels[0], -1))
        t.weights[key] = by_channel.transpose(0, 1).flatten(0, 1)
