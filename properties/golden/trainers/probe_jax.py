"""The three layouts of the official trainer. See probing.py."""

import json
import pickle
from importlib import import_module

import jax
import numpy as np
from probing import CRAFTER, DRAWS, Case, Space, joined, main, randomised
from ruamel.yaml import YAML

KEY = jax.random.PRNGKey(0)
FLAGS = ("is_first", "is_last", "is_terminal")


def described(dist, discrete):
    """What a distribution of tensorflow-probability gives."""
    inner = getattr(dist, "distribution", dist)
    if discrete:
        return {"policy_probs": inner.probs_parameter()}
    draws = dist.sample(DRAWS, seed=KEY)
    found = {"draw_mean": draws.mean(0), "draw_std": draws.std(0)}
    return found | {"policy_mean": inner.loc, "policy_std": inner.scale}


class Official:
    """Calls the modules of the trainer's Agent, without the wrapper that trains it."""

    library, ninjax = "embodied", "dreamerv3.ninjax"

    def __init__(self, checkout, run, case=CRAFTER):
        self.module, self.nj = import_module("dreamerv3.agent"), import_module(self.ninjax)
        library = import_module(self.library)
        self.case, self.config = (
            case,
            library.Config(YAML(typ="safe").load(run / "config.yaml")).update(case.changes),
        )

        def space(ours):
            if ours.classes:
                return library.Space(np.int32, ours.shape, 0, ours.classes)
            return library.Space(np.uint8 if len(ours.shape) == 3 else np.float32, ours.shape)

        seen = {key: space(ours) for key, ours in case.observations.items()}
        seen |= {"reward": space(Space())} | {key: library.Space(bool) for key in FLAGS}
        self.agent = self.build(seen, {key: space(ours) for key, ours in case.actions.items()})

    def call(self, function, *arguments, create=False):
        pure = self.nj.pure(function)
        run = jax.jit(lambda weights, *given: pure(weights, *given, seed=KEY, create=create))
        return jax.device_get(run(self.weights, *arguments))

    def load(self, path):
        stored = pickle.loads(path.read_bytes())["agent"]
        self.weights = {name: w for name, w in stored.items() if isinstance(w, np.ndarray)}

    def read(self, deter, stoch, actions):
        found = self.call(self.heads, {"deter": deter, "stoch": stoch}, actions)[1]
        parts = found.pop("policy")
        return found | joined([parts[key] for key in sorted(parts)])

    def randomise_and_observe(self, seen, actions, random):
        batch = jax.tree.map(lambda x: x[None], (seen, actions))

        def everything(seen, previous):
            found = self.observe(seen, previous)
            self.heads({key: found[key][0] for key in ("deter", "stoch")}, actions)
            return found

        self.weights = {}
        created = self.call(everything, *batch, create=True)[0]
        self.weights = {name: randomised(name, w, random) for name, w in created.items()}
        averages = {"corr": 0.4, "mean": 0.6, "sqrs": 3.0, "lo": -1.0, "hi": 2.0}
        for name, value in (averages | {"low": -1.0, "high": 2.0}).items():
            for stored in [n for n in self.weights if f"valnorm/{name}/" in n]:
                self.weights[stored] = np.array(value, np.float32)
        for key, space in self.case.observations.items():
            if space.classes % 2 and (head := f"agent/dec/out_{key}/out/bias") in self.weights:
                self.weights[head][-1] = 0  # mid-2024's padding, which training never moves
        return {key: x[0] for key, x in self.call(self.observe, *batch)[1].items()}

    def save(self, folder, seen, actions):
        YAML(typ="safe").dump(json.loads(json.dumps(self.config)), folder / "config.yaml")
        self.save_weights(folder)
        following = {key: np.roll(x, -1, 0) for key, x in self.stored(actions).items()}
        (folder / "replay").mkdir(exist_ok=True)
        name = f"20260101T000000F000000-a-b-{len(seen['reward'])}.npz"
        np.savez(folder / "replay" / name, **seen, **following)

    def save_weights(self, folder):
        (folder / "checkpoint.ckpt").write_bytes(pickle.dumps({"step": 1, "agent": self.weights}))

    def stored(self, actions):
        return actions


