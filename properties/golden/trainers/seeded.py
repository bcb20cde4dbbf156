"""Weights and inputs that follow from their names, so that a golden file need not hold them."""

import zlib

import numpy as np

IS_FIRST = np.array([True, False, False, True, False])
STEPS = len(IS_FIRST)


def _random(name):
    return np.random.RandomState(zlib.crc32(name.encode()))  # whose streams never change


def weight(name, shape):
    """Nothing is zero or one. A head over 100 bins or more is kept from the extreme ones."""
    values = 0.4 * _random(name).standard_normal(shape)
    if len(shape) == 1 and name.endswith("weight"):
        values += 1
    elif len(shape) == 1 and shape[0] >= 100:
        values -= 2 * np.abs(np.linspace(-20, 20, shape[0]) - 1)
    return values.astype(np.float32)


def frames(name, shape):
    return _random(name).randint(256, size=(STEPS, *shape)).astype(np.uint8)


def vectors(name, size):
    return 2 * _random(name).standard_normal((STEPS, size)).astype(np.float32)


def shortened(found):
    return {key: np.char.mod("%.7g", found[key]).astype(float).tolist() for key in sorted(found)}
