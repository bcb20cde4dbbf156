"""The control study's trial of a clean policy behind denoisers."""

import pytest

from experiments.control import deployment


@pytest.mark.filterwarnings("ignore::UserWarning")  # so few steps leave the channels unclear
def test_unaided_on_a_faultless_sensor_the_policy_earns_its_own_return(tmp_path, monkeypatch):
    monkeypatch.setattr(deployment, "UPDATES", 2)
    monkeypatch.setattr(deployment, "SENSORS", ({"noise": 1e-6}, {"noise": 0.5, "gaps": 0.2}))
    trial = deployment.trial(0, tmp_path, steps=200, warmup=150, environments=1, final_episodes=2)
    faultless, faulty = trial["returns"].values()
    assert faultless["None"] == pytest.approx(trial["clean"], rel=1e-4)
    assert len({trial["clean"], *faulty.values()}) == 5  # each denoiser changes what it sees
