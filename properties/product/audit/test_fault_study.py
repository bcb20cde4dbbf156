"""The fault studies: the planted damage, the scoring, and the numbers that the manual quotes."""

import pytest
import torch

from experiments.faults import __main__ as study
from experiments.faults.planted.planting import FAULTS, plant
from experiments.faults.planted.scoring import alarms, baseline_thresholds
from experiments.publishing import filled
from worldlemma import InputError, open_run
from worldlemma.audit.findings.diagnosis import diagnose
from worldlemma.audit.findings.rule import Snapshot
from worldlemma.audit.findings.training import Training
from worldlemma.audit.frames import FrameSet
from worldlemma.audit.measures.catalogue import measure_agent
from worldlemma.audit.measures.examination import Method
from worldlemma.audit.measuring import Conditions
from worldlemma.cli.demo import RUN


@pytest.fixture(scope="module")
def demo():
    """The demo agent's last model, a way to measure, and the checkpoint before."""
    run = open_run(RUN)
    frames = FrameSet(run.replay.sample(64, 1, 0).observations[:, 0], None)
    conditions = Conditions(frames, Method(), torch.device("cpu"))

    def measure(step, model):
        return Snapshot(measure_agent(conditions.examine(model)), Training(step=step))

    return run.checkpoints[-1].load(), measure, measure(1, run.checkpoints[-2].load())


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_each_strong_fault_is_named_in_a_run_of_two_checkpoints(demo, fault):
    model, measure, before = demo
    after = measure(2, plant(model, fault, "strong") if fault else model)
    leading = [(finding.step, finding.kind) for finding in diagnose([before, after]).findings][:1]
    assert leading == ([(2, FAULTS[fault].kind)] if fault else [])


def test_baselines_get_their_thresholds_from_the_fitting_runs_alone():
    def case(role, moved, fault=""):
        names = ("kappa", "tc", "lee", "reconstruction_mse")
        return {"role": role, "fault": fault, **dict.fromkeys(names, moved)}

    cases = [case("fit", k) for k in range(1, 21)] + [
        case("score", 99),
        case("fit", 99, "aliasing"),
    ]
    thresholds = baseline_thresholds(cases)
    assert set(thresholds.values()) == {19}
    assert alarms(case("score", 1) | {"tc": 20, "lee": 30}, thresholds) == ["lee", "tc"]


def test_a_study_that_cannot_finish_is_refused_before_any_work(tmp_path):
    with pytest.raises(InputError, match="two checkpoints or more"):
        study.run(fit=[], score=[RUN], out=tmp_path)
    with pytest.raises(InputError, match="holds no results"):
        study.publish(tmp_path)


def test_the_manual_quotes_the_committed_results():
    assert study.PAGE.read_text("utf-8") == filled(study.PAGE, study.committed_blocks())
