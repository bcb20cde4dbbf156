"""The official trainer's names and defaults for the settings that a remedy may mention."""

from __future__ import annotations

from worldlemma.protocols import Role, Setting
from worldlemma.runs.settings import Settings

_Table = dict[Role, tuple[str, float | str]]

_CURRENT: _Table = {
    "learning_rate": ("agent.opt.lr", 4e-5),
    "actor_learning_rate": ("agent.opt.lr", 4e-5),
    "critic_learning_rate": ("agent.opt.lr", 4e-5),
    "gradient_clip": ("agent.opt.agc", 0.3),
    "precision": ("jax.compute_dtype", "bfloat16"),
    "weight_decay": ("agent.opt.wd", 0),
    "train_ratio": ("run.train_ratio", 32),
    "latent_groups": ("agent.dyn.rssm.stoch", 32),
    "latent_classes": ("agent.dyn.rssm.classes", 64),
    "free_bits": ("agent.dyn.rssm.free_nats", 1),
    "dynamics_weight": ("agent.loss_scales.dyn", 1),
    "representation_weight": ("agent.loss_scales.rep", 0.1),
    "decoder_weight": ("agent.loss_scales.rec", 1),
    "reward_weight": ("agent.loss_scales.rew", 1),
    "continuation_weight": ("agent.loss_scales.con", 1),
    "entropy": ("agent.imag_loss.actent", 3e-4),
    "horizon": ("agent.imag_length", 15),
    "discount": ("agent.horizon", 333),  # the discount is 1 - 1 / horizon
}
_MID_2024: _Table = {
    role: (name.removeprefix("agent."), default) for role, (name, default) in _CURRENT.items()
}
_MID_2024 |= {
    "free_bits": ("rssm_loss.free", 1),
    "decoder_weight": ("loss_scales.dec_cnn", 1),
    "reward_weight": ("loss_scales.reward", 1),
    "continuation_weight": ("loss_scales.cont", 1),
    "entropy": ("actent", 3e-4),
}
_SEPARATE_RATES: _Table = {
    "learning_rate": ("lrs.dyn", 1e-4),
    "actor_learning_rate": ("lrs.actor", 3e-5),
    "critic_learning_rate": ("lrs.critic", 3e-5),
}
_EARLY_2023: _Table = _MID_2024.copy()
_EARLY_2023 |= {
    "learning_rate": ("model_opt.lr", 1e-4),
    "actor_learning_rate": ("actor_opt.lr", 3e-5),
    "critic_learning_rate": ("critic_opt.lr", 3e-5),
    "gradient_clip": ("model_opt.clip", 1000),
    "precision": ("jax.precision", "float16"),
    "weight_decay": ("model_opt.wd", 0),
    "latent_groups": ("rssm.stoch", 32),
    "latent_classes": ("rssm.classes", 32),
    "free_bits": ("rep_loss.free", 1),
    "dynamics_weight": ("loss_scales.dyn", 0.5),
    "decoder_weight": ("loss_scales.image", 1),
    "horizon": ("imag_horizon", 15),
}
_LAYOUTS = {"dreamerv3": _CURRENT, "dreamerv3-2024": _MID_2024, "dreamerv3-2023": _EARLY_2023}
_VECTOR_WEIGHTS = {"dreamerv3-2024": "loss_scales.dec_mlp", "dreamerv3-2023": "loss_scales.vector"}


def described(layout: str, config: Settings, *, images: bool) -> dict[Role, Setting]:
    """The settings of a run in this layout, whose model reads `images` or only vectors."""
    table = _LAYOUTS[layout].copy()
    if config.get("separate_lrs", bool, False):
        table |= _SEPARATE_RATES
    if not images and layout in _VECTOR_WEIGHTS:
        table["decoder_weight"] = _VECTOR_WEIGHTS[layout], 1
    return {role: config.described(*entry) for role, entry in table.items()}
