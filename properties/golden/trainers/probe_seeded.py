"""Ask r2dreamer's and TD-MPC2's own code what tiny agents with `seeded` weights compute.

    python properties/golden/trainers/probe_seeded.py r2dreamer CHECKOUT OUT
    python properties/golden/trainers/probe_seeded.py tdmpc2 CHECKOUT/tdmpc2 OUT
    python properties/golden/trainers/probe_seeded.py tdmpc2-2023 CHECKOUT/tdmpc2 OUT
    python -m properties.product.runs.seeded_runs OUT/*

Run a probe where the trainer's packages are installed; it does not import worldlemma. It writes
LAYOUT.json beside this file: for each agent the settings that differ from the defaults, its
weights' names and shapes, and its outputs. The tests rebuild run folders from that. In OUT it saves
each agent as its trainer does, with all of its settings, and the last command compares those.

    NM512/r2dreamer        546e4fa
    nicklashansen/tdmpc2   e9f5932, and 1d224ce for tdmpc2-2023; tensordict 0.8.3
"""

import argparse
import json
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import hydra
import numpy as np
import seeded
import torch
from omegaconf import OmegaConf

SMALL = {"deter": 8, "hidden": 6, "units": 5, "discrete": 3, "depth": 2, "compile": False}
SMALL |= {"rssm.stoch": 2, "rssm.blocks": 2, "decoder.cnn.bspace": 2}
SMALL |= {f"{part}.cnn.mults": [1, 2] for part in ("encoder", "decoder")}
SMALL |= {f"{part}.layers": 1 for part in ("actor", "critic", "encoder.mlp", "decoder.mlp")}
R2DREAMER = {
    "r2dreamer": {
        "vector": 5,
        "actions": 2,
        "model": {"actor.layers": 2, "actor.dist.cont.min_std": 0.2, "horizon": 50},
    },
    "dreamer-camera": {
        "image": [8, 12, 3],
        "vector": 5,
        "choices": [3],
        "model": {"rep_loss": "dreamer", "rssm.dyn_layers": 2, "rssm.unimix_ratio": 0.1},
    },
    "dreamer-vectors": {
        "vector": 5,
        "actions": 1,
        "model": {"rep_loss": "dreamer", "act": "ELU", "decoder.mlp_dist.name": "mse"}
        | {"encoder.mlp.symlog_inputs": False, "critic.shape": [120], "critic.dist.bin_num": 120},
    },
    "infonce": {
        "image": [11, 14, 1],
        "choices": [2, 3],
        "model": {"rep_loss": "infonce", "norm": False, "actor.dist.multi_disc.unimix_ratio": 0.2},
    },
    "dreamerpro": {
        "image": [8, 8, 3],
        "choices": [4],
        "model": {"rep_loss": "dreamerpro", "dreamer_pro.num_prototypes": 4}
        | {"encoder.cnn.kernel_size": 4, "encoder.cnn.act": "ReLU"},
    },
}
TINY = {"latent_dim": 16, "enc_dim": 6, "mlp_dim": 7, "num_q": 2, "num_bins": 11, "task_dim": 0}
PIXELS = {"obs": "rgb", "num_channels": 2, "latent_dim": 32}
OTHER = {"simnorm_dim": 4, "vmin": -3, "vmax": 5, "log_std_min": -4, "log_std_max": 0.5}
TDMPC2 = {
    "states": {"num_q": 3},
    "episodic": OTHER | {"episodic": True, "num_enc_layers": 3},
    "pixels": PIXELS,
}
# Its critics took no notice of eval(), and went on dropping units.
TDMPC2_2023 = {"states": OTHER | {"dropout": 0}, "pixels": PIXELS | {"dropout": 0}}


def seed_weights(model, copies):
    """Fill the weights but for the `copies`, and give their shapes."""
    shapes, state = {}, model.state_dict()
    for name, weight in state.items():
        if torch.is_tensor(weight) and weight.ndim and not name.startswith(copies):
            weight.copy_(torch.from_numpy(seeded.weight(name, weight.shape)))
            shapes[name] = list(weight.shape)
    # tensordict's entries are clones, and TD-MPC2's detached critics share the others' memory.
    twins = {name: name.replace("_detach_Qs_params", "_Qs.params") for name in state}
    model.load_state_dict({name: state[twin] for name, twin in twins.items()})
    return shapes


def save(folder, config, name, state):
    (folder / ".hydra").mkdir(parents=True, exist_ok=True)
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / ".hydra/config.yaml").write_text(config)
    torch.save(state, folder / name)


