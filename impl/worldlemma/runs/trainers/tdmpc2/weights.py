"""The weights of TD-MPC2, whose critics are stacked along a leading axis."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import torch

from worldlemma._core.errors import InputError
from worldlemma.dreamer.architecture import Stack, Style
from worldlemma.dreamer.loaded import fill, stored_dtype
from worldlemma.protocols import ActionPart, Interface, Traits
from worldlemma.runs.formats import limits
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.limits import require_within
from worldlemma.runs.trainers.filing import TORCH, Filing, Part
from worldlemma.runs.trainers.tdmpc2.model import SIDE, STRIDES, LatentModel, Shape
from worldlemma.runs.trainers.tdmpc2.settings import Recipe
from worldlemma.runs.trainers.translation import translating

_STYLE = Style("mish", "layer", 1e-5, bias=True)
_COPIES = ("_detach_Qs", "_target_Qs")
_NUMBERED = ("weight", "bias", "ln.weight", "ln.bias")
"""Until late 2024 the critics' weights were numbered, in this order within each layer."""
_PLANNER = (
    "TD-MPC2 acts by planning in its model. What is played and judged here is its policy network, "
    "which only seeds that search and may earn less than the logged return."
)
_SHIFTS = "TD-MPC2 shifts each frame at random by up to 3 pixels, even to act. Here none is."


def translate(path: Path, stored: Mapping[str, StoredArray], recipe: Recipe) -> LatentModel:
    """The model whose state is `stored`."""
    named = {_renamed(name): a for name, a in stored.items() if not name.startswith(_COPIES)}
    with translating(path):
        filing, notes = Filing(path, named, TORCH), list[str]()
        dynamics = _stack(filing, "dynamics", "_dynamics")
        latent = dynamics.widths[-1]
        if recipe.simplex < 1 or latent % recipe.simplex:
            raise InputError(
                f"Its latent of {latent} entries is not made of groups of {recipe.simplex}. "
                "Supply the run's simnorm_dim."
            )
        convolutions = _convolutions(filing, latent)
        encoder = None if convolutions else _stack(filing, "encoder", "_encoder.state")
        first = "encoder.0.weight" if convolutions else filing.first("encoder")
        critic, critics = _critics(filing, path)
        shape = Shape(
            observation=filing.weights[first].shape[1],
            actions=filing.weights[filing.first("dynamics")].shape[1] - latent,
            latent=latent,
            simplex=recipe.simplex,
            convolutions=convolutions,
            encoder=encoder,
            dynamics=dynamics,
            bins=filing.outputs(f"_reward.{filing.count('_reward.{}') - 1}"),
            reward=_stack(filing, "reward_head", "_reward"),
            termination=_termination(filing, notes),
            policy=_stack(filing, "actor", "_pi"),
            critic=critic,
            critics=critics,
            bin_range=recipe.bins,
            log_deviations=_log_deviations(filing, recipe),
        )
        if shape.bins < 2:
            raise InputError("Its rewards are not spread over bins. Load it with --model.")
        weights = filing.finish()
        traits = Traits(
            discount=recipe.discount,
            unit_pixels=True,
            simplex_latent=True,
            carried=1,
            stored_dtype=stored_dtype(weights),
            notes=tuple(notes),
            interface=_interface(shape, recipe),
        )
        with torch.device("meta"):
            model = LatentModel(shape, traits)
        fill(model, weights)
    return model


def _renamed(name: str) -> str:
    if numbered := re.fullmatch(r"_Qs\.params\.(\d{1,4})", name):
        layer, kind = divmod(int(numbered[1]), len(_NUMBERED))
        return f"_Qs.params.{layer}.{_NUMBERED[kind]}"
    return re.sub(r"^_terminated\.", "_termination.", name)


def _stack(filing: Filing, target: str, source: str) -> Stack:
    """File an MLP: units, and then a plain layer unless it gives a latent."""
    count = filing.count(source + ".{}.ln")
    units = [(f"{source}.{i}", f"{source}.{i}.ln") for i in range(max(count, 1))]
    output = f"{source}.{count}"
    return filing.stack(target, Part(units, _STYLE, output if filing.has(output) else None))


def _convolutions(filing: Filing, latent: int) -> tuple[tuple[int, int], ...]:
    """They follow the random shift and the scaling, and alternate with activations."""
    if not filing.has("_encoder.rgb.2"):
        return ()
    found, side = [], SIDE
    for i, stride in enumerate(STRIDES):
        weight = filing.layer(f"encoder.{2 * i}", f"_encoder.rgb.{2 * i + 2}")
        found.append((len(weight), weight.shape[-1]))
        side = (side - weight.shape[-1]) // stride + 1
    if (features := found[-1][0] * side**2) != latent:
        raise InputError(
            f"Its encoder gives {features} features for a {SIDE}x{SIDE} frame, and its dynamics "
            f"take {latent}. Load a modified model with --model."
        )
    return tuple(found)


def _critics(filing: Filing, path: Path) -> tuple[Stack, int]:
    """File each critic on its own, and give their layers and their number."""
    _stack(filing, "stacked", "_Qs.params")
    names = [name for name in filing.weights if name.startswith("stacked.")]
    stacked = {name.removeprefix("stacked."): filing.weights.pop(name) for name in names}
    count = len(stacked["output.bias"])
    require_within(path, "critics", count, limits.LAYERS)
    for name, weights in stacked.items():
        filing.weights |= {f"critics.{i}.{name}": weight for i, weight in enumerate(weights)}
    widths = (weight.shape[1] for name, weight in stacked.items() if name.endswith("norm.scale"))
    return Stack(tuple(widths), _STYLE), count


def _termination(filing: Filing, notes: list[str]) -> Stack | None:
    """For some weeks of 2025 every model had this head, but only an episodic one trained it."""
    if not filing.has("_termination.0"):
        return None
    trained = filing.weights["dynamics.units.0.layer.bias"].any()
    if trained and not filing.left["_termination.0.bias"].read().any():
        filing.ignore("_termination.")
        notes.append("The termination head is left out. It was never trained, nor used.")
        return None
    return _stack(filing, "termination_head", "_termination")


def _log_deviations(filing: Filing, recipe: Recipe) -> tuple[float, float]:
    """The trainer stores whole numbers as such, so these need not be floating-point."""
    if "log_std_min" not in filing.left:
        return recipe.log_deviations
    low, span = (float(filing.left.pop(f"log_std_{n}").read().item()) for n in ("min", "dif"))
    return low, low + span


def _interface(shape: Shape, recipe: Recipe) -> Interface:
    images = bool(shape.convolutions)
    notes = [_PLANNER] * recipe.plans + [_SHIFTS] * images
    if recipe.action_repeat is None:
        notes.append("The action repeat is taken to be 1. Supply action_repeat if it was not.")
    return Interface(
        observation=(SIDE, SIDE, shape.observation) if images else (shape.observation,),
        actions=(ActionPart(shape.actions, discrete=False),),
        frame_stack=shape.observation // 3 if images and shape.observation % 3 == 0 else 1,
        action_repeat=recipe.action_repeat or 1,
        time_limit=recipe.episode_length,
        notes=tuple(notes),
    )
