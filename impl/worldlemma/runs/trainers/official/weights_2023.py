"""The weights of the official DreamerV3 of 2023: strided convolutions and a dense cell."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from worldlemma.dreamer.architecture import Gaussian, RewardCoding, Style
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.dreamer.policy import Action, Choice, Control
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.behaviour import add_actor, add_critic, bounded_gaussian
from worldlemma.runs.trainers.filing import JAX_ACTIVATIONS, Filing, Part, Spelling
from worldlemma.runs.trainers.official.spaces import Spaces, discount, reads_stoch_first
from worldlemma.runs.trainers.translation import Translation, translating

_SPELLING = Spelling("/kernel", "/bias", "/scale", "/bias", jax=True)
_CODINGS: dict[str, RewardCoding] = {
    "symlog_disc": "symlog_bins",
    "symlog_mse": "symlog",
    "mse": "linear",
}
_ACTOR, _CRITIC = "task_behavior/ac/actor", "task_behavior/critic/net"


def translate(
    path: Path, stored: Mapping[str, StoredArray], config: Settings, spaces: Spaces
) -> LoadedAgent:
    """The agent whose weights, without their leading `agent/` and `wm/`, are `stored`."""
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
        if not (classes := rssm.get("classes", int)):
            t.parts["gaussian"] = Gaussian(rate=0.5, gain=2.0, floor=0.1)
        columns = spaces.columns
        if t.has("enc/mlp/h0"):
            t.stack("vector_encoder", _mlp("enc/mlp", enc, "mlp_layers"))
            known = dec.get("vector_dist", str) in ("symlog_mse", "mse")
            heads = {key: f"dec/mlp/dist_{key}/out" for key in columns.vectors if known}
            mlp = _mlp("dec/mlp", dec, "mlp_layers")
            t.vector_decoder(columns, mlp, heads, stoch_first=reads_stoch_first(dec))
        if t.has("enc/cnn/s0res"):
            _encoder(t, enc)
            if t.has("dec/cnn/s0res"):
                _decoder(t, dec)
            t.name_images(columns, spaces.drawn)
        t.ignore("dec/mlp/" if t.parts.get("encoder") else "dec/")
        for target, name, head in (
            ("reward_head", "rew", config.under("reward_head")),
            ("continue_head", "cont", config.under("cont_head")),
        ):
            part = replace(_mlp(name, head, "layers"), output=f"{name}/dist_out/out")
            t.head(target, part, stoch_first=reads_stoch_first(head))
        agent = t.build(
            classes=classes,
            unimix=rssm.get("unimix", float),
            symlog_inputs=enc.get("symlog_inputs", bool),
            symlog_outputs=dec.get("vector_dist", str) == "symlog_mse",
            reward_coding=config.choose("reward_head.dist", _CODINGS),
        )
    with agent.optional("actor"):
        if (actor := Filing(path, stored, _SPELLING, (f"{_ACTOR}/",))).left:
            _actor(agent, actor, config, spaces)
    with agent.optional("critic"):
        if (critic := Filing(path, stored, _SPELLING, (f"{_CRITIC}/",))).left:
            agent.discount, settings = discount(config), config.under("critic")
            part = replace(_on_state(_CRITIC, settings), output=f"{_CRITIC}/dist_out/out")
            coding = settings.choose("dist", _CODINGS)
            add_critic(agent, critic, part, coding, stoch_first=reads_stoch_first(settings))
    return agent


def _actor(agent: LoadedAgent, filing: Filing, config: Settings, spaces: Spaces) -> None:
    settings, outputs = config.under("actor"), [f"{_ACTOR}/dist_out/out"]
    size = filing.outputs(outputs[0])
    actions: list[Action]
    if filing.has(f"{_ACTOR}/dist_out/std"):
        outputs.append(f"{_ACTOR}/dist_out/std")
        form = bounded_gaussian(settings.get("minstd", float), settings.get("maxstd", float))
        actions = [config.choose("actor_dist_cont", {"normal": Control(size, form)})]
    else:
        config.choose("actor_dist_disc", {"onehot": None})
        classes = spaces.shapes.get("action", (size,))[-1]  # the replay holds them one-hot
        actions = [Choice(classes, settings.get("unimix", float))] * (size // classes)
    part = _on_state(_ACTOR, settings)
    add_actor(agent, filing, part, outputs, actions, stoch_first=reads_stoch_first(settings))


def _on_state(name: str, settings: Settings) -> Part:
    settings.choose("symlog_inputs", {False: None}, False)
    return _mlp(name, settings, "layers")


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
