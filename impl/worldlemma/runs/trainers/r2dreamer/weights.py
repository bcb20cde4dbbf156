"""The weights of r2dreamer. Its heads read (z, h), and its blocks are stored (out, in, block).

Only the loss that `rep_loss` names differs between its agents. The projectors, prototypes and
averaged encoder of those losses serve training alone, and stay on disk.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from worldlemma.dreamer.architecture import Key, Recurrence, RewardCoding, Style
from worldlemma.dreamer.loaded import LoadedAgent
from worldlemma.dreamer.policy import Action, Choice, Control
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.settings import Settings
from worldlemma.runs.trainers.behaviour import add_actor, add_critic, bounded_gaussian
from worldlemma.runs.trainers.filing import TORCH, TORCH_ACTIVATIONS, Filing, Part
from worldlemma.runs.trainers.translation import Translation, translating

_OWNED = ("encoder.", "rssm.", "decoder.", "reward.", "cont.")
_CODINGS: dict[str, RewardCoding] = {"symexp_twohot": "symexp_bins"}
_GROUPS = 32


@dataclass(frozen=True)
class _Settings:
    """What the shapes do not show. What the user supplies comes before the run's own."""

    model: Settings
    assumed: Settings

    def style(self, part: str) -> Style:
        """Of a part's units. Only the encoder's convolutions can do without their norm."""
        source, name = self.model, f"{part}.act"
        if "activation" in self.assumed:
            source, name = self.assumed, "activation"
        return Style(source.choose(name, TORCH_ACTIVATIONS, "SiLU"), "rms", 1e-4, bias=True)

    def mlp(self, filing: Filing, name: str, part: str, *, output: bool = False) -> Part:
        """The MLP stored under `name`, whose settings are `part`. Its layers bear a label."""
        if not part.startswith("encoder"):
            self.model.choose(f"{part}.symlog_inputs", {False: None}, False)
        first = re.compile(rf"({re.escape(name)}(\.mlp)?\.layers\.\w+)_linear0\.weight")
        label = next((found[1] for found in map(first.fullmatch, filing.left) if found), name)
        count = filing.count(label + "_linear{}")
        units = [(f"{label}_linear{i}", f"{label}_norm{i}") for i in range(count)]
        return Part(units, self.style(part), f"{name}.last" if output else None)

    def coding(self, part: str) -> RewardCoding:
        return self.model.choose(f"{part}.dist.name", _CODINGS, "symexp_twohot")

    def decodes_its_input(self, keys: str) -> bool:
        """Whether the decoder chose its observations by the same pattern as the encoder."""
        patterns = {self.model.get(f"{part}.{keys}", str, "") for part in ("encoder", "decoder")}
        return len(patterns) == 1


