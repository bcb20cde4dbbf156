"""Small encoders and inputs whose figures are known."""

import torch
from torch import nn


def gaussian(*shape, seed=0, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def images(count=24, size=12, seed=0):
    """Smooth pictures in (0, 1)."""
    coarse = gaussian(count, 3, 4, 4, seed=seed)
    return nn.functional.interpolate(coarse, size=size, mode="bicubic").sigmoid()


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def small_cnn():
    return seeded(
        lambda: nn.Sequential(
            nn.Conv2d(3, 4, 4, 2, 1), nn.SiLU(), nn.Conv2d(4, 4, 4, 2, 1), nn.Tanh(), nn.Flatten()
        )
    )


def linear(matrix):
    return lambda x: x.flatten(1) @ matrix.T.to(x)
