"""Listing and loading checkpoints as users have them."""

import os
import pickle
import shutil
from fractions import Fraction

import numpy as np
import pytest
import torch
import yaml

from properties.product.runs import official_oracles, torch_oracles, writers
from properties.product.runs.reference import deviations
from properties.product.runs.writers import STEP, WRITERS
from worldlemma import InputError, open_run
from worldlemma.runs.formats.arrays import StoredArray
from worldlemma.runs.formats.checkpoint_file import CheckpointFile


def steps(folder):
    return [checkpoint.step for checkpoint in open_run(folder).checkpoints]


def load(folder, **options):
    return open_run(folder, **options).checkpoints[-1].load()


def rewrite_weights(folder, change):
    (path,) = folder.glob("ckpt/*/agent.pkl")
    saved = pickle.loads(path.read_bytes())
    path.write_bytes(pickle.dumps({"params": change(saved["params"])}))


@pytest.mark.parametrize("trainer", WRITERS)
def test_a_moved_read_only_folder_opens_and_is_left_as_it_was(tmp_path, trainer):
    reference = WRITERS[trainer](tmp_path / "run")
    folder = (tmp_path / "run").rename(tmp_path / "mes essais [été] *")
    before = writers.snapshot(folder)
    for path in [*folder.rglob("*"), folder]:
        path.chmod(0o555)
    run = open_run(str(folder))
    assert max(deviations(run.checkpoints[0].load(), reference).values()) < 1e-4
    assert np.array_equal(run.replay.sample(9, 1, 0).observations[:, 0], reference["image"])
    assert writers.snapshot(folder) == before
    assert any("worldlemma watch" in note for note in run.notes)  # there is one checkpoint


@pytest.mark.parametrize("trainer", WRITERS)
def test_listing_reads_no_weights_and_loading_no_optimiser_state(tmp_path, monkeypatch, trainer):
    WRITERS[trainer](tmp_path)
    sizes, read = [], StoredArray.read
    monkeypatch.setattr(StoredArray, "read", lambda self: sizes.append(self.nbytes) or read(self))
    run = open_run(tmp_path)
    assert sum(sizes) < 100
    sizes.clear()
    model = run.checkpoints[0].load()
    assert sum(sizes) == pytest.approx(sum(p.nbytes for p in model.parameters()), rel=0.01)


def test_what_is_not_a_run_is_named(tmp_path):
    writers.write_current(tmp_path / "seed0")
    (tmp_path / "seed0" / "replay" / "empty").mkdir()
    for path, message in [
        (tmp_path / "absent", "does not exist"),
        (tmp_path / "seed0" / "config.yaml", "is a file"),
        (tmp_path, r"holds some \(seed0\)"),
        (tmp_path / "seed0" / "replay" / "empty", "not a training run.*--model"),
    ]:
        with pytest.raises(InputError, match=message):
            open_run(path)


def test_weights_without_their_configuration_name_it(tmp_path):
    writers.write_current(tmp_path)
    (tmp_path / "config.yaml").unlink()
    with pytest.raises(InputError, match=r"agent\.pkl.*config\.yaml"):
        open_run(tmp_path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("agent.pkl", r"agent\.pkl.*config\.yaml"),
        ("20260101T000000/agent.pkl", r"agent\.pkl.*config\.yaml"),
        ("checkpoints/step_000000005.safetensors", r"step_000000005.*run\.json"),
    ],
)
def test_weights_alone_name_the_file_that_they_need(tmp_path, name, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).touch()
    with pytest.raises(InputError, match=message):
        open_run(tmp_path)


def test_another_trainers_configuration_is_not_said_to_be_missing(tmp_path):
    writers.write_current(tmp_path)
    (tmp_path / "config.yaml").write_text("policy: ppo")
    with pytest.raises(InputError, match=r"config\.yaml has none of the settings.*--model"):
        open_run(tmp_path)


