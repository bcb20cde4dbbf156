"""dreamerv3-torch and SheepRL. See probing.py."""

import re
import sys
from argparse import Namespace
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock

import gymnasium
import numpy as np
import torch
import yaml
from probing import CRAFTER, DRAWS, Case, Space, joined, main, randomised


def arrays(found):
    return {key: np.asarray(value.detach()) for key, value in found.items()}


def randomise(module, random):
    for name, weight in module.named_parameters():
        weight.data = torch.from_numpy(randomised(name, weight.data.numpy(), random))


def dictionary_space(shapes):
    return gymnasium.spaces.Dict({key: gymnasium.spaces.Box(0, 1, s) for key, s in shapes.items()})


def normal_outputs(dist, draws):
    while not isinstance(dist, torch.distributions.Normal):
        dist = dist.base_dist
    found = {"policy_mean": dist.loc, "policy_std": dist.scale.abs()}
    return found | {"draw_mean": draws.mean(0), "draw_std": draws.std(0)}


class DreamerTorch:
    """The trainer saves no settings, so the sizes of the Crafter run are written out here."""

    def __init__(self, checkout, run, case=CRAFTER):
        models, build = import_module("models"), import_module("networks").MLP.__init__
        build.__defaults__ = tuple("cpu" if d == "cuda" else d for d in build.__defaults__)
        text = re.sub(r"\b(\d)e-", r"\1.0e-", (checkout / "configs.yaml").read_text())
        config = yaml.safe_load(text)["defaults"]
        self.case, self.space = case, case.actions["action"]
        coder = {"cnn_depth": 4, "mlp_keys": "speed|angle", "mlp_layers": 2, "mlp_units": 7}
        sizes = {"dyn_hidden": 24, "dyn_deter": 32, "dyn_stoch": 6, "dyn_discrete": 5, "units": 20}
        sizes |= {"encoder": coder, "decoder": coder, "device": "cpu"}
        sizes |= {name: {"layers": 1} for name in ("actor", "critic", "cont_head")}
        if self.space.classes:
            sizes["actor"] |= {"dist": "onehot", "std": "none"}
        for changes in (sizes, case.changes):
            for name, value in changes.items():
                config[name] = config[name] | value if isinstance(value, dict) else value
        config = Namespace(**config, num_actions=self.space.classes or self.space.shape[0])
        shapes = {key: space.shape for key, space in case.observations.items()}
        self.agent = torch.nn.Module()
        self.agent._wm = self.model = models.WorldModel(dictionary_space(shapes), None, 0, config)
        self.agent._task_behavior = models.ImagBehavior(config, self.model)

    def load(self, path):
        stored = torch.load(path)["agent_state_dict"].items()
        plain = {name.replace("_orig_mod.", ""): weight for name, weight in stored}
        self.agent.load_state_dict({n: w for n, w in plain.items() if not n.startswith("_expl")})

    def belief(self, state):
        if "logit" in state:
            return self.model.dynamics.get_dist(state).base_dist.probs
        return torch.stack([state["mean"], state["std"]], -1)

    def randomise_and_observe(self, seen, actions, random):
        randomise(self.agent, random)
        rows = {"image": np.zeros(1)} | seen | {"action": self.space.coded(actions["action"])}
        data = self.model.preprocess({key: x[None] for key, x in rows.items()})
        dynamics = self.model.dynamics
        state = dynamics.observe(self.model.encoder(data), data["action"], data["is_first"])[0]
        decoded = self.model.heads["decoder"](dynamics.get_feat(state))
        found = {f"decoded/{key}": dist.mode() for key, dist in decoded.items()}
        found |= {k: state[k] for k in ("deter", "stoch")} | {"post_probs": self.belief(state)}
        return {key: x[0] for key, x in arrays(found).items()}

    def read(self, deter, stoch, actions):
        state = {"deter": torch.tensor(deter), "stoch": torch.tensor(stoch)}
        behaviour, features = self.agent._task_behavior, self.model.dynamics.get_feat(state)
        action = torch.tensor(self.space.coded(actions["action"]))
        imagined, policy = self.model.dynamics.img_step(state, action), behaviour.actor(features)
        found = {
            "expected_reward": self.model.heads["reward"](features).mode()[:, 0],
            "value": behaviour.value(features).mode()[:, 0],
            "continuation": self.model.heads["cont"](features).mean[:, 0],
            "imagined_deter": imagined["deter"],
            "imagined_prior": self.belief(imagined),
        }
        if self.space.classes:
            return arrays(found | {"policy_probs": policy.probs})
        return arrays(found | normal_outputs(policy._dist, policy.sample((DRAWS,))))

    def save(self, folder, seen, actions):
        torch.save({"agent_state_dict": self.agent.state_dict()}, folder / "latest.pt")
        (folder / "train_eps").mkdir(exist_ok=True)
        np.savez(folder / "train_eps/a.npz", **seen, action=self.space.coded(actions["action"]))