class Current(Official):
    library, ninjax = "elements", "ninjax"

    def build(self, seen, actions):
        import_module("embodied.jax.nets").COMPUTE_DTYPE = jax.numpy.float32
        agent = object.__new__(self.module.Agent)
        agent.__init__(seen, actions, self.config.agent)
        return agent

    def load(self, path):
        self.weights = pickle.loads((path / "agent.pkl").read_bytes())["params"]

    def save_weights(self, folder):
        save = folder / "ckpt" / "20260101T000000F000000"
        save.mkdir(parents=True, exist_ok=True)
        (save / "agent.pkl").write_bytes(pickle.dumps({"params": self.weights}))
        (save / "step.pkl").write_bytes(pickle.dumps(1))
        (save / "done").touch()

    def probabilities(self, logits):
        return jax.nn.softmax(self.agent.dyn._dist(logits).output.dist.logits)

    def observe(self, seen, previous):
        agent, first = self.agent, seen["is_first"]
        tokens = agent.enc({}, seen, first, False)[2]
        state = agent.dyn.observe(agent.dyn.initial(1), tokens, previous, first, False)[2]
        found = {"deter": state["deter"], "stoch": state["stoch"]}
        for key, output in agent.dec({}, state, first, False)[2].items():
            space = self.case.observations[key]
            if space.classes:
                value = jax.nn.softmax(getattr(output, "output", output).logits)
            else:  # this layout's prediction stays in the space of its loss
                value = output.pred()
                value = value if len(space.shape) == 3 else self.module.nn.symexp(value)
            found[f"decoded/{key}"] = value
        return found | {"post_probs": self.probabilities(state["logit"])}

    def heads(self, state, actions):
        agent, config, policy = self.agent, self.config.agent, {}
        features = agent.feat2tensor(state)
        for key, output in agent.pol(features, 1).items():
            inner = getattr(output, "output", output)
            if self.case.actions[key].classes:
                policy[key] = {"policy_probs": jax.nn.softmax(inner.logits)}
            else:
                policy[key] = {"policy_mean": inner.mean, "policy_std": inner.stddev}
        offset, scale = agent.valnorm.stats()
        imagined = agent.dyn.imagine(state, actions, 1, False, single=True)[1][0]
        folded = 1 - 1 / config.horizon if config.contdisc else 1
        return {
            "policy": policy,
            "expected_reward": agent.rew(features, 1).pred(),
            "value": agent.val(features, 1).pred() * scale + offset,
            "continuation": (agent.con(features, 1).prob(1) / folded).clip(max=1),
            "imagined_deter": imagined["deter"],
            "imagined_prior": self.probabilities(imagined["logit"]),
        }


class Mid2024(Official):
    def build(self, seen, actions):
        return self.module.Agent.inner(seen, actions, self.config, name="agent")

    def observe(self, seen, previous):
        agent = self.agent
        seen = agent.preprocess(seen)
        previous = self.module.jaxutils.onehot_dict(previous, agent.act_space)
        embedding = agent.enc(seen)
        state = agent.dyn.observe(agent.dyn.initial(1), previous, embedding, seen["is_first"])[1]
        found = {"deter": state["deter"], "stoch": state["stoch"]}
        for key, dist in agent.dec(state).items():
            discrete = self.case.observations[key].classes
            value = described(dist, True)["policy_probs"] if discrete else dist.mean()
            found[f"decoded/{key}"] = value
        return found | {"post_probs": jax.nn.softmax(state["logit"])}

    def heads(self, state, actions):
        agent, config = self.agent, self.config
        policy = agent.actor(state, bdims=1)
        offset, scale = agent.valnorm.stats()
        actions = self.module.jaxutils.onehot_dict(actions, agent.act_space)
        imagined = agent.dyn.imagine(state, actions, bdims=1)[1]
        folded = 1 - 1 / config.horizon if config.contdisc else 1
        return {
            "policy": {k: described(d, self.case.actions[k].classes) for k, d in policy.items()},
            "expected_reward": agent.rew(state, bdims=1).mean(),
            "value": agent.critic(state, bdims=1).mean() * scale + offset,
            "continuation": (agent.con(state, bdims=1).mean() / folded).clip(max=1),
            "imagined_deter": imagined["deter"],
            "imagined_prior": jax.nn.softmax(imagined["logit"]),
        }


