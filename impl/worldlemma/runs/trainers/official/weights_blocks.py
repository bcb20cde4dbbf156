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

from worldlemma.dreamer.architecture import Gaussian, ImageDecoder, Recurrence, RewardCoding, Style
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.dreamer.policy import Action, Choice, Control
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.behaviour import add_actor, add_critic, bounded_gaussian
from worldlemma.runs.trainers.filing import JAX_ACTIVATIONS, Filing, Part, Spelling
from worldlemma.runs.trainers.official.spaces import Spaces, discount, reads_stoch_first
from worldlemma.runs.trainers.translation import Translation, translating

_SPELLING = Spelling("/kernel", "/bias", "/scale", "/shift", jax=True)
_NORMS: dict[str, Literal["layer", "rms", "none"]] = {
    "rms": "rms",
    "layer": "layer",
    "none": "none",
}
_CODINGS: dict[str, RewardCoding] = {
    "symexp_twohot": "symexp_bins",
    "symlog_and_twohot": "symlog_bins",
    "symlog_mse": "symlog",
    "mse": "linear",
    "huber": "linear",
}
# Applied in order, these turn the names of mid-2024 into today's.
_RENAMED = (
    (r"/offset$", "/shift"),
    (r"^actor/", "pol/"),
    (r"^critic/", "val/"),
    (r"^(rew|con|pol|val)/h(\d+)/norm/", r"\1/mlp/norm\2/"),
    (r"^(rew|con|pol|val)/h(\d+)/(?=kernel|bias)", r"\1/mlp/linear\2/"),
    (r"^(rew|con|val)/dist/out/", r"\1/head/out/"),
    (r"^pol/(\w+)/out/", r"pol/head/\1/logits/"),
    (r"^pol/(\w+)/std/", r"pol/head/\1/stddev/"),
    (r"^valnorm/low/", "valnorm/lo/"),
    (r"^valnorm/high/", "valnorm/hi/"),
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
    spaces: Spaces,
    sizes: Sequence[Sequence[Any]],
    older: bool,
) -> LoadedAgent:
    """The agent of `stored`, in the layout of mid-2024 if `older` and otherwise in today's.

    `sizes` are the heights and widths that the frames may have, the most trusted first.
    """
    config = config if older else config.under("agent")
    rssm, enc, dec = (config.under(name) for name in ("dyn.rssm", "enc.simple", "dec.simple"))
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
            _vector_encoder(t, enc, spaces.columns.vectors)
            _vector_decoder(t, dec, spaces, older)
            t.move_last(t.first("rssm.posterior_net"), t.seen_deter, t.vector_width)
        if t.has("enc/cnn0"):
            t.image_encoder(
                _part("enc/cnn", t.count("enc/cnn{}"), enc),
                sizes,
                downsample="stride" if older or enc.get("strided", bool) else "pool",
                outer=enc.get("outer", bool),
            )
            t.parts["decoder"] = _decoder(t, dec, older)
            t.name_images(spaces.columns, spaces.drawn)
        t.ignore("dec/mlp/", "dec/vec/")
        head = config.under("rewhead")
        coding = head.choose("dist" if older else "output", _CODINGS)
        t.head("reward_head", _head(t, "rew", head), stoch_first=reads_stoch_first(head))
        if older and coding.endswith("bins"):  # the layer is padded to an even size
            t.keep_outputs("reward_head.output", head.get("bins", int))
        head = config.under("conhead")
        t.head("continue_head", _head(t, "con", head), stoch_first=reads_stoch_first(head))
        agent = t.build(
            classes=rssm.get("classes", int),
            unimix=rssm.get("unimix", float),
            symlog_inputs=enc.get("symlog", bool, True),
            symlog_outputs=dec.get("symlog", bool, dec.get("vecdist", str, "symlog_mse") != "mse"),
            reward_coding=coding,
            folded_discount=discount(config) if config.get("contdisc", bool, False) else 1.0,
        )
    with agent.optional("actor"):
        if (actor := Filing(path, stored, _SPELLING, ("pol/",))).left:
            _actor(agent, actor, config, spaces, older)
    with agent.optional("critic"):
        if (critic := Filing(path, stored, _SPELLING, ("val/", "valnorm/"))).left:
            _critic(agent, critic, config, older)
    return agent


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


