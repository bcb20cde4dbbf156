"""The weights of the official DreamerV3 since April 2024, which has the block-diagonal cell.

In December 2024 its layers were renamed and pooling replaced striding. The mapping is shared.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import torch

from worldlemma.dreamer import WorldModel
from worldlemma.dreamer.architecture import ImageDecoder, Recurrence, Style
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

_SPELLING = Spelling("/kernel", "/bias", "/scale", "/shift", jax=True)
_NORMS: dict[str, Literal["layer", "rms", "none"]] = {
    "rms": "rms",
    "layer": "layer",
    "none": "none",
}
_REWARD_CODINGS = {
    "symexp_twohot": "symexp_bins",
    "symlog_and_twohot": "symlog_bins",
    "symlog_mse": "symlog",
    "mse": "linear",
    "huber": "linear",
}
# Applied in order, these turn the names of mid-2024 into today's.
_RENAMED = (
    (r"/offset$", "/shift"),
    (r"^(rew|con)/h(\d+)/norm/", r"\1/mlp/norm\2/"),
    (r"^(rew|con)/h(\d+)/", r"\1/mlp/linear\2/"),
    (r"^(rew|con)/dist/out/", r"\1/head/out/"),
    (r"^dec/mlp(\d+)/norm/", r"dec/mlp/norm\1/"),
    (r"^dec/mlp(\d+)/", r"dec/mlp/linear\1/"),
    (r"^dec/out_(.+)/out/", r"dec/vec/\1/pred/"),
    (r"/norm/", "norm/"),
    (r"^enc/conv", "enc/cnn"),
    (r"^dyn/dyn(\d)", r"dyn/dynhid\1"),
    (r"^dyn/dyncore", "dyn/dyngru"),
    (r"^dyn/img", "dyn/prior"),
    (r"^dec/space0", "dec/sp0"),
    (r"^dec/space1hid", "dec/sp1"),
    (r"^dec/space1", "dec/sp2"),
)


def translate(
    path: Path,
    stored: Mapping[str, StoredArray],
    config: Settings,
    columns: Columns,
    sizes: Sequence[Sequence[Any]],
    older: bool,
) -> WorldModel:
    """The model of `stored`, in the layout of mid-2024 if `older` and otherwise in today's.

    `columns` are the observations that it reads, and `sizes` what the frames' may be.
    """
    agent = config if older else config.under("agent")
    rssm, enc, dec = (agent.under(name) for name in ("dyn.rssm", "enc.simple", "dec.simple"))
    stored = {_renamed(name) if older else name: array for name, array in stored.items()}
    with translating(path):
        t = Translation(path, stored, _SPELLING, owned=("enc/", "dyn/", "dec/", "rew/", "con/"))
        _cell(t, rssm)
        for target, name, layers in (
            ("rssm.prior_net", "prior", "imglayers"),
            ("rssm.posterior_net", "obs", "obslayers"),
        ):
            t.stack(target, _part(f"dyn/{name}", rssm.count(layers), rssm, f"dyn/{name}logit"))
        t.parts["absolute"] = rssm.get("absolute", bool, False)
        if t.has("enc/mlp0"):
            _vector_encoder(t, enc, columns.vectors)
            t.move_last(t.first("rssm.posterior_net"), t.seen_deter, t.vector_width)
        if t.has("enc/cnn0"):
            t.image_encoder(
                _part("enc/cnn", t.count("enc/cnn{}"), enc),
                sizes,
                downsample="stride" if older or enc.get("strided", bool) else "pool",
                outer=enc.get("outer", bool),
            )
            t.parts["decoder"] = _decoder(t, dec, older)
        else:
            heads = [f"dec/vec/{key}/pred" for key in columns.vectors]
            stoch_first = reads_stoch_first(dec) if older else True
            t.vector_decoder(_mlp("dec", dec), heads, stoch_first=stoch_first)
        t.ignore("dec/mlp/", "dec/vec/")
        head = agent.under("rewhead")
        coding = head.choose("dist" if older else "output", _REWARD_CODINGS)
        _head(t, "reward_head", "rew", head)
        if older and coding.endswith("bins"):  # the layer is padded to an even size
            for name in ("reward_head.output.weight", "reward_head.output.bias"):
                t.weights[name] = t.weights[name][: head.get("bins", int)]
        _head(t, "continue_head", "con", agent.under("conhead"))
        return t.build(
            classes=rssm.get("classes", int),
            unimix=rssm.get("unimix", float),
            symlog_inputs=enc.get("symlog", bool, True),
            symlog_outputs=dec.get("symlog", bool, dec.get("vecdist", str, "symlog_mse") != "mse"),
            reward_coding=coding,
        )


def _renamed(name: str) -> str:
    for old, new in _RENAMED:
        name = re.sub(old, new, name)
    return name


def _style(part: Settings) -> Style:
    """A norm is named like rms, or like rms1em6 where its epsilon is not 1e-4."""
    named = re.fullmatch(r"(rms|layer|none)(?:1em(\d\d?))?", part.get("norm", str))
    if not named:
        raise part.refuse("norm", "worldlemma rebuilds only rms, layer and none.")
    eps = 10.0 ** -int(named[2] or 4)
    return Style(part.choose("act", JAX_ACTIVATIONS), _NORMS[named[1]], eps, bias=True)


def _part(name: str, count: int, settings: Settings, output: str | None = None) -> Part:
    return Part([(f"{name}{i}", f"{name}{i}norm") for i in range(count)], _style(settings), output)


def _mlp(name: str, settings: Settings) -> Part:
    layers = range(settings.count("layers"))
    return Part(
        [(f"{name}/mlp/linear{i}", f"{name}/mlp/norm{i}") for i in layers], _style(settings)
    )


def _head(t: Translation, target: str, name: str, settings: Settings) -> None:
    outputs = [f"{name}/head/{kind}" for kind in ("logits", "logit", "pred", "out")]
    part = replace(_mlp(name, settings), output=next(filter(t.has, outputs), outputs[0]))
    t.head(target, part, stoch_first=reads_stoch_first(settings))


def _cell(t: Translation, rssm: Settings) -> None:
    rssm.choose("cell", {"blockgru": None}, "blockgru")
    rssm.choose("block_norm", {False: None}, False)
    inputs = _part("dyn/dynin", 3, rssm)
    style = inputs.style
    weights = [t.unit(f"rssm.cell.inputs.{i}", unit, style) for i, unit in enumerate(inputs.units)]
    layers = rssm.count("dynlayers")
    t.units("rssm.cell", _part("dyn/dynhid", layers, rssm))
    blocks = len(t.layer("rssm.cell.gates", "dyn/dyngru"))
    hidden, deter = weights[0].shape
    t.parts["recurrence"] = Recurrence(
        deter, hidden, style, blocks, layers, learned_start=False, action_clip=1.0
    )


def _vector_encoder(t: Translation, enc: Settings, vectors: Sequence[str]) -> None:
    """Today's trainer spares one-hot inputs the symlog. Dividing by symlog(1) does the same."""
    t.stack("vector_encoder", _part("enc/mlp", enc.count("layers"), enc))
    discrete = [t.has(f"dec/vec/{key}/logits") for key in vectors]
    if any(discrete) and enc.get("symlog", bool, True):
        gains = []
        for key, is_discrete in zip(vectors, discrete, strict=True):
            (size,) = t.left[f"dec/vec/{key}/{'logits' if is_discrete else 'pred'}/bias"].shape
            gains.append(torch.full((size,), 1 / math.log(2) if is_discrete else 1.0))
        name = t.first("vector_encoder")
        t.weights[name] = t.weights[name] * torch.cat(gains)


