"""Compare a loaded model with a trainer's own outputs on the same steps."""

import numpy as np
import torch

from worldlemma.dreamer import State


def deviations(model, reference, device="cpu"):
    """The largest absolute difference for each output that `reference` holds.

    The reference's sampled `stoch` is fed back, so that sampling plays no part.
    """
    a, model = model.architecture, model.to(device)

    def given(key):
        return torch.as_tensor(np.asarray(reference[key]), device=device).float()

    inputs = given("image").permute(0, 3, 1, 2) / 255 if a.image else given("vector")
    features = embedding = model.encode(inputs)
    if a.image and a.vector:
        extras = given("vector") if "vector" in reference else given("reward")[:, None]
        first = torch.ones(len(inputs), 1, dtype=torch.bool, device=device)
        none = inputs.new_zeros(len(inputs), 1, a.actions)
        trace = model.trace(inputs[:, None], none, none[..., 0], first, extras[:, None])
        embedding = torch.cat([features, trace.context[:, 0, a.recurrence.deter :]], -1)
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
        "embed": embedding if reference["embed"].shape == embedding.shape else features,
        "deter": states.deter,
        "post_probs": model.rssm.posterior(states.deter, embedding),
        "prior_probs": model.rssm.prior(states.deter),
        "recon": decoded.movedim(1, -1) if decoded is not None else None,
        "reward_logits": model.reward_head(states.features),
        "cont_prob": model.continue_head(states.features).sigmoid()[:, 0],
    }
    found = {}
    for key, value in outputs.items():
        if key in reference:
            assert value.shape == reference[key].shape, key
            found[key] = (value - given(key)).abs().max().item()
    return found
