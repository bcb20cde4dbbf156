"""The weights of the official DreamerV3 of 2023: strided convolutions and a dense cell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from worldlemma.dreamer import WorldModel
from worldlemma.dreamer.architecture import Style
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.replay import Columns
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.translation import (
    JAX_ACTIVATIONS,
    Part,
    Spelling,
    Translation,
    reads_stoch_first,
    translating,
)

_SPELLING = Spelling("/kernel", "/bias", "/scale", "/bias", jax=True)
_REWARD_CODINGS = {"symlog_disc": "symlog_bins", "symlog_mse": "symlog", "mse": "linear"}


def translate(
    path: Path, stored: Mapping[str, StoredArray], config: Settings, columns: Columns
) -> WorldModel:
    """The model whose weights, without their leading `agent/wm/`, are `stored`."""
    rssm, enc, dec = (config.under(name) for name in ("rssm", "encoder", "decoder"))
    with translating(path):
        t = Translation(path, stored, _SPELLING, owned=("enc/", "rssm/", "dec/", "rew/", "cont/"))
        start = (
            "rssm/initial" if rssm.choose("initial", {"learned": True, "zeros": False}) else None
        )
        clip = max(rssm.get("action_clip", float, 1.0), 0.0)
        t.dense_cell(_unit("rssm/img_in"), _unit("rssm/gru"), _style(rssm), start, clip)
        for target, name in (("rssm.prior_net", "img"), ("rssm.posterior_net", "obs")):
            t.stack(target, Part([_unit(f"rssm/{name}_out")], _style(rssm), f"rssm/{name}_stats"))
        if t.has("enc/mlp/h0"):
            t.stack("vector_encoder", _mlp("enc/mlp", enc, "mlp_layers"))
        if t.has("enc/cnn/s0res"):
            _encoder(t, enc)
            if t.has("dec/cnn/s0res"):
                _decoder(t, dec)
        elif dec.get("vector_dist", str) in ("symlog_mse", "mse"):
            heads = [f"dec/mlp/dist_{key}/out" for key in columns.vectors]
            t.vector_decoder(_mlp("dec/mlp", dec, "mlp_layers"), heads, stoch_first=False)
        t.ignore("dec/mlp/")
        for target, name, head in (
            ("reward_head", "rew", config.under("reward_head")),
            ("continue_head", "cont", config.under("cont_head")),
        ):
            part = replace(_mlp(name, head, "layers"), output=f"{name}/dist_out/out")
            t.head(target, part, stoch_first=reads_stoch_first(head))
        return t.build(
            classes=rssm.get("classes", int),
            unimix=rssm.get("unimix", float),
            symlog_inputs=enc.get("symlog_inputs", bool),
            symlog_outputs=dec.get("vector_dist", str) == "symlog_mse",
            reward_coding=config.choose("reward_head.dist", _REWARD_CODINGS),
        )


def _style(part: Settings) -> Style:
    normed = part.choose("norm", {"layer": True, "none": False})
    activation = part.choose("act", JAX_ACTIVATIONS)
    return Style(activation, "layer" if normed else "none", eps=1e-3, bias=not normed)


def _unit(name: str) -> tuple[str, str]:
    return name, f"{name}/norm"


def _mlp(name: str, part: Settings, layers: str) -> Part:
    return Part([_unit(f"{name}/h{i}") for i in range(part.count(layers))], _style(part))


def _residuals(t: Translation, target: str, name: str, stages: int, part: Settings) -> int:
    blocks = part.count("cnn_blocks")
    for stage in range(stages):
        for block in range(blocks):
            for i in range(2):
                ours = f"{target}.residuals.{stage}.{block}"
                layer, norm = _unit(f"{name}/s{stage}b{block}conv{i + 1}")
                t.layer(f"{ours}.layers.{i}", layer)
                t.norm(f"{ours}.norms.{i}", norm, _style(part))
    return blocks


def _encoder(t: Translation, settings: Settings) -> None:
    downsample = settings.choose("resize", {"stride": "stride"})
    stages = t.count("enc/cnn/s{}res")
    blocks = _residuals(t, "encoder", "enc/cnn", stages, settings)
    part = Part([_unit(f"enc/cnn/s{i}res") for i in range(stages)], _style(settings))
    t.image_encoder(part, downsample=downsample, residual_blocks=blocks)


def _decoder(t: Translation, settings: Settings) -> None:
    stages = t.count("dec/cnn/s{}res")
    t.layer("decoder.from_state", "dec/cnn/in")
    if reads_stoch_first(settings):
        t.move_last("decoder.from_state.weight", 0, t.stoch)
    units = [_unit(f"dec/cnn/s{i}res") for i in range(stages - 1)]
    t.image_decoder(
        Part(units, _style(settings), f"dec/cnn/s{stages - 1}res"),
        "flipped",
        upsample=settings.choose("resize", {"stride": "transpose", "resize": "nearest"}),
        residual_blocks=_residuals(t, "decoder", "dec/cnn", stages, settings),
        sigmoid=settings.get("cnn_sigmoid", bool),
    )
