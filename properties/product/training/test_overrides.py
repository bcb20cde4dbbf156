"""Settings from `key=value` text and from JSON."""

import json
from dataclasses import asdict, dataclass
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from worldlemma import InputError
from worldlemma._core.overrides import apply_overrides, config_from_json


@dataclass(frozen=True)
class Net:
    widths: tuple[int, ...] = (1,)
    kind: Literal["relu", "silu"] = "relu"


@dataclass(frozen=True)
class Config:
    steps: int = 1
    learning_rate: float = 0.1
    limit: float | None = 2.0
    greedy: bool = False
    name: str = "a"
    net: Net = Net()


def test_values_are_read_by_their_fields_types():
    overrides = ["steps=1.1k", "learning-rate = 3e-4", "limit=None", "greedy=TRUE", "name=X=1"]
    found = apply_overrides(Config(), [*overrides, "net.widths=8, 16", "net.kind=SiLU"])
    assert found == Config(1100, 3e-4, None, True, "X=1", Net((8, 16), "silu"))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "key=value"),
        ("step=3", "Did you mean steps"),
        ("zzz=3", "The settings: steps, "),
        ("steps=2.5", "whole number"),
        ("steps=inf", "whole number"),
        ("steps=", "whole number"),
        ("learning_rate=nan", "a number"),
        ("greedy=maybe", "true or false"),
        ("net.kind=tanh", "one of relu, silu"),
        ("net.widths=1,x", "list with commas"),
        ("net=3", "widths, kind"),
        ("net=", "widths, kind"),
        ("steps.x=3", "no parts"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(override, message):
    with pytest.raises(InputError, match=message):
        apply_overrides(Config(), [override])


reals = st.floats(allow_nan=False)
nets = st.builds(Net, st.lists(st.integers()).map(tuple), st.sampled_from(["relu", "silu"]))


@given(st.builds(Config, st.integers(), reals, st.none() | reals, st.booleans(), st.text(), nets))
def test_a_stored_configuration_comes_back_equal(config):
    assert config_from_json(Config, json.loads(json.dumps(asdict(config)))) == config
