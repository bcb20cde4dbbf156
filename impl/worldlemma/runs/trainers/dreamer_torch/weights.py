"""The weights of dreamerv3-torch. Its heads read (z, h), and its gates (message, h)."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from worldlemma.dreamer.architecture import Gaussian, RewardCoding, Style
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.dreamer.policy import Choice, Control
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.replay import Columns
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.behaviour import add_actor, add_critic, bounded_gaussian
from worldlemma.runs.trainers.filing import TORCH, TORCH_ACTIVATIONS, Filing, Part
from worldlemma.runs.trainers.translation import Translation, translating

_ACTIVATIONS = TORCH_ACTIVATIONS | {ours: ours for ours in TORCH_ACTIVATIONS.values()}
_DECODER = "heads.decoder"
_ACTOR, _CRITIC = "_task_behavior.actor", "_task_behavior.value"
_SPREADS = {
    "sigmoid2": Gaussian(rate=0.5, gain=2.0),
    "sigmoid": Gaussian(),
    "softplus": Gaussian(squash="softplus"),
    "abs": Gaussian(squash="abs", shift=1.0),
}


def translate(
    file: CheckpointFile,
    stored: Mapping[str, StoredArray],
    assumed: Settings,
    classes: int,
    columns: Columns,
) -> LoadedAgent:
    """The agent in `file`, whose weights under `_wm.` are `stored`."""

    def style(prefix: str, setting: str) -> Style:
        normed = any(name.startswith(prefix) and "norm" in name for name in stored)
        activation = assumed.choose(setting, _ACTIVATIONS, "SiLU")
        return Style(activation, "layer" if normed else "none")

    with translating(file.path):
        t = Translation(file.path, stored, TORCH)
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
        coding = _coding(t, "heads.reward")
        t.stack("reward_head", _mlp(t, "heads.reward", "Reward", core, output=True))
        features = t.weights[t.first("reward_head")].shape[1]
        if t.stoch == 2 * (features - t.parts["recurrence"].deter):  # a mean and a spread each
            t.parts["gaussian"] = _gaussian(t, assumed)
        t.move_last(t.first("reward_head"), 0, t.stoch)
        if (mlp := _mlp(t, "encoder._mlp", "Encoder", encoding)).units:
            t.stack("vector_encoder", mlp)
            _vector_decoder(t, columns, decoding)
        if t.has("encoder._cnn.layers.0"):
            t.image_encoder(_convolutions(t, "encoder", encoding), flatten="chw")
            _decoder(t, decoding, assumed.get("cnn_sigmoid", bool, False))
            t.name_images(columns)
        t.ignore(f"{_DECODER}._mlp.")
        t.head("continue_head", _mlp(t, "heads.cont", "Cont", core, output=True), stoch_first=True)
        agent = t.build(
            classes=classes,
            unimix=assumed.get("unimix", float, 0.01),
            symlog_inputs=assumed.get("symlog_inputs", bool, True),
            reward_coding=coding,
        )
    state = file.module_state(file.section("agent_state_dict") or file.contents)
    with agent.optional("actor"):
        _actor(agent, Filing(file.path, state, TORCH, (f"{_ACTOR}.",)), core, assumed)
    with agent.optional("critic"):
        _critic(agent, Filing(file.path, state, TORCH, (f"{_CRITIC}.",)), core, assumed)
    return agent


def _with_defaults(assumed: Settings, **defaults: str | float) -> tuple[Settings, list[str]]:
    """The settings named, as supplied or else the trainer's defaults, and a note of the latter."""
    values = {name: assumed.get(name, object, default) for name, default in defaults.items()}
    left = ", ".join(f"{name}={value}" for name, value in values.items() if name not in assumed)
    note = f"dreamerv3-torch's default is assumed for {left}. Supply any that the run changed."
    return Settings(values, "assume"), [note] if left else []


def _gaussian(t: Translation, assumed: Settings) -> Gaussian:
    given, notes = _with_defaults(
        assumed, dyn_mean_act="none", dyn_std_act="sigmoid2", dyn_min_std=0.1
    )
    t.notes += notes
    return replace(
        given.choose("dyn_std_act", _SPREADS),
        mean_limit=given.choose("dyn_mean_act", {"none": 0.0, "tanh5": 5.0}),
        floor=given.get("dyn_min_std", float),
    )


def _coding(filing: Filing, head: str) -> RewardCoding:
    return "symlog_bins" if filing.outputs(f"{head}.mean_layer") > 1 else "symlog"


def _actor(agent: LoadedAgent, filing: Filing, style: Style, assumed: Settings) -> None:
    if not filing.left:
        return
    outputs = [f"{_ACTOR}.mean_layer"]
    size = filing.outputs(outputs[0])
    action: Choice | Control
    if filing.has(f"{_ACTOR}.std_layer"):
        outputs.append(f"{_ACTOR}.std_layer")
        given, notes = _with_defaults(
            assumed, actor_dist="normal", actor_min_std=0.1, actor_max_std=1.0
        )
        low, high = given.get("actor_min_std", float), given.get("actor_max_std", float)
        forms = {
            "normal": bounded_gaussian(low, high),
            "trunc_normal": replace(_SPREADS["sigmoid2"], mean_limit=1.0, floor=low),  # only clips
        }
        action = Control(size, given.choose("actor_dist", forms), clip=1.0)
    else:
        given, notes = _with_defaults(assumed, actor_dist="onehot", actor_unimix=0.01)
        action = given.choose(
            "actor_dist", {"onehot": Choice(size, given.get("actor_unimix", float))}
        )
    part = _mlp(filing, _ACTOR, "Actor", style)
    add_actor(agent, filing, part, outputs, [action], stoch_first=True)
    agent.notes += tuple(notes)


def _critic(agent: LoadedAgent, filing: Filing, style: Style, assumed: Settings) -> None:
    if not filing.left:
        return
    given, notes = _with_defaults(assumed, discount=0.997)
    agent.discount = given.get("discount", float)
    part = _mlp(filing, _CRITIC, "Value", style, output=True)
    add_critic(agent, filing, part, _coding(filing, _CRITIC), stoch_first=True)
    agent.notes += tuple(notes)


def _vector_decoder(t: Translation, columns: Columns, style: Style) -> None:
    """Without a replay to name the keys, those of the decoder's heads are taken."""
    prefix = f"{_DECODER}._mlp.mean_layer."
    layers = (name.removesuffix(".bias") for name in t.left if name.endswith(".bias"))
    heads = {layer.removeprefix(prefix): layer for layer in layers if layer.startswith(prefix)}
    columns = replace(columns, vectors=columns.vectors or tuple(heads))
    t.vector_decoder(
        columns, _mlp(t, f"{_DECODER}._mlp", "Decoder", style), heads, stoch_first=True
    )


def _latent(layers: str, output: str, style: Style) -> Part:
    unit = (f"dynamics._{layers}_layers.0", f"dynamics._{layers}_layers.1")
    return Part([unit], style, f"dynamics._{output}_layer")


def _mlp(t: Filing, name: str, label: str, style: Style, *, output: bool = False) -> Part:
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
