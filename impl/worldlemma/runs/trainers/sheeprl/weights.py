"""The weights of SheepRL. Its heads read (z, h), and its decoder's grid has channels first."""

from __future__ import annotations

from dataclasses import replace

from worldlemma.dreamer.architecture import Gaussian, Style
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.dreamer.policy import Action, Choice, Control
from worldlemma.protocols import Interface
from worldlemma.runs.formats.checkpoint_file import CheckpointFile
from worldlemma.runs.replay import Columns
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.behaviour import add_actor, add_critic, bounded_gaussian
from worldlemma.runs.trainers.filing import TORCH, TORCH_ACTIVATIONS, Filing, Part
from worldlemma.runs.trainers.translation import Translation, translating

_ACTIVATIONS = {f"torch.nn.{name}": ours for name, ours in TORCH_ACTIVATIONS.items()}
_IS_NORMED = {
    "sheeprl.models.models.LayerNorm": True,
    "sheeprl.models.models.LayerNormChannelLast": True,
    "torch.nn.LayerNorm": True,
    "torch.nn.Identity": False,
}


def translate(file: CheckpointFile, config: Settings, columns: Columns) -> LoadedAgent:
    """The agent in `file`, which reads the observations in `columns`."""
    path, stored = file.path, file.module_state(file.section("world_model"))
    model = config.under("algo.world_model")
    with translating(path):
        t = Translation(path, stored, TORCH)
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
            name, decoded = "observation_model.mlp_decoder", config.names("algo.mlp_keys.decoder")
            heads = {key: f"{name}.heads.{i}" for i, key in enumerate(decoded)}
            mlp = _mlp(f"{name}.model", model.under("observation_model"))
            t.vector_decoder(columns, mlp, heads, stoch_first=True)
        if columns.images:
            name = "encoder.cnn_encoder.model.0"
            style = _style(model.under("encoder"), "cnn_act", "cnn_layer_norm")
            t.image_encoder(_sequence(name, t.count(name + "._model.{}", 3), style), flatten="chw")
            if drawn := config.names("algo.cnn_keys.decoder"):
                _decoder(t, model.under("observation_model"))
            t.name_images(columns, drawn)
        t.ignore("observation_model.mlp_decoder." if columns.images else "observation_model.")
        for target, name, settings in (
            ("reward_head", "reward_model", "reward_model"),
            ("continue_head", "continue_model", "discount_model"),
        ):
            t.head(target, _head(name, model.under(settings)), stoch_first=True)
        agent = t.build(
            classes=model.get("discrete_size", int),
            unimix=config.get("algo.unimix", float),
            observes_reward=vectors == ("reward",),
        )
    with agent.optional("actor"):
        if (actor := _section(file, "actor")).left:
            _actor(agent, actor, config)
    with agent.optional("critic"):
        if (critic := _section(file, "critic")).left:
            agent.discount = config.get("algo.gamma", float)
            part = _head("", config.under("algo.critic"))
            add_critic(agent, critic, part, "symlog_bins", stoch_first=True)
    agent.interface = _interface(agent.interface, config.under("env"), vectors)
    return agent


def _interface(model: Interface, env: Settings, vectors: tuple[str, ...]) -> Interface:
    """Of its environments, only DeepMind Control's rescales actions. DreamerV3 stacks no frames."""
    squashed = "SheepRL trained the model on the tanh of each reward (env.clip_rewards)."
    limit = env.get("max_episode_steps", int, 0)
    return replace(
        model,
        reward_key="reward" if "reward" in vectors else None,
        action_repeat=max(env.get("action_repeat", int, 1), 1),
        unit_actions=env.get("wrapper._target_", str, "").endswith("DMCWrapper"),
        time_limit=limit if limit > 0 else None,
        notes=(squashed,) * env.get("clip_rewards", bool, False),
    )


def _section(file: CheckpointFile, name: str) -> Filing:
    """The actor or the critic. Plan2Explore has several, and those for the task are taken."""
    section = file.section(name) or file.section(f"{name}_task")
    return Filing(file.path, file.module_state(section), TORCH)


def _actor(agent: LoadedAgent, filing: Filing, config: Settings) -> None:
    settings = config.under("algo.actor")
    if not settings.get("cls", str).endswith(".agent.Actor"):
        raise settings.refuse("cls", "worldlemma rebuilds only the plain Actor.")
    heads = [f"mlp_heads.{i}" for i in range(filing.count("mlp_heads.{}"))]
    sizes = [filing.outputs(head) for head in heads]
    actions: list[Action] = [Choice(size, config.get("algo.unimix", float)) for size in sizes]
    if sizes == [2 * agent.architecture.actions]:
        actions = [_control(agent.architecture.actions, config)]
    part = _sequence("model", settings.count("mlp_layers"), _style(settings))
    add_actor(agent, filing, part, heads, actions, stoch_first=True)


def _control(size: int, config: Settings) -> Control:
    actor = config.under("algo.actor")
    low, shift = actor.get("min_std", float), actor.get("init_std", float)
    scaled = Control(size, bounded_gaussian(low, 1.0, shift))  # it never passes max_std on
    squashed = Gaussian(mean_limit=5.0, squash="softplus", shift=shift, floor=low)
    forms = {
        "auto": scaled,
        "scaled_normal": scaled,
        "normal": Control(size, Gaussian(squash="abs")),
        "tanh_normal": Control(size, squashed, "tanh"),
    }
    control = config.choose("distribution.type", forms, "auto")
    return replace(control, clip=max(actor.get("action_clip", float), 0.0))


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
    layers = f"{name}._model." if name else "_model."
    units = [(f"{layers}{3 * i}", f"{layers}{3 * i + 1}") for i in range(count)]
    return Part(units, style, f"{layers}{3 * count}" if output else None)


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