def translate(
    path: Path, stored: Mapping[str, StoredArray], config: Settings, assumed: Settings
) -> LoadedAgent:
    """The agent whose state is `stored`."""
    given = _Settings(config.under("model"), assumed)
    with translating(path):
        t = Translation(path, stored, TORCH, _OWNED)
        _rssm(t, given.style("rssm"))
        images = t.has("encoder.encoders.0.layers.0")
        vectors = f"encoder.encoders.{int(images)}"
        if (mlp := given.mlp(t, vectors, "encoder.mlp")).units:
            t.stack("vector_encoder", mlp)
            _vector_decoder(t, given)
        if images:
            supplied = re.findall(r"[0-9]+", str(assumed.get("image_size", object, "")))
            configured = config.get("env.size", list, [])
            _image_encoder(t, given, [[int(side) for side in supplied], configured])
            _image_decoder(t, given)
        if any(name.startswith("decoder.") for name in t.left):
            t.notes.append("A decoder is left out. It has other observations than the encoder.")
            t.ignore("decoder.")
        for target, name in (("reward_head", "reward"), ("continue_head", "cont")):
            t.head(target, given.mlp(t, name, name, output=True), stoch_first=True)
        classes = given.model.get("rssm.discrete", int, t.stoch // _GROUPS)
        agent = t.build(
            classes=assumed.count("classes", classes, most=2**20),
            unimix=given.model.get("rssm.unimix_ratio", float, 0.01),
            symlog_inputs=given.model.get("encoder.mlp.symlog_inputs", bool, True),
            symlog_outputs=given.model.choose(
                "decoder.mlp_dist.name", {"symlog_mse": True, "mse": False}, "symlog_mse"
            ),
            reward_coding=given.coding("reward"),
        )
    with agent.optional("actor"):
        if (actor := Filing(path, stored, TORCH, ("actor.",))).left:
            actions = _actions(agent.architecture.actions, actor.outputs("actor.last"), given)
            part = given.mlp(actor, "actor", "actor")
            add_actor(agent, actor, part, ["actor.last"], actions, stoch_first=True)
    with agent.optional("critic"):
        if (critic := Filing(path, stored, TORCH, ("value.",))).left:
            agent.discount = 1 - 1 / given.model.get("horizon", int, 333)
            part = given.mlp(critic, "value", "critic", output=True)
            add_critic(agent, critic, part, given.coding("critic"), stoch_first=True)
    return agent


def _rssm(t: Translation, style: Style) -> None:
    """The setting `initial` is unused: an episode starts from zeros."""
    cell = "rssm._deter_net._dyn"
    for i in range(3):
        weight = t.unit(f"rssm.cell.inputs.{i}", (f"{cell}_in{i}.0", f"{cell}_in{i}.1"), style)
    layers = t.count(cell + "_hid.dyn_hid_{}")
    for i in range(layers):
        _blocks(t, f"rssm.cell.units.{i}.layer", f"{cell}_hid.dyn_hid_{i}")
        t.norm(f"rssm.cell.units.{i}.norm", f"{cell}_hid.norm_{i}", style)
    blocks = _blocks(t, "rssm.cell.gates", f"{cell}_gru")
    deter = len(t.weights["rssm.cell.gates.bias"]) // 3
    t.parts["recurrence"] = Recurrence(
        deter, len(weight), style, blocks, layers, learned_start=False, action_clip=1.0
    )
    for target, name in (("rssm.prior_net", "img_net"), ("rssm.posterior_net", "obs_net")):
        prefix = f"rssm._{name}.{name}_"
        units = [(f"{prefix}{i}", f"{prefix}n_{i}") for i in range(t.count(prefix + "{}"))]
        t.stack(target, Part(units, style, f"{prefix}logit"))


def _blocks(t: Translation, target: str, source: str) -> int:
    """File a block-diagonal layer, and give its number of blocks."""
    weight = t.layer(target, source).permute(2, 1, 0).contiguous()
    t.weights[f"{target}.weight"] = weight
    return len(weight)


def _image_encoder(t: Translation, given: _Settings, sizes: list[list[int]]) -> None:
    """Each stage is a convolution, a pool, perhaps a norm, and an activation."""
    layers, style = "encoder.encoders.0.layers.", given.style("encoder.cnn")
    normed = t.has(layers + "2")
    stride = 4 if normed else 3
    places = range(0, stride * t.count(layers + "{}", stride), stride)
    units = [(f"{layers}{i}", f"{layers}{i + 2}") for i in places]
    part = Part(units, style if normed else replace(style, norm="none"))
    t.image_encoder(part, sizes, downsample="pool", flatten="chw")
    if (keys := given.model.get("encoder.cnn_keys", str, "image")) == "image":
        t.parts["image_keys"] = (Key("image", t.parts["image"][2]),)
    else:
        t.notes.append(
            f"The encoder reads the images {keys!r}, and is given them in [0, 1]. r2dreamer "
            "divides only `image` by 255, so the environment must have scaled any other."
        )


def _image_decoder(t: Translation, given: _Settings) -> None:
    """Each stage doubles the grid, and has a convolution, a norm and an activation."""
    name, count = "decoder._cnn", 0
    while t.has(f"{name}.layers.{4 * count + 1}"):
        count += 1
    output = f"{name}.layers.{4 * count - 3}"
    if t.outputs(output) != t.parts["image"][2] or not given.decodes_its_input("cnn_keys"):
        return
    style = given.style("decoder.cnn")
    given.model.choose("decoder.cnn_dist.name", {"mse": None}, "mse")
    blocks = _blocks(t, "decoder.from_deter", f"{name}.sp0")
    stoch = t.stack(
        "decoder.from_stoch", Part([(f"{name}.sp1.0", f"{name}.sp1.1")], style, f"{name}.sp2")
    )
    t.norm("decoder.grid_norm", f"{name}.sp_norm.0", style)
    units = [(f"{name}.layers.{4 * i + 1}", f"{name}.layers.{4 * i + 2}") for i in range(count - 1)]
    t.image_decoder(
        Part(units, style, output),
        "torch",
        upsample="nearest",
        blocks=blocks,
        stoch_widths=stoch.widths,
        normed_grid=True,
        sigmoid=True,
    )


def _vector_decoder(t: Translation, given: _Settings) -> None:
    """One layer gives all the vectors, in the order in which the encoder joins them."""
    size = t.weights[t.first("vector_encoder")].shape[1]
    if t.outputs("decoder._mlp.last") == size and given.decodes_its_input("mlp_keys"):
        part = given.mlp(t, "decoder._mlp", "decoder.mlp", output=True)
        t.head("vector_decoder", part, stoch_first=True)


def _actions(size: int, outputs: int, given: _Settings) -> list[Action]:
    """The weights show whether actions are continuous, but not how several choices divide them."""
    dist = given.model.under("actor.dist")
    if outputs == 2 * size:
        dist.choose("cont.name", {"bounded_normal": None}, "bounded_normal")
        low, high = dist.get("cont.min_std", float, 0.1), dist.get("cont.max_std", float, 1.0)
        return [Control(size, bounded_gaussian(low, high))]
    sizes = re.findall(r"[0-9]+", str(given.assumed.get("action_sizes", object, size)))
    kind = "multi_disc" if len(sizes) > 1 else "disc"
    return [Choice(int(n), dist.get(f"{kind}.unimix_ratio", float, 0.01)) for n in sizes]
