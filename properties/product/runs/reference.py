"""Compare a loaded model with a trainer's own outputs on the same steps.

As a program, it compares the run folders that properties/golden/trainers/probing.py describes.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from torch.distributions import Categorical, Independent

from worldlemma import open_run
from worldlemma.dreamer import State
from worldlemma.dreamer.policy import BoundedNormal, Joined

DRAWS = 20_000


def deviations(model, reference, device="cpu"):
    """The largest difference for each output that `reference` holds, relative where it exceeds 1.

    The reference's sampled `stoch` is fed back, so that sampling plays no part.
    """
    a, model = model.architecture, model.to(device)

    def given(key):
        return torch.as_tensor(np.asarray(reference[key]), device=device).float()

    inputs = given("image").permute(0, 3, 1, 2) / 255 if a.image else given("vector")
    features = embedding = model.encode(inputs)
    if a.image and a.vector:
        extras = given("vector") if "vector" in reference else given("reward")[:, None]
        embedding = torch.cat([features, model.encode_extras(extras)], -1)
    actions, stoch, first = given("prev_action"), given("stoch").flatten(1), given("is_first")
    if actions.ndim == 1:
        actions = torch.eye(a.actions, device=device)[actions.long()]
    state, deters = model.rssm.initial(1), []
    for t in range(len(inputs)):
        deters.append(model.rssm.advance(state, actions[t, None], first[t, None]))
        state = State(deters[-1], stoch[t, None])
    states = State(torch.cat(deters), stoch)
    decoded = model.decode(states.features)
    outputs = {
        "embed": embedding if np.shape(reference.get("embed")) == embedding.shape else features,
        "deter": states.deter,
        "post_probs": model.rssm.posterior(states.deter, embedding),
        "prior_probs": model.rssm.prior(states.deter),
        "recon": decoded.movedim(1, -1) if decoded is not None else None,
        "recon_extras": model.decode_extras(states.features),
        "reward_logits": model.reward_head(states.features),
        "cont_prob": model.continue_head(states.features).sigmoid()[:, 0],
    }
    actions = given("action") if "action" in reference else actions
    outputs |= behaviour(model, states.features, actions)
    assert reference.keys() & {"policy_probs", "policy_mean", "policy_std"} <= outputs.keys()
    return compared(outputs, reference)


def behaviour(model, states, actions):
    """What the agent makes of states, and of taking `actions` in them."""
    imagined = model.imagine(states, actions)[:, : model.architecture.recurrence.deter]
    found = {
        "expected_reward": model.predict_reward(states),
        "value": model.value(states),
        "continuation": model.predict_continuation(states),
        "imagined_deter": imagined,
        "imagined_prior": model.rssm.prior(imagined),
    }
    policy, columns = model.policy(states), {}
    for part in policy.parts if isinstance(policy, Joined) else [policy] if policy else []:
        if isinstance(part, Independent | BoundedNormal):
            normal = part.base_dist if isinstance(part, Independent) else part.normal
            own = {"policy_mean": normal.loc, "policy_std": normal.scale}
        else:
            assert isinstance(part, Categorical) == (part is policy)
            own = {"policy_probs": part.probs}
        for key, value in own.items():
            columns.setdefault(key, []).append(value)
    return found | {key: torch.cat(parts, 1) for key, parts in columns.items()}


def compared(outputs, reference):
    found = {}
    for key in outputs.keys() & reference.keys():
        assert outputs[key] is not None, key
        ours, theirs = outputs[key].detach().cpu().numpy(), np.asarray(reference[key])
        assert ours.shape == theirs.shape, key
        assert np.array_equal(np.isnan(ours), np.isnan(theirs)), key
        found[key] = float(np.nanmax(np.abs(ours - theirs) / np.maximum(np.abs(theirs), 1)))
    return found


def probed_deviations(folder):
    """For a folder that a probe wrote. The inputs come through the run's own replay."""
    reference = dict(np.load(folder / "reference.npz"))
    run = open_run(folder, assume=json.loads(str(reference.pop("assume"))))
    model, steps = run.checkpoints[0].load(), len(reference["deter"])
    clips, traits = run.replay.sample(1, steps, 0), model.traits
    reference |= {"prev_action": clips.actions[0], "is_first": clips.is_first[0]}
    reference["image" if model.architecture.image else "vector"] = clips.observations[0]
    if clips.extras is not None:
        reference["vector"] = clips.extras[0]
    for name, keys in (("recon", traits.input_keys), ("recon_extras", traits.extra_keys)):
        if any(f"decoded/{key}" in reference for key, _ in keys):
            parts = [reference.pop(f"decoded/{k}", np.full((steps, n), np.nan)) for k, n in keys]
            frames = name == "recon" and model.architecture.image
            reference[name] = np.concatenate(
                [x if frames else x.reshape(steps, -1) for x in parts], -1
            )
    found = deviations(model, reference)
    if "draw_mean" in reference:
        state = np.hstack([reference["deter"], reference["stoch"].reshape(steps, -1)])
        draws = model.policy(torch.tensor(state)).sample((DRAWS,))
        draws = draws[..., ~((draws == 0) | (draws == 1)).all(0).all(0)]  # not the one-hot parts
        found |= compared({"draw_mean": draws.mean(0), "draw_std": draws.std(0)}, reference)
    inputs = {"stoch", "action", "prev_action", "is_first", "image", "vector"}
    assert found.keys() == reference.keys() - inputs, reference.keys() - inputs - found.keys()
    return found


if __name__ == "__main__":
    for name in sys.argv[1:]:
        found = probed_deviations(Path(name))
        print(Path(name).name, *(f"{key} {found[key]:.0e}" for key in sorted(found)), sep=", ")
