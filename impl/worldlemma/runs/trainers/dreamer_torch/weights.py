"""The weights of dreamerv3-torch. Its heads read (z, h), and its gates (message, h)."""

from __future__ import annotations

from collections.abc import Mapping

from worldlemma.dreamer import WorldModel
from worldlemma.dreamer.architecture import Style
from worldlemma.runs.formats.arrays import StoredArray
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

_ACTIVATIONS = TORCH_ACTIVATIONS | {ours: ours for ours in TORCH_ACTIVATIONS.values()}
_DECODER = "heads.decoder"


def translate(
    file: CheckpointFile,
    stored: Mapping[str, StoredArray],
    assumed: Settings,
    classes: int,
    columns: Columns,
) -> WorldModel:
    """The model in `file`, whose weights, without their leading `_wm.`, are `stored`."""

    def style(prefix: str, setting: str) -> Style:
        normed = any(name.startswith(prefix) and "norm" in name for name in stored)
        activation = assumed.choose(setting, _ACTIVATIONS, "SiLU")
        return Style(activation, "layer" if normed else "none")

    with translating(file.path):
        t = Translation(file.path, stored, TORCH, owned=("",))
        # The trainer sets the encoder's and the decoder's apart from the rest, and rarely alone.
        encoding, decoding = (
            style(prefix, setting if setting in assumed else "activation")
            for prefix, setting in (
                ("encoder", "encoder_activation"),
                (_DECODER, "decoder_activation"),
            )
        )
        core = style("dynamics", "activation")
        t.dense_cell(
            ("dynamics._img_in_layers.0", "dynamics._img_in_layers.1"),
            ("dynamics._cell.layers.GRU_linear", "dynamics._cell.layers.GRU_norm"),
            core,
            start="dynamics.W" if "dynamics.W" in stored else None,
        )
        t.move_last("rssm.cell.gates.layer.weight", 0, t.parts["recurrence"].hidden)
        t.stack("rssm.prior_net", _latent("img_out", "imgs_stat", core))
        t.stack("rssm.posterior_net", _latent("obs_out", "obs_stat", core))
        if (mlp := _mlp(t, "encoder._mlp", "Encoder", encoding)).units:
            t.stack("vector_encoder", mlp)
        if t.has("encoder._cnn.layers.0"):
            t.image_encoder(_convolutions(t, "encoder", encoding), flatten="chw")
            _decoder(t, decoding, assumed.get("cnn_sigmoid", bool, False))
        else:
            prefix = f"{_DECODER}._mlp.mean_layer."
            keys = [
                n[len(prefix) : -5] for n in stored if n.startswith(prefix) and n.endswith("bias")
            ]
            heads = [prefix + key for key in assumed.names("vector_keys") or keys]
            mlp = _mlp(t, f"{_DECODER}._mlp", "Decoder", decoding)
            t.vector_decoder(mlp, heads, stoch_first=True)
        t.ignore(f"{_DECODER}._mlp.")
        for target, name, label in (
            ("reward_head", "heads.reward", "Reward"),
            ("continue_head", "heads.cont", "Cont"),
        ):
            t.head(target, _mlp(t, name, label, core, output=True), stoch_first=True)
        binned = len(t.weights["reward_head.output.weight"]) > 1
        return t.build(
            classes=classes,
            unimix=assumed.get("unimix", float, 0.01),
            symlog_inputs=assumed.get("symlog_inputs", bool, True),
            reward_coding="symlog_bins" if binned else "symlog",
        )


def _latent(layers: str, output: str, style: Style) -> Part:
    unit = (f"dynamics._{layers}_layers.0", f"dynamics._{layers}_layers.1")
    return Part([unit], style, f"dynamics._{output}_layer")


def _mlp(t: Translation, name: str, label: str, style: Style, *, output: bool = False) -> Part:
    prefix = f"{name}.layers.{label}"
    count = t.count(prefix + "_linear{}")
    units = [(f"{prefix}_linear{i}", f"{prefix}_norm{i}") for i in range(count)]
    return Part(units, style, f"{name}.mean_layer" if output else None)


def _convolutions(t: Translation, name: str, style: Style) -> Part:
    """Each layer is followed in its sequence by a norm, if there is one, and an activation."""
    layers, stride = f"{name}._cnn.layers.", 2 if style.norm == "none" else 3
    places = range(0, stride * t.count(layers + "{}", stride), stride)
    return Part([(f"{layers}{i}", f"{layers}{i + 1}.norm") for i in places], style)


def _decoder(t: Translation, style: Style, sigmoid: bool) -> None:
    if not (units := _convolutions(t, _DECODER, style).units):
        return
    t.layer("decoder.from_state", f"{_DECODER}._cnn._linear_layer")
    t.move_last("decoder.from_state.weight", 0, t.stoch)
    kernel = t.left[units[0][0] + ".weight"].shape[-1]
    part = Part(units[:-1], style, units[-1][0])
    t.image_decoder(part, "torch", crop=(kernel - 1) // 2, sigmoid=sigmoid)