@pytest.mark.parametrize(
    ("weights", "key", "others"),
    [
        ("latest.pt", "agent_state_dict", [".hydra/config.yaml", "metrics.jsonl", "console.log"]),
        ("models/final.pt", "model", ["eval.csv"]),
        ("checkpoints/last.pt", "tokenizer", ["config/trainer.yaml", "metrics.jsonl"]),
        ("model.pt", "model", ["run.json"]),
    ],
    ids=["like-r2dreamer", "like-tdmpc2", "iris", "sacred"],
)
def test_another_trainers_folder_is_not_mistaken_for_ours(tmp_path, command, weights, key, others):
    for name in (weights, *others):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text('{"step": 1, "episode/score": 2}')
    torch.save({key: {"encoder.weight": torch.ones(2)}}, tmp_path / weights)
    for verb in (["audit", "--out", tmp_path / "out"], ["watch", "--once"]):
        result = command(*verb, tmp_path)
        assert (result.status, "--model" in result.err, "dreamerv3-torch" in result.err) == (
            2,
            True,
            False,
        )


def test_a_fork_of_dreamer_torch_may_save_settings_that_are_not_plain_yaml(tmp_path):
    writers.write_torch(tmp_path)
    (tmp_path / "config.yaml").write_text("!!python/object:argparse.Namespace {act: SiLU}")
    assert steps(tmp_path) == [STEP]


@pytest.mark.parametrize(("tool", "held"), [(3, 4), (4, 3)])
def test_integer_observations_of_2024_are_one_hot(tmp_path, tool, held):
    shape = writers.Shape(image=None, vectors={"tool": tool, "held": held, "lit": 2, "dial": 1})
    writers.write_2024(tmp_path, shape)
    with writers.foreign_classes("optax._src.base", "EmptyState"):
        saved = pickle.loads((tmp_path / "checkpoint.ckpt").read_bytes())
        for key, classes in (("tool", tool), ("held", held)):  # an odd number is padded by one
            head = f"agent/dec/out_{key}/out/"
            for name, value in [(n, v) for n, v in saved["agent"].items() if n.startswith(head)]:
                saved["agent"][name] = np.pad(
                    value, [(0, 0)] * (value.ndim - 1) + [(0, classes % 2)]
                )
        (tmp_path / "checkpoint.ckpt").write_bytes(pickle.dumps(saved))
    (chunk,) = tmp_path.glob("replay/*")
    index = np.array([0, 1, 2, 0, 1], np.int32)
    stored = {"tool": index, "held": 2 - index, "lit": index > 0, "dial": np.uint8(index + 5)}
    writers.write_chunk(chunk, **dict(np.load(chunk)) | stored)
    vectors = open_run(tmp_path).replay.sample(1, 5, 0).observations[0]
    parts = np.eye(tool)[index], np.eye(held)[2 - index], np.eye(2)[1 * (index > 0)], index + 5
    assert np.array_equal(vectors, np.column_stack(parts))
    assert len(load(tmp_path).embed(vectors)) == 5


def test_the_reward_that_minecraft_observes_is_read_and_noted(tmp_path):
    shape = writers.Shape(vectors={"health": 1, "pack": 2, "obs_reward": 1})
    reference = writers.write_torch(tmp_path, shape)
    saved = torch.load(tmp_path / "latest.pt")
    state = saved["agent_state_dict"]
    saved["agent_state_dict"] = {k: v for k, v in state.items() if "obs_reward" not in k}
    torch.save(saved, tmp_path / "latest.pt")
    run = open_run(tmp_path)
    expected = np.column_stack(list(reference["observations"].values()))
    assert np.allclose(run.replay.sample(1, 5, 0).extras[0], expected)
    assert any("given the reward" in note for note in run.notes)