class SheepRL:
    def __init__(self, checkout, run, case=CRAFTER):
        package = sys.modules["sheeprl"] = ModuleType("sheeprl")  # without its every algorithm
        package.__path__ = [str(checkout / "sheeprl")]
        for unused in ("sheeprl.utils.env", "pytorch_lightning.utilities"):
            sys.modules[unused] = MagicMock()
        self.settings = yaml.safe_load((run / "version_0/config.yaml").read_text())
        for name, value in case.changes.items():
            *sections, last = name.split(".")
            settings = self.settings
            for section in sections:
                settings = settings[section]
            settings[last] = value
        self.case, self.spaces = case, [case.actions[key] for key in sorted(case.actions)]
        shapes = {"rgb": (3, 64, 64), "reward": (1,)}
        shapes |= {key: (s.shape[-1], *s.shape[:-1]) for key, s in case.observations.items()}
        self.observations = dictionary_space(shapes)
        self.distributions = import_module("sheeprl.utils.distribution")
        self.build()

    def build(self, *states):
        built = import_module("sheeprl.algos.dreamer_v3.agent").build_agent(
            import_module("lightning.fabric").Fabric(accelerator="cpu", devices=1),
            [space.classes or space.shape[0] for space in self.spaces],
            not self.spaces[0].classes,
            import_module("sheeprl.utils.utils").dotdict(self.settings),
            self.observations,
            *states,
        )
        self.model, self.actor, self.critic = built[:3]
        self.parts = {"world_model": self.model, "actor": self.actor, "critic": self.critic}

    def load(self, path):
        stored = torch.load(path, weights_only=False)
        self.build(*(stored[name] for name in self.parts))

    def coded(self, actions):
        columns = [self.case.actions[key].coded(actions[key]) for key in sorted(actions)]
        return torch.tensor(np.hstack(columns))

    def rows(self, seen):
        rows = {key: seen[key] for key in self.case.observations}
        return {key: np.moveaxis(x, -1, 1) if x.ndim == 4 else x for key, x in rows.items()}

    def randomise_and_observe(self, seen, actions, random):
        for part in self.parts.values():
            randomise(part, random)
        given = {key: torch.tensor(x)[:, None] for key, x in self.rows(seen).items()}
        embeddings = self.model.encoder(
            {k: x / 255 - 0.5 if x.ndim == 5 else x for k, x in given.items()}
        )
        deter, stoch = self.model.rssm.get_initial_states((1, 1))
        steps, firsts = [], torch.tensor(seen["is_first"]).float().view(-1, 1, 1, 1)
        for action, embedding, first in zip(self.coded(actions), embeddings, firsts, strict=True):
            deter, stoch, _, logits, _ = self.model.rssm.dynamic(
                stoch, deter, action[None, None], embedding[None], first
            )
            steps.append((deter[0], stoch[0], logits.view_as(stoch)[0].softmax(-1)))
        deter, stoch, posterior = (torch.cat(column) for column in zip(*steps, strict=True))
        found = {"deter": deter, "stoch": stoch, "post_probs": posterior}
        for key, x in self.model.observation_model(torch.cat([stoch.flatten(1), deter], 1)).items():
            vector = self.distributions.SymlogDistribution(x, 1).mean
            found[f"decoded/{key}"] = x.movedim(1, -1) + 0.5 if x.ndim == 4 else vector
        return arrays(found)

    def read(self, deter, stoch, actions):
        deter, grouped = torch.tensor(deter)[None], torch.tensor(stoch)
        features = torch.cat([grouped.flatten(1), deter[0]], 1)
        rssm, expectation = self.model.rssm, self.distributions.TwoHotEncodingDistribution
        imagined = rssm.imagination(grouped.flatten(1)[None], deter, self.coded(actions)[None])[1]
        found = {
            "expected_reward": expectation(self.model.reward_model(features), 1).mean[:, 0],
            "value": expectation(self.critic(features), 1).mean[:, 0],
            "continuation": self.model.continue_model(features).sigmoid()[:, 0],
            "imagined_deter": imagined[0],
            "imagined_prior": rssm._transition(imagined)[0].view_as(grouped).softmax(-1),
        }
        dists = self.actor(features)[1]
        if self.spaces[0].classes:
            return arrays(found) | joined([arrays({"policy_probs": dist.probs}) for dist in dists])
        draws = self.actor(features.expand(DRAWS, -1, -1))[0][0]
        return arrays(found | normal_outputs(dists[0], draws))

    def save(self, folder, seen, actions):
        (folder / "checkpoint").mkdir(exist_ok=True)
        (folder / "config.yaml").write_text(yaml.safe_dump(self.settings))
        steps, ends = len(seen["reward"]), seen["is_last"]
        rows = self.rows(seen) | {"actions": np.roll(self.coded(actions).numpy(), -1, 0)}
        flags = {"rewards": seen["reward"], "is_first": seen["is_first"], "terminated": ends}
        rows |= {
            key: x[:, None].astype(float) for key, x in (flags | {"truncated": 0 * ends}).items()
        }
        buffers = import_module("sheeprl.data.buffers")
        replay = buffers.EnvIndependentReplayBuffer(
            steps + 1, buffer_cls=buffers.SequentialReplayBuffer
        )
        replay.add({key: x[:, None] for key, x in rows.items()})
        state = {name: part.state_dict() for name, part in self.parts.items()}
        torch.save(state | {"rb": replay}, folder / "checkpoint/ckpt_1_0.ckpt")