class Early2023(Official):
    def build(self, seen, actions):
        if classes := self.case.actions["action"].classes:  # as its OneHotAction wrapper does
            actions = {"action": type(actions["action"])(np.float32, (classes,), 0, 1)}
            actions["action"]._discrete = True
        return self.module.Agent.inner(seen, actions, None, self.config, name="agent")

    def call(self, function, *arguments, create=False):
        pure = self.nj.pure(function)
        run = jax.jit(lambda weights, *given: pure(weights, KEY, *given, create=create))
        return jax.device_get(run(self.weights, *arguments))[::-1]

    def stored(self, actions):
        classes = self.case.actions["action"].classes
        return {key: jax.nn.one_hot(x, classes) if classes else x for key, x in actions.items()}

    @staticmethod
    def belief(state):
        if "logit" in state:
            return jax.nn.softmax(state["logit"])
        return jax.numpy.stack([state["mean"], state["std"]], -1)

    def observe(self, seen, previous):
        model, seen = self.agent.wm, self.agent.preprocess(seen)
        action = self.stored(previous)["action"]
        state = model.rssm.observe(model.encoder(seen), action, seen["is_first"])[0]
        found = {f"decoded/{key}": d.mean() for key, d in model.heads["decoder"](state).items()}
        return (
            found | {k: state[k] for k in ("deter", "stoch")} | {"post_probs": self.belief(state)}
        )

    def heads(self, state, actions):
        model, behaviour = self.agent.wm, self.agent.task_behavior.ac
        imagined = model.rssm.img_step(state, self.stored(actions)["action"])
        discrete = self.case.actions["action"].classes
        return {
            "policy": {"action": described(behaviour.actor(state), discrete)},
            "expected_reward": model.heads["reward"](state).mean(),
            "value": behaviour.critics["extr"].net(state).mean(),
            "continuation": model.heads["cont"](state).mean(),
            "imagined_deter": imagined["deter"],
            "imagined_prior": self.belief(imagined),
        }


CAMERAS = {"wrist": Space((64, 64, 3)), "depth": Space((64, 64, 1))}
VECTORS = {"speed": Space((2,)), "angle": Space((3,))}
INTEGERS = {"gear": Space((), 3), "lights": Space((2,), 4)}
STEER = {"action": Space((3,))}
COMPOUND = {"steer": Space((2,)), "buttons": Space((2,), 3), "jump": Space((), 2)}
LAYOUTS = {
    "dreamerv3": (
        Current,
        ["dreamerv3", "dreamerv3-strided"],
        {
            "cameras": Case(
                CAMERAS | VECTORS | INTEGERS, COMPOUND, {"agent.valnorm.impl": "meanstd"}
            ),
            "vectors": Case(
                VECTORS,
                STEER,
                {"agent.policy_dist_cont": "normal_logstd", "agent.contdisc": False}
                | {"agent.valnorm.impl": "perc"},
            ),
        },
    ),
    "dreamerv3-2024": (
        Mid2024,
        ["dreamerv3-2024"],
        {
            "cameras": Case(
                CAMERAS
                | VECTORS
                | {"gear": Space((), 3), "light": Space((), 4)},  # it takes only single integers
                {"steer": Space((2,)), "jump": Space((), 3)},
                {"(enc|dec).spaces": ".*", "valnorm.impl": "mean_std"},
            ),
            "vectors": Case(
                VECTORS,
                STEER,
                {
                    "actor_dist_cont": "trunc_normal",
                    "valnorm.impl": "perc",
                    "enc.spaces": ".*",
                    "dec.spaces": "angle",
                },
            ),
        },
    ),
    "dreamerv3-2023": (
        Early2023,
        ["dreamerv3-2023"],
        {
            "cameras": Case(CAMERAS | VECTORS, STEER, {r".*coder\.(cnn|mlp)_keys": ".*"}),
            "gaussian": Case(VECTORS, STEER, {r".*coder\.mlp_keys": ".*", "rssm.classes": 0}),
        },
    ),
}

if __name__ == "__main__":
    main(LAYOUTS)