def _decoder(t: Translation, dec: Settings, older: bool) -> ImageDecoder | None:
    if older and not t.has("dec/imgout"):  # its decoder may be told to leave the image out
        return None
    style, outer = _style(dec), dec.get("outer", bool)
    part = _part("dec/conv", t.count("dec/conv{}"), dec, "dec/imgout")
    transposed = older or dec.get("strided", bool)
    decoder = t.image_decoder(
        replace(part, units=part.units[::-1]),
        "convolution",
        outer=outer,
        upsample="transpose" if transposed else "nearest",
        normed_grid=True,
        sigmoid=dec.get("sigmoid", bool, True),
    )
    if transposed and decoder.kernel < 2:
        raise dec.refuse("kernel", "A strided decoder is rebuilt only with a kernel of 2 or more.")
    decoder = replace(decoder, crop=max(decoder.kernel // 2 - 1, 0))
    if older and outer and decoder.outer_kernel % 2 == 0:
        # A transposed convolution pads an even kernel on the other side than SAME does.
        name = "decoder.output.weight"
        t.weights[name] = torch.nn.functional.pad(t.weights[name], (0, 1, 0, 1))
        decoder = replace(decoder, outer_kernel=decoder.outer_kernel + 1)
    dec.choose("space_hidden", {0: None}, 0)
    if not dec.get("block_space" if older else "bspace", int):
        t.layer("decoder.from_state", "dec/space")
        t.norm("decoder.grid_norm", "dec/spacenorm", style)
        if not older or reads_stoch_first(dec):
            t.move_last("decoder.from_state.weight", 0, t.stoch)
        return decoder
    blocks = len(t.layer("decoder.from_deter", "dec/sp0"))
    hidden = [("dec/sp1", "dec/sp1norm")] if dec.get("hidden_stoch", bool, True) else []
    stack = t.stack("decoder.from_stoch", Part(hidden, style, "dec/sp2"))
    t.norm("decoder.grid_norm", "dec/spacenorm" if older else "dec/spnorm", style)
    return replace(decoder, blocks=blocks, stoch_widths=stack.widths)