def r2dreamer(checkout, case, folder):
    image, size, choices = case.get("image"), case.get("vector"), case.get("choices")
    changes = {f"model.{name}": value for name, value in (SMALL | case["model"]).items()}
    changes |= {f"env.{part}.mlp_keys": "speed|angle" for part in ("encoder", "decoder")}
    changes |= {"device": "cpu", "env.size": (image or [64, 64])[:2]}
    with hydra.initialize_config_dir(str(checkout / "configs"), version_base=None):
        config = hydra.compose("configs")
    for name, value in changes.items():
        OmegaConf.update(config, name, value)
    saved = OmegaConf.to_yaml(config)
    # The settings that repeat a changed one by reference, as Hydra saves them.
    plain = OmegaConf.to_container(config)
    for part in ("rssm", "encoder.cnn", "encoder.mlp", "decoder.cnn", "decoder.mlp"):
        changes.setdefault(f"model.{part}.act", "${model.act}")
    changes |= {
        f"model.{part}.act": "${model.act}" for part in ("reward", "cont", "actor", "critic")
    }
    changes |= {"model.act": plain["model"]["act"], "model.rssm.discrete": "${model.discrete}"}

    seen = {"image": seeded.frames("image", image)} if image else {}
    if size:
        seen["angle"], seen["speed"] = np.split(seeded.vectors("vector", size), [3], 1)
    box = gymnasium.spaces.Box
    actions = box(0, 1, choices or [case["actions"]])
    if choices:
        setattr(actions, "multi_discrete" if choices[1:] else "discrete", True)
    spaces = gymnasium.spaces.Dict({key: box(0, 1, x.shape[1:]) for key, x in seen.items()})
    agent = import_module("dreamer").Dreamer(config.model, spaces, actions)
    shapes = seed_weights(agent, ("_frozen_", "_slow_value"))
    save(folder, saved, "latest.pt", {"agent_state_dict": agent.state_dict()})

    rssm, taken = agent.rssm, torch.tensor(seeded.vectors("action", agent.act_dim))
    embed = agent.encoder(agent.preprocess({k: torch.tensor(x)[None] for k, x in seen.items()}))
    first = torch.tensor(seeded.IS_FIRST)[None]
    stoch, deter, logits = (x[0] for x in rssm.observe(embed, taken[None], rssm.initial(1), first))
    features, imagined = rssm.get_feat(stoch, deter), rssm.img_step(stoch, deter, taken)[1]
    found = {
        "embed": embed[0],
        "deter": deter,
        "stoch": stoch,
        "post_probs": rssm.get_dist(logits).base_dist.probs,
        "imagined_deter": imagined,
        "imagined_prior": rssm.get_dist(rssm.prior(imagined)[1]).base_dist.probs,
        "expected_reward": agent.reward(features).mode()[:, 0],
        "continuation": agent.cont(features).mean[:, 0],
        "value": agent.value(features).mode()[:, 0],
    }
    policy = agent.actor(features)
    if choices:
        parts = policy.onehots if choices[1:] else [policy]
        found["policy_probs"] = torch.cat([part.probs for part in parts], 1)
    else:
        found |= {"policy_mean": policy.mean, "policy_std": policy.stddev}
    if agent.rep_loss == "dreamer":
        decoded = {key: x.mode()[0] for key, x in agent.decoder(stoch[None], deter[None]).items()}
        vector = torch.cat([decoded["angle"], decoded["speed"]], 1)
        found |= {"recon": decoded["image"], "recon_extras": vector} if image else {"recon": vector}
    assume = {"action_sizes": choices} if choices and choices[1:] else {}
    return {"settings": changes, "assume": assume, "shapes": shapes}, found


def tdmpc2(checkout, case, folder):
    math, changes = import_module("common.math"), TINY | case
    config = OmegaConf.merge(OmegaConf.load(checkout / "config.yaml"), changes)
    pixels = config.obs == "rgb"
    given = seeded.frames("image", (64, 64, 9)) if pixels else seeded.vectors("vector", 5)
    inputs = torch.tensor(given).movedim(-1, 1).float()
    derived = {"multitask": False, "action_dim": 2, "obs_shape": {config.obs: inputs.shape[1:]}}
    cfg = SimpleNamespace(**OmegaConf.to_container(config) | derived)
    import_module("common.layers").enc.__defaults__ = ({},)  # or one agent's encoder stays on
    math.DREG_BINS = None  # and in 2023 so did its bins
    model = import_module("common.world_model").WorldModel(cfg).eval()
    shapes = seed_weights(model, ("_detach_Qs", "_target_Qs"))
    save(folder, OmegaConf.to_yaml(config), "models/final.pt", {"model": model.state_dict()})

    if pixels:
        model._encoder["rgb"][0] = torch.nn.Identity()  # the random shift
    latent, taken = model.encode(inputs, None), torch.tensor(seeded.vectors("action", 2)).tanh()
    torch.manual_seed(0)
    policy = model.pi(latent, None)
    median, drawn = policy[:2] if len(policy) == 4 else (policy[1]["mean"], policy[0])
    found = {
        "latent": latent,
        "imagined": model.next(latent, taken, None),
        "reward": math.two_hot_inv(model.reward(latent, taken, None), cfg)[:, 0],
        "value": math.two_hot_inv(model.Q(latent, median, None, "all"), cfg).mean(0)[:, 0],
        "median_action": median,
        "log_deviation": policy[3] if len(policy) == 4 else policy[1]["log_std"],
        "drawn_action": drawn,
    }
    if changes.get("episodic"):
        found["termination"] = model.termination(latent, None)[:, 0]
    scalars = {n: x.item() for n, x in model.state_dict().items() if n.startswith("log_std")}
    return {"settings": {"simnorm_dim": 8} | changes, "shapes": shapes, "scalars": scalars}, found


LAYOUTS = {
    "r2dreamer": (r2dreamer, R2DREAMER),
    "tdmpc2": (tdmpc2, TDMPC2),
    "tdmpc2-2023": (tdmpc2, TDMPC2_2023),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layout", choices=LAYOUTS)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    sys.path.insert(0, str(arguments.checkout))
    probe, cases = LAYOUTS[arguments.layout]
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    golden = {}
    for name, case in cases.items():
        folder = arguments.out / f"{arguments.layout}.{name}"
        described, found = probe(arguments.checkout.resolve(), case, folder)
        assert found["value"].std() > 0.01, "the critic has kept its initial weights"
        golden[name] = described | {"outputs": seeded.shortened(found)}
    Path(__file__).with_name(f"{arguments.layout}.json").write_text(json.dumps(golden) + "\n")
