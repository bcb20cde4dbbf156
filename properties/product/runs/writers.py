"""Write run folders as each trainer does, at any size. Each writer returns the reference."""

import json
import pickle
import sys
import types
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import yaml

from properties.product.runs import official_oracles, torch_oracles
from properties.product.runs.oracle import STEPS, Shape

SMALL = Shape()
STEP = 700
RETURNS = [(100, 1.0), (400, 2.5), (650, -1.0)]
TORCH_NAMES = {"silu": "SiLU", "relu": "ReLU", "elu": "ELU"}
ACTOR = {"minstd": 0.1, "maxstd": 1.0}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_chunk(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(path, **arrays)


def experience(reference):
    """The observations, rewards and episode starts, under the usual keys."""
    frames = {"image": reference["image"]} if "image" in reference else {}
    return reference["observations"] | frames | {k: reference[k] for k in ("reward", "is_first")}


def next_actions(reference):
    return np.roll(reference["prev_action"], -1, 0)


def _official(folder, shape, config, reference, *, indices):
    folder.mkdir(parents=True, exist_ok=True)
    config |= {"task": "game_level", "env": {"game": {"repeat": 1}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    write_rows(folder / "scores.jsonl", [{"step": s, "episode/score": r} for s, r in RETURNS])
    actions = next_actions(reference)
    actions = actions.argmax(1).astype(np.int32) if indices and not shape.continuous else actions
    chunk = folder / "replay" / f"20260101T000000F000000-first-000-{STEPS}.npz"
    write_chunk(chunk, **experience(reference), action=actions)
    return reference


def block_settings(s, reward_key):
    style = {"act": s.activation, "norm": "rms" if s.normed else "none", "layers": s.layers}
    vision = style | {"outer": s.outer, "strided": s.strided, "bspace": s.blocks}
    layers = dict.fromkeys(("imglayers", "obslayers", "dynlayers"), s.layers)
    latent = {"classes": s.classes, "unimix": s.unimix, "absolute": s.absolute}
    actor, critic = ("policy", "value") if reward_key == "output" else ("actor", "critic")
    today = actor == "policy"
    return {
        actor: style | ACTOR | {"unimix": s.unimix},
        f"{actor}_dist_disc": "categorical" if today else "onehot",
        f"{actor}_dist_cont": "bounded_normal" if today else "normal",
        critic: style | {reward_key: "symexp_twohot", "bins": s.bins},
        "valnorm": {"rate": 0.01, "limit": "1e-8"},
        "horizon": s.horizon,
        "contdisc": s.folded,
        "enc": {"simple": vision, "spaces": ".*"},
        "dec": {"simple": vision | {"block_space": s.blocks}},
        "dyn": {"rssm": style | layers | latent},
        "rewhead": style | {reward_key: "symexp_twohot", "bins": s.bins},
        "conhead": style,
    }


def save_folder(folder, step, weights, *, done=True, name=None):
    """One of today's save folders."""
    save = folder / "ckpt" / (name or f"20260101T000000F{step:06d}")
    save.mkdir(parents=True)
    moments = {f"opt/state/1/1/{name}": value + 1 for name, value in weights.items()}
    (save / "agent.pkl").write_bytes(pickle.dumps({"params": weights | moments, "counters": {}}))
    (save / "step.pkl").write_bytes(pickle.dumps(step))
    if done:
        (save / "done").touch()
    return save


def weights_of(oracle, shape=SMALL, seed=0):
    model = oracle(shape, seed)
    model.run()
    return model.weights


def write_current(folder, shape=SMALL, seed=0):
    oracle = official_oracles.Current(shape, seed)
    reference = oracle.run()
    save_folder(folder, STEP, oracle.weights)
    config = {"agent": block_settings(shape, "output")}
    return _official(folder, shape, config, reference, indices=True)


def save_single_file(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    with foreign_classes("optax._src.base", "EmptyState") as (empty,):
        state = {"step": STEP, "agent": weights | {"agent/opt/state": (empty(), (empty(),))}}
        (folder / "checkpoint.ckpt").write_bytes(pickle.dumps(state))


def write_2024(folder, shape=SMALL, seed=0):
    oracle = official_oracles.Mid2024(replace(shape, strided=True), seed)
    reference = oracle.run()
    save_single_file(folder, oracle.stored())
    return _official(folder, shape, block_settings(shape, "dist"), reference, indices=True)


def write_2023(folder, shape=SMALL, seed=0):
    s = replace(shape, kernel=4, outer=False, absolute=False)
    oracle = official_oracles.Early2023(s, seed)
    reference = oracle.run()
    homes = {name: "agent/" if "behavior" in name else "agent/wm/" for name in oracle.weights}
    save_single_file(folder, {homes[name] + name: value for name, value in oracle.weights.items()})
    style = {"act": s.activation, "norm": "layer" if s.normed else "none"}
    coder = style | {"mlp_layers": s.layers, "cnn_blocks": s.residual_blocks, "resize": "stride"}
    start = "learned" if s.learned_start else "zeros"
    config = {
        "encoder": coder | {"symlog_inputs": True, "cnn_keys": "image", "mlp_keys": ".*"},
        "decoder": coder | {"cnn_sigmoid": s.sigmoid, "vector_dist": "symlog_mse"},
        "rssm": style
        | {"classes": 0 if s.gaussian else s.classes, "unimix": s.unimix, "initial": start},
        "reward_head": style | {"layers": s.layers, "dist": "symlog_disc"},
        "cont_head": style | {"layers": s.layers},
        "actor": style | ACTOR | {"layers": s.layers, "unimix": s.unimix},
        "critic": style | {"layers": s.layers, "dist": "symlog_disc"},
        **{"actor_dist_disc": "onehot", "actor_dist_cont": "normal", "horizon": s.horizon},
    }
    return _official(folder, s, config, reference, indices=False)


def save_torch(path, weights, *, updates, classes=SMALL.classes, prefix="_wm._orig_mod."):
    """A latest.pt, whose momentum for the latent's bias sums to zero in each group, as it must."""
    tensors = {name: torch.as_tensor(value) for name, value in weights.items()}
    behaviour = {name: value for name, value in tensors.items() if name.startswith("_task")}
    state = {prefix + name: value for name, value in tensors.items() if name not in behaviour}
    state |= behaviour | {f"_task_behavior._world_model.{n}": value for n, value in state.items()}
    grouped = state[f"{prefix}dynamics._obs_stat_layer.bias"].view(-1, classes)
    momentum = (grouped - grouped.mean(1, keepdim=True)).flatten()
    adam = {"state": {0: {"step": torch.tensor(float(updates)), "exp_avg": momentum}}}
    torch.save(
        {"agent_state_dict": state, "optims_state_dict": {"_wm._model_opt._opt": adam}}, path
    )


def torch_log(last):
    """One update for every 4 steps after the first 100, and a save every 300."""
    rows = [{"step": step, "train_return": value} for step, value in RETURNS]
    rows += [{"step": step, "eval_return": 0.0} for step in range(100, last, 300)]
    rows += [{"step": step, "update_count": (step - 100) / 4} for step in range(100, last, 100)]
    return sorted(rows, key=lambda row: row["step"])


def write_torch(folder, shape=SMALL, seed=0):
    oracle = torch_oracles.DreamerTorch(replace(shape, outer=False, absolute=False), seed)
    reference = oracle.run()
    episode = folder / "train_eps" / f"20260101T000000-abc-{STEPS}.npz"
    write_chunk(episode, **experience(reference), action=reference["prev_action"])
    save_torch(
        folder / "latest.pt",
        oracle.weights,
        updates=150,
        classes=2 if shape.gaussian else shape.classes,
    )
    write_rows(folder / "metrics.jsonl", torch_log(STEP))
    return reference


def torch_assumptions(s):
    found = {"activation": TORCH_NAMES[s.activation], "unimix": s.unimix, "cnn_sigmoid": s.sigmoid}
    return found | {"discount": 1 - 1 / s.horizon}


@contextmanager
def foreign_classes(module, *names):
    """Classes that pickle as if they came from `module`, which is gone again afterwards."""
    parts = module.split(".")
    modules = {".".join(parts[: i + 1]): types.ModuleType(part) for i, part in enumerate(parts)}
    classes = [type(name, (types.SimpleNamespace,), {"__module__": module}) for name in names]
    vars(modules[module]).update(zip(names, classes, strict=True))
    sys.modules.update(modules)
    try:
        yield classes
    finally:
        for name in modules:
            del sys.modules[name]


def write_events(path, scalars):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("wb") as file:
        for tag, step, value in scalars:
            event = Event(step=step)
            event.summary.value.add(tag=tag, simple_value=value)
            RecordWriter(file).write(event.SerializeToString())


def sheeprl_settings(s):
    norm = {"cls": "torch.nn.LayerNorm" if s.normed else "torch.nn.Identity", "kw": {"eps": "1e-3"}}
    act = f"torch.nn.{TORCH_NAMES[s.activation]}"
    part = dict.fromkeys(("layer_norm", "cnn_layer_norm", "mlp_layer_norm"), norm)
    part |= {"dense_act": act, "cnn_act": act, "mlp_layers": s.layers}
    names = ("recurrent", "transition", "representation", "observation", "reward", "discount")
    model = dict.fromkeys(("encoder", *(f"{name}_model" for name in names)), part)
    users = ("encoder", "decoder") if s.decoder else ("encoder",)
    actor = {"cls": "sheeprl.algos.dreamer_v3.agent.Actor", "action_clip": 1.0}
    actor |= {"min_std": 0.1, "max_std": 0.5, "init_std": 2.0}  # max_std has no effect
    return {
        "env": {"id": "game", "num_envs": 1},
        "checkpoint": {"every": 2},
        "algo": {
            "name": "dreamer_v3",
            "total_steps": STEP,
            "unimix": s.unimix,
            "gamma": 1 - 1 / s.horizon,
            "cnn_keys": dict.fromkeys(users, ("rgb",) if s.image else ()),
            "mlp_keys": dict.fromkeys(users, tuple(s.vectors)),
            "actor": part | actor,
            "critic": part,
            "world_model": model | {"discrete_size": s.classes, "decoupled_rssm": s.absolute},
        },
    }


def _sheeprl_sections(weights):
    sections = {"world_model": {}, "actor": {}, "critic": {}}
    for name, value in weights.items():
        section, _, rest = (
            name if name.startswith(("actor", "critic")) else f"world_model.{name}"
        ).partition(".")
        sections[section][rest] = torch.as_tensor(value)
    return sections


def write_sheeprl(folder, shape=SMALL, seed=0, *, memmap=True, position=2, stored_path="/gone"):
    """The ring buffer is full, and its oldest row is at `position`."""
    s = replace(shape, kernel=4, outer=False, sigmoid=False, learned_start=True)
    oracle = torch_oracles.SheepRL(s, seed)
    reference = oracle.run()
    version = folder / "version_0"
    memmaps = version / "memmap_buffer" / "rank_0" / "env_0"
    memmaps.mkdir(parents=True)
    (version / "checkpoint").mkdir()
    (version / "config.yaml").write_text(yaml.safe_dump(sheeprl_settings(s)))
    scalars = [("Rewards/rew_avg", *entry) for entry in RETURNS] + [
        ("Test/cumulative_reward", 0, 9)
    ]
    write_events(version / "events.out.tfevents.1", scalars)
    rows = reference["observations"] | {
        "actions": next_actions(reference).astype(np.float32 if s.continuous else np.int64),
        "rewards": reference["reward"][:, None].astype(float),
        "is_first": reference["is_first"][:, None].astype(float),
    }
    if s.image:
        rows["rgb"] = reference["image"].transpose(0, 3, 1, 2)
    ring = {key: np.roll(value, position, 0)[:, None].copy() for key, value in rows.items()}
    with foreign_classes("sheeprl.data", "Buffer", "MemmapArray") as (buffer, mapped):
        for key, value in ring.items() if memmap else ():
            value.tofile(memmaps / f"{key}.memmap")
            ring[key] = mapped(_shape=value.shape, _dtype=value.dtype, _filename=stored_path)
        state = {
            **_sheeprl_sections(oracle.weights),
            "rb": buffer(_buf=[buffer(_buf=ring, _pos=position, _full=True)]),
            "iter_num": STEP,
        }
        torch.save(state, version / "checkpoint" / f"ckpt_{STEP}_0.ckpt")
    return reference


WRITERS = {
    "dreamerv3": write_current,
    "dreamerv3-2024": write_2024,
    "dreamerv3-2023": write_2023,
    "dreamerv3-torch": write_torch,
    "sheeprl": write_sheeprl,
}


def snapshot(folder):
    """Every file's bytes and time, by relative path."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {p.relative_to(folder): (p.read_bytes(), p.stat().st_mtime_ns) for p in paths}