def test_an_unfinished_save_is_reported_and_the_others_are_listed(tmp_path):
    writers.write_current(tmp_path)
    weights = writers.weights_of(official_oracles.Current)
    unfinished = writers.save_folder(tmp_path, 900, weights, done=False)
    writers.save_folder(tmp_path, 80, weights, name="20270101T000000F000000")
    run = open_run(tmp_path)
    assert [checkpoint.step for checkpoint in run.checkpoints] == [80, STEP]
    ((path, reason),) = run.unreadable
    assert path.parent == unfinished
    assert "done" in reason
    for done in tmp_path.glob("ckpt/*/done"):
        done.unlink()
    with pytest.raises(InputError, match=r"no checkpoint that can be read.*done"):
        open_run(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {k: v for k, v in w.items() if k != "dyn/prior1norm/scale"}, "prior1norm"),
        (lambda w: {k: v for k, v in w.items() if "obs1" not in k}, "obs1/kernel"),
        (lambda w: {k: v for k, v in w.items() if "imgout" not in k}, "dec/imgout"),
        (lambda w: w | {"enc/extra/kernel": np.ones(2)}, "no place for.*enc/extra"),
        (lambda w: w | {"enc/cnn1/bias": np.ones(5)}, "do not fit"),
        (lambda w: w | {"dyn/dynin0/kernel": np.ones(5)}, "do not fit"),
        (lambda w: w | {"enc/cnn1/bias": np.ones(6, int)}, "not floating"),
    ],
)
def test_loading_is_strict(tmp_path, change, message):
    writers.write_current(tmp_path)
    rewrite_weights(tmp_path, change)
    with pytest.raises(InputError, match=rf"agent\.pkl.*{message}"):
        load(tmp_path)


def test_a_variant_that_is_not_rebuilt_is_named(tmp_path):
    writers.write_2024(tmp_path)
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    config["dyn"]["rssm"]["cell"] = "stack"
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    with pytest.raises(InputError, match=r"dyn\.rssm\.cell to 'stack'.*audit_encoder"):
        load(tmp_path)


def test_integer_observations_are_one_hot_and_not_squashed(tmp_path):
    shape = writers.Shape(image=None, vectors={"item": 3})
    writers.write_current(tmp_path, shape)
    weights = writers.weights_of(official_oracles.Current, shape)
    continuous = load(tmp_path).embed((np.e - 1) * np.eye(3))  # whose symlog is one-hot
    rewrite_weights(
        tmp_path, lambda _: {k.replace("/pred", "/logits"): v for k, v in weights.items()}
    )
    (chunk,) = tmp_path.glob("replay/*")
    writers.write_chunk(chunk, **dict(np.load(chunk)) | {"item": np.array([0, 1, 2, 0, 1])})
    vectors = open_run(tmp_path).replay.sample(1, 3, 0).observations[0]
    assert np.allclose(load(tmp_path).embed(vectors), continuous, atol=1e-5)


def test_an_observation_named_module_is_no_wrapper(tmp_path):
    torch.save({"module.decoder.mean_layer.module.bias": torch.zeros(2)}, tmp_path / "a.pt")
    file = CheckpointFile(tmp_path / "a.pt")
    assert list(file.module_state(file.contents)) == ["decoder.mean_layer.module.bias"]