IMAGE = {"image": Space((64, 64, 3))}
CAMERAS = {"wrist": Space((64, 64, 3)), "depth": Space((64, 64, 1))}
VECTORS = {"speed": Space((2,)), "angle": Space((3,))}
STEER = {"action": Space((3,))}
KEYS = {"algo.mlp_keys.encoder": list(VECTORS), "algo.mlp_keys.decoder": list(VECTORS)[::-1]}
BLIND = KEYS | {"algo.cnn_keys.encoder": [], "algo.cnn_keys.decoder": []}
GAUSSIAN = {"dyn_mean_act": "tanh5", "dyn_std_act": "abs", "dyn_min_std": 0.2}
LAYOUTS = {
    "dreamerv3-torch": (
        DreamerTorch,
        ["dreamerv3-torch"],
        {
            "camera": Case(
                IMAGE | VECTORS, STEER, {"decoder": {"mlp_keys": "speed"}}, {"classes": 5}
            ),
            "gaussian": Case(VECTORS, STEER, {"dyn_discrete": 0, "critic": {"dist": "symlog_mse"}}),
            "supplied": Case(
                VECTORS,
                STEER,
                GAUSSIAN | {"dyn_discrete": 0, "actor": {"dist": "trunc_normal", "min_std": 0.3}},
                GAUSSIAN | {"actor_dist": "trunc_normal", "actor_min_std": 0.3},
            ),
            "no-decoder": Case(
                IMAGE, CRAFTER.actions, {"decoder": {"cnn_keys": "$^"}}, {"classes": 5}
            ),
        },
    ),
    "sheeprl": (
        SheepRL,
        ["sheeprl"],
        {
            "cameras": Case(
                CAMERAS | VECTORS,
                {"a": Space((), 3), "b": Space((), 2)},
                KEYS
                | {
                    "algo.cnn_keys.encoder": ["wrist", "depth"],
                    "algo.cnn_keys.decoder": ["depth", "wrist"],
                },
            ),
            "scaled": Case(VECTORS, STEER, BLIND | {"algo.actor.max_std": 0.5}),
            "tanh": Case(VECTORS, STEER, BLIND | {"distribution.type": "tanh_normal"}),
            "normal": Case(VECTORS, STEER, BLIND | {"distribution.type": "normal"}),
        },
    ),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    torch.distributions.Distribution.set_default_validate_args(False)
    main(LAYOUTS)