def _head(filing: Filing, name: str, settings: Settings) -> Part:
    outputs = [f"{name}/head/{kind}" for kind in ("logits", "logit", "pred", "out")]
    return replace(_mlp(name, settings), output=next(filter(filing.has, outputs), outputs[0]))


def _actor(
    agent: LoadedAgent, filing: Filing, config: Settings, spaces: Spaces, older: bool
) -> None:
    name = "actor" if older else "policy"
    settings, outputs = config.under(name), []
    actions: list[Action] = []
    for key in spaces.columns.actions:
        layers = [f"pol/head/{key}/{kind}" for kind in ("logits", "mean", "stddev")]
        layers = [layer for layer in layers if filing.has(layer)]
        size, count = filing.outputs(layers[0]), spaces.entries(key)
        if len(layers) == 2:
            actions.append(config.choose(f"{name}_dist_cont", _controls(size, settings)))
        else:  # today's categorical head takes no notice of unimix
            mixes = {"categorical": 0.0, "onehot": settings.get("unimix", float)}
            actions += [Choice(size // count, config.choose(f"{name}_dist_disc", mixes))] * count
        outputs += layers
    part = _mlp("pol", settings)
    add_actor(agent, filing, part, outputs, actions, stoch_first=reads_stoch_first(settings))


def _controls(size: int, actor: Settings) -> dict[str, Control]:
    """The continuous distributions, by their names in either layout."""
    form = bounded_gaussian(actor.get("minstd", float), actor.get("maxstd", float))
    return {
        "bounded_normal": Control(size, form),
        "normal": Control(size, form),
        "trunc_normal": Control(size, form, "truncate"),
        "normal_logstd": Control(size, Gaussian(squash="exp")),
    }


def _critic(agent: LoadedAgent, filing: Filing, config: Settings, older: bool) -> None:
    agent.discount, settings = discount(config), config.under("critic" if older else "value")
    coding = settings.choose("dist" if older else "output", _CODINGS)
    add_critic(
        agent,
        filing,
        _head(filing, "val", settings),
        coding,
        stoch_first=reads_stoch_first(settings),
        bins=settings.get("bins", int) if coding.endswith("bins") else 1,
        normalised=_value_normalisation(filing, config.under("valnorm")),
    )


def _value_normalisation(filing: Filing, settings: Settings) -> tuple[float, float]:
    """The offset and the scale of the critic's targets, from whichever averages are stored."""
    averages = {
        name: filing.take(stored).double().squeeze()
        for name in ("corr", "mean", "sqrs", "lo", "hi")
        if (stored := f"valnorm/{name}/value") in filing.left
    }
    if not averages:
        return 0.0, 1.0
    if "corr" in averages:  # the weight that the averages have gathered since they were zero
        weight = averages.pop("corr").clamp(min=settings.get("rate", float))
        averages = {name: value / weight for name, value in averages.items()}
    offset, other = averages.values()
    scale = (other - offset**2).relu().sqrt() if "mean" in averages else other - offset
    return offset.item(), scale.clamp(min=settings.get("limit", float)).item()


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


def _vector_decoder(t: Translation, dec: Settings, spaces: Spaces, older: bool) -> None:
    """Integers are predicted as classes, which only the replay can tell from their entries."""
    columns, heads, integers = spaces.columns, {}, {}
    known = dec.get("vecdist", str, "mse") in ("symlog_mse", "mse")
    for key in columns.vectors:
        head = f"dec/vec/{key.replace('/', '_') if older else key}"
        if key in spaces.shapes and columns.widths[key] != spaces.entries(key):
            integers[key] = spaces.entries(key)
            heads[key] = f"{head}/{'pred' if older else 'logits'}"
        elif known:
            heads[key] = f"{head}/pred"
    stoch_first = reads_stoch_first(dec) if older else True
    t.vector_decoder(columns, _mlp("dec", dec), heads, stoch_first=stoch_first, integers=integers)


def _decoder(t: Translation, dec: Settings, older: bool) -> ImageDecoder | None:
    if not any(name.startswith(("dec/imgout", "dec/conv")) for name in t.left):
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