@pytest.mark.parametrize("prefix", ["_wm.", "_orig_mod._wm._orig_mod.", "module._wm."])
def test_compiled_names_are_read_at_any_depth(tmp_path, prefix):
    reference = writers.write_torch(tmp_path)
    weights = writers.weights_of(torch_oracles.DreamerTorch)
    weights = {name.replace("encoder.", "encoder._orig_mod."): w for name, w in weights.items()}
    writers.save_torch(tmp_path / "latest.pt", weights, updates=150, prefix=prefix)
    assert max(deviations(load(tmp_path), reference).values()) < 1e-4
    weights["_orig_mod.dynamics.W"] = weights["dynamics.W"]
    writers.save_torch(tmp_path / "latest.pt", weights, updates=150, prefix=prefix)
    with pytest.raises(InputError, match=r"dynamics\.W twice"):
        load(tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_precisions_are_probed_in_float32(tmp_path, dtype):
    frames = writers.write_torch(tmp_path)["image"]
    weights = writers.weights_of(torch_oracles.DreamerTorch)
    features = []
    for stored in (torch.float32, getattr(torch, dtype)):
        rounded = {
            k: torch.tensor(v).to(getattr(torch, dtype)).to(stored) for k, v in weights.items()
        }
        writers.save_torch(tmp_path / "latest.pt", rounded, updates=150)
        model = load(tmp_path)
        features.append(model.embed(frames))
    assert model.stored_dtype == dtype
    assert features[1].dtype == np.float32
    assert np.array_equal(*features)


def test_the_latent_groups_are_read_from_bfloat16_momentum(tmp_path):
    shape = writers.Shape(groups=2, classes=6)
    writers.write_torch(tmp_path, shape)
    weights = writers.weights_of(torch_oracles.DreamerTorch, shape)
    halves = {name: torch.tensor(value).bfloat16() for name, value in weights.items()}
    writers.save_torch(tmp_path / "latest.pt", halves, updates=150, classes=6)
    assert load(tmp_path).architecture.classes == 6


def test_numpy_scalars_are_data_and_any_other_object_needs_the_users_own_loader(tmp_path):
    reference = writers.write_torch(tmp_path)
    saved = torch.load(tmp_path / "latest.pt")
    torch.save(saved | {"s": np.float64(1)}, tmp_path / "latest.pt")
    assert max(deviations(load(tmp_path), reference).values()) < 1e-4
    torch.save(saved | {"s": Fraction(1, 3)}, tmp_path / "latest.pt")
    with pytest.raises(InputError, match=r"fractions\.Fraction.*not run.*--model"):
        load(tmp_path)


class Reduced:
    """Pickles as the given call."""

    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce__(self):
        return self.reduction


def test_jax_bfloat16_arrays_are_read_without_ml_dtypes(tmp_path):
    frames = writers.write_current(tmp_path)["image"]
    weights = writers.weights_of(official_oracles.Current)
    halves = {name: torch.tensor(value).bfloat16() for name, value in weights.items()}
    rewrite_weights(tmp_path, lambda _: {k: v.float().numpy() for k, v in halves.items()})
    expected = load(tmp_path).embed(frames)
    with writers.foreign_classes("ml_dtypes", "bfloat16") as (bfloat16,):
        dtype = Reduced(np.dtype, (bfloat16, False, True), (3, "<", None, None, None, 2, 2, 64))

        def array(tensor):
            data = tensor.view(torch.uint16).numpy().tobytes()
            return Reduced(
                *np.ones(1).__reduce__()[:2], (1, tuple(tensor.shape), dtype, False, data)
            )

        rewrite_weights(tmp_path, lambda _: {name: array(value) for name, value in halves.items()})
    model = load(tmp_path)
    assert model.stored_dtype == "bfloat16"
    assert np.array_equal(model.embed(frames), expected)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_are_read_in_any_protocol_order_and_numpy_version(tmp_path, protocol):
    block = np.random.default_rng(0).normal(size=(30, 4, 5))
    arrays = {"c": block, "f": block.T, "k": block.transpose(1, 2, 0), "big": block.astype(">f4")}
    arrays |= {"scalar": np.float64(1), "flags": block > 0, "step": np.int64(7)}
    pickled = pickle.dumps(arrays, protocol)
    older = pickled.replace(b"cnumpy._core", b"cnumpy.core")  # as protocols 2 and 3 spell names
    for content in (pickled, older):
        (tmp_path / "a.pkl").write_bytes(content)
        file = CheckpointFile(tmp_path / "a.pkl")
        stored = file.arrays(file.contents)
        assert all(np.array_equal(stored[name].read(), value) for name, value in arrays.items())
        assert file.count(file.section("step")) == 7


def test_views_parameters_and_numpy_scalars_in_a_torch_file_are_read(tmp_path):
    block = torch.arange(120.0).view(2, 3, 4, 5)
    saved = {"s": np.float64(1), "row": block[1], "parameter": torch.nn.Parameter(block[0, 1].T)}
    saved["last"] = block.contiguous(memory_format=torch.channels_last)
    torch.save(saved, tmp_path / "a.pt")
    file = CheckpointFile(tmp_path / "a.pt")
    stored = file.arrays(file.contents)
    assert all(stored[name].read().tolist() == value.tolist() for name, value in saved.items())


def test_the_latent_groups_come_from_the_optimiser_the_user_or_a_stated_guess(tmp_path):
    writers.write_torch(tmp_path, writers.Shape(groups=2, classes=6))
    assert load(tmp_path).architecture.classes == 6
    assert load(tmp_path, assume={"classes": "2"}).architecture.classes == 2
    torch.save(torch.load(tmp_path / "latest.pt")["agent_state_dict"], tmp_path / "latest.pt")
    assert any("4 groups of 3 classes" in note for note in open_run(tmp_path).notes)


@pytest.mark.parametrize(
    ("assume", "message"),
    [({"act": "ELU"}, "activation"), ({"unimix": "some"}, "float"), ({"classes": 5}, "5 classes")],
)
def test_a_bad_assumption_is_explained(tmp_path, assume, message):
    writers.write_torch(tmp_path)
    with pytest.raises(InputError, match=message):
        load(tmp_path, assume=assume)


def test_torch_steps_come_from_names_or_updates_and_survive_a_resume(tmp_path):
    writers.write_torch(tmp_path)
    weights = writers.weights_of(torch_oracles.DreamerTorch)
    writers.save_torch(tmp_path / "early.pt", weights, updates=73)  # two steps skipped by AMP
    writers.save_torch(tmp_path / "step_55.pt", weights, updates=73)
    assert steps(tmp_path) == [55, 400, STEP]
    # Killed at 600 and resumed from the save at 400, after which the logged count starts again.
    resumed = [{"step": 650}, *({"step": s, "update_count": (s - 650) / 4} for s in (700, 800))]
    writers.write_rows(tmp_path / "metrics.jsonl", writers.torch_log(STEP) + resumed)
    assert steps(tmp_path) == [55, 400, 950]


def test_the_parallel_scripts_take_their_step_from_the_logger(tmp_path):
    writers.write_current(tmp_path / "new")
    (save,) = tmp_path.glob("new/ckpt/*")
    logger = save.parent / "logger" / "20260101T000002F000000"
    os.renames(save / "step.pkl", logger / "step.pkl")
    os.renames(save, save.parent / "agent" / save.name)
    shutil.copytree(save.parent / "agent" / save.name, save.parent / "agent" / "20250101T000000F0")
    run = open_run(tmp_path / "new")
    assert ([c.step for c in run.checkpoints], len(run.unreadable)) == ([STEP], 1)

    reference = writers.write_current(tmp_path / "old")
    (path,) = tmp_path.glob("old/ckpt/*/agent.pkl")
    agent = pickle.loads(path.read_bytes())
    shutil.rmtree(tmp_path / "old" / "ckpt")
    (tmp_path / "old" / "agent.pkl").write_bytes(pickle.dumps({"agent": agent}))
    (tmp_path / "old" / "logger.pkl").write_bytes(pickle.dumps({"step": 33}))
    assert steps(tmp_path / "old") == [33]
    assert max(deviations(load(tmp_path / "old"), reference).values()) < 1e-4


def test_sheeprl_sorts_by_number_and_reads_the_last_version(tmp_path):
    writers.write_sheeprl(tmp_path)
    shutil.copytree(tmp_path / "version_0", tmp_path / "version_10")
    saves = tmp_path / "version_10" / "checkpoint"
    for step in (90, 1000):
        shutil.copy(saves / f"ckpt_{STEP}_0.ckpt", saves / f"ckpt_{step}_0.ckpt")
    assert steps(tmp_path) == [90, STEP, 1000]
    assert steps(tmp_path / "version_0") == [STEP]


def test_a_checkpoint_overwritten_since_it_was_listed_is_not_passed_off(tmp_path):
    writers.write_2023(tmp_path)
    run = open_run(tmp_path)
    writers.write_2023(tmp_path, seed=1)
    os.utime(tmp_path / "checkpoint.ckpt", (1, 1))
    with pytest.raises(InputError, match="overwritten"):
        run.checkpoints[0].load()
