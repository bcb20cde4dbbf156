"""Settings from `key=value` text and from JSON."""

import json
from dataclasses import asdict, replace
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import Field

from worldlemma import InputError
from worldlemma._core.settings import apply_overrides, config_from_json, settings


@settings
class Net:
    widths: tuple[Annotated[int, Field(ge=1, le=99)], ...] = (1,)
    kind: Literal["relu", "silu"] = "relu"


@settings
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
    assert found == Config(
        steps=1100,
        learning_rate=3e-4,
        limit=None,
        greedy=True,
        name="X=1",
        net=Net(widths=(8, 16), kind="silu"),
    )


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
        ("net.widths=1,100", "net.widths holds 100.*at least 1 and at most 99"),
        ("net=3", "widths, kind"),
        ("net=", "widths, kind"),
        ("steps.x=3", "no parts"),
    ],
)
def test_a_bad_setting_is_named_with_its_remedy(override, message):
    with pytest.raises(InputError, match=message):
        apply_overrides(Config(), [override])


def test_a_change_made_in_code_is_checked_too():
    with pytest.raises(InputError, match=r"limit is 'x'\. It must be a number, or none"):
        replace(Config(), limit="x")
    with pytest.raises(InputError, match="Did you mean steps"):
        Config(step=1)


def test_settings_added_since_a_configuration_was_stored_keep_their_defaults():
    assert config_from_json(Config, {"steps": 3, "net": {}}) == Config(steps=3)


reals = st.floats(allow_nan=False, allow_infinity=False)
nets = st.builds(Net, widths=st.lists(st.integers(1, 99)), kind=st.sampled_from(["relu", "silu"]))


@given(st.builds(Config, steps=st.integers(), limit=st.none() | reals, name=st.text(), net=nets))
def test_a_stored_configuration_comes_back_equal(config):
    assert config_from_json(Config, json.loads(json.dumps(asdict(config)))) == config
