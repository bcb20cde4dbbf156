"""A program that follows the manual of a released version keeps working.

samples/manual-* holds each release's examples. Add to it and to the lists here, never remove.
"""

import runpy
from pathlib import Path
from pkgutil import resolve_name

import pytest
import typer

from properties.product.promises.test_manual import PAGES, examples
from worldlemma.cli import app

RELEASED = sorted((Path(__file__).parents[2] / "samples").glob("manual-*/*.txt"))
STILL_SHOWN = {"\n".join(examples(page)) for page in PAGES}  # test_manual runs these

# What the manual names in its prose, or in examples that cannot run by themselves.
NAMES = {
    "worldlemma": "InputError Measurements VectorCausalStateWrapper audit_run open_run",
    "worldlemma:CausalStateFilter": "causal_states denoise encode health learn load replay save",
    "worldlemma:Denoiser": "denoise fit load sample save",
    "worldlemma.agents": "PRESETS TrainConfig load_policy read_result",
    "worldlemma.audit.calibration": "CalibrationError beta_star coverage performance_gap",
    "worldlemma.bisimulation": "ConvergenceError abstract_mdp aggregate aggregation_bound as_mdp "
    "bisimulation_operator learned_aggregation_bound metric_error_bound model_errors "
    "optimal_policy optimal_values policy_gap_bound policy_values solve_bisimulation wasserstein",
    "worldlemma.csr": "CollapseWarning Episode collect_episodes estimate_noise",
    "worldlemma.dreamer:WorldModel": "embed encode posterior trace",
    "worldlemma.envs": "NoisyObservation NoisyReward constant_floor evaluate random_floor "
    "random_rollouts search_constant_action",
    "worldlemma.envs.crafter": "achievement_score",
    "worldlemma.gate": "require_properties",
    "worldlemma.protocols": "Checkpoint Clips Encoder Run SequenceModel Trace",
    "worldlemma.runs": "load_frames open_run",
    "worldlemma.sweep": "job_states load_sweep markdown_tables plot_curves read_results "
    "report_sweep run_sweep submit_sweep write_report",
    "worldlemma_spec": "Contract Outcome check claim claims find_claim for_all parametrize",
}
FLAGS = {
    "audit": "out frames frames-key frames-channels frame-count protocol latent window fail-on "
    "model assume returns step-column return-column decimal return-window seed device overwrite",
    "calibrate": "out window step-column return-column kappa-column tc-column lee-column decimal "
    "repeats seed overwrite",
    "claims": "status json markdown",
    "demo": "out device overwrite",
    "denoise": "out noise-std sequence columns actions episode-column score decimal seed device "
    "overwrite",
    "sweep": "out set dry-run report-only workers slurm slurm-option no-wait device "
    "skip-properties overwrite",
    "train": "out method preset steps seed noise set device",
    "watch": "once interval",
}


@pytest.mark.parametrize(
    "sample",
    [sample for sample in RELEASED if sample.read_text("utf-8") not in STILL_SHOWN],
    ids=lambda sample: f"{sample.parent.name}/{sample.stem}",
)
def test_the_examples_that_the_manual_has_since_changed_still_run(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert any(not name.startswith("__") for name in runpy.run_path(str(sample)))


@pytest.mark.parametrize("home", NAMES)
def test_the_names_are_where_they_were(home):
    assert set(NAMES[home].split()) - set(dir(resolve_name(home))) == set()


@pytest.mark.parametrize("name", FLAGS)
def test_the_commands_keep_their_flags(name):
    options = typer.main.get_command(app).commands[name].params
    known = {flag.removeprefix("--") for option in options for flag in option.opts}
    assert set(FLAGS[name].split()) - known == set()
