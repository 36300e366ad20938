import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from helpers import assert_passes_check, assert_resumes_exactly, assert_trains_on_two_processes, cli

import samestep
from samestep.recipes.common.media.video import probe
from samestep.recipes.video import Classify, Pretrain, augment, datasets, demo, frame_store
from samestep.recipes.video.retrieval import search

TINY = {
    "preset": "small",
    "frames": 4,
    "image_size": 16,
    "clips": 2,
    "batch_size": 8,
    "steps": 4,
    "workers": 0,
    "evaluate": {"every": None, "batch_size": 64},
}
# A batch of 8 wraps around this queue at its third step.
WITHOUT_LABELS = {"speed_accuracy", "motion_accuracy"} | {
    f"appearance{key}_top{k}" for key in ("", "_other_speed") for k in (1, 5)
}
PRETRAIN = TINY | {"speed": 2, "queue_size": 20}
RECIPES = [("video", PRETRAIN), ("video.classify", TINY)]
BOTH = pytest.mark.parametrize(("recipe", "settings"), RECIPES, ids=["video", "video.classify"])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The demo's five classes, with 15 training and 5 validation videos."""
    folder = tmp_path_factory.mktemp("videos")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "_VIDEOS", {"train": 3, "val": 1})
        Pretrain.write_demo_data(folder)
    return folder


@pytest.fixture(scope="module")
def encoder(data, tmp_path_factory):
    return samestep.train("video", data=data, run=tmp_path_factory.mktemp("run"), **PRETRAIN)


@pytest.fixture(scope="module")
def probe_run(data, encoder, tmp_path_factory):
    run = tmp_path_factory.mktemp("run")
    settings = TINY | {"backbone": "resnet18", "frozen": True, "init_from": encoder.run}
    return samestep.train("video.classify", data=data, run=run, **settings)


@pytest.fixture
def few_triples(monkeypatch):
    monkeypatch.setattr(datasets, "MIN_TRIPLES", 10)


def tiny_task(**settings):
    config = Pretrain.Config(
        data=".", backbone="tiny", frames=4, image_size=16, queue_size=20, **settings
    )
    task = Pretrain(config)
    frames = torch.randint(256, (8, 2, 6, 20, 20, 3), dtype=torch.uint8)
    batch = {"frames": frames, "aspect": torch.ones(8)}
    return task, task.augment(batch, samestep.Rng(torch.arange(8)))


def test_keys_are_shuffled_among_batch_norm_groups_and_put_back():
    torch.manual_seed(0)
    task, batch = tiny_task(norm_groups=2)
    batch["same"] = batch["other"] = batch["query"]
    output = task(batch)
    for name in ("same", "other"):
        assert (output[name] - output["query"]).abs().amax((1, 2)).min() > 1e-3
    assert not torch.allclose(output["same"], output["other"], atol=1e-3)
    task.key_backbone.load_state_dict(task.backbone.state_dict())
    output = task.eval()(batch)
    torch.testing.assert_close(output["same"], output["query"])


def test_a_step_moves_the_key_encoder_and_queues_the_keys_of_the_other_speed():
    task, batch = tiny_task(key_momentum=0.9)
    output = task(batch)
    task.loss(output, batch)["loss"].backward()
    assert all((p.grad is None) == n.startswith("key_") for n, p in task.named_parameters())
    with torch.no_grad():
        for parameter in task.parameter_groups()[0]["params"]:
            parameter += 1
    before = {name: value.clone() for name, value in task.state_dict().items()}
    task.after_step({name: value.detach() for name, value in output.items()})
    parameters = dict(task.named_parameters())
    for name, value in task.state_dict().items():
        if name.startswith("key_"):
            expected = before[name] + 0.1 if name in parameters else before[name]
            torch.testing.assert_close(value, expected)
    assert torch.equal(task.queue.keys[:8], output["other"][:, 0])


@pytest.mark.parametrize(
    ("preset", "peak", "size"),
    [
        (None, 0.4, 112),
        ("resnet18", 0.4, 112),
        ("resnet34", 0.4, 112),
        ("resnet50", 0.2, 112),
        ("c3d", 0.2, 112),
        ("r2plus1d", 0.1, 112),
        ("s3dg", 0.2, 224),
    ],
)
def test_a_published_preset_scales_its_rate_with_the_global_batch(preset, peak, size):
    config = Pretrain.Config(data=".", **Pretrain.presets.get(preset, {}))
    rate = config.optimizer.lr * config.batch_size / config.optimizer.reference_batch
    assert (config.backbone, rate, config.image_size) == (
        preset or "resnet18",
        pytest.approx(peak),
        size,
    )
    assert (config.optimizer.name, config.optimizer.weight_decay) == ("sgd", 1e-4)


def test_every_fine_tuning_preset_is_valid_and_leaves_its_rate_unscaled():
    for preset in Classify.presets.values():
        assert Classify.Config(data=".", **preset).optimizer.reference_batch is None


@pytest.mark.slow
def test_pre_training_reports_retrieval_beside_a_random_encoder(encoder, data):
    recalls = [f"{who}recall_at_{k}" for who in ("", "random_") for k in (1, 5, 10, 20, 50)]
    assert set(encoder.metrics) == {*WITHOUT_LABELS, *recalls}
    assert encoder.metrics["recall_at_20"] == 1
    assert samestep.evaluate(encoder.run, evaluate={"batch_size": 100}) == pytest.approx(
        encoder.metrics, abs=0.003
    )
    test = encoder.task.dataset("val")
    assert len(test) == 5 + 15 + 1000
    assert {Path(test.source(i)) for i in range(20, 1020)} == set(data.glob("val/*/*"))
    with np.load(Path(encoder.run, "predictions/val.npz")) as written:
        assert written["embeddings"].shape == (5, 128)
        assert [Path(p).parent.name for p in written["paths"]] == written["labels"].tolist()
    assert list(Path(encoder.run).rglob("embeddings.png"))


def test_unlabelled_videos_get_the_scores_of_the_two_losses_alone(data, few_triples):
    Path("flat").mkdir()
    for path in data.glob("train/*/*"):
        shutil.copy(path, "flat")
    result = samestep.train("video", data="flat", **PRETRAIN)
    assert set(result.metrics) == WITHOUT_LABELS
    assert len(result.task.dataset("train")) == 13


def test_the_frame_cache_does_not_change_the_weights(data, encoder, few_triples, monkeypatch):
    monkeypatch.setattr(frame_store, "MAX_CACHED_BYTES", 0)
    uncached = samestep.train("video", data=data, **PRETRAIN).task.state_dict()
    torch.testing.assert_close(uncached, encoder.task.state_dict(), rtol=0, atol=0)


def test_a_probe_keeps_the_pre_trained_backbone(encoder, probe_run):
    kept, given = (run.task.backbone.state_dict() for run in (probe_run, encoder))
    torch.testing.assert_close(kept, given, rtol=0, atol=0)
    shares = {
        n + end for n in ("accuracy", "macro_f1", "top5_accuracy") for end in ("", "_low", "_high")
    }
    assert set(probe_run.metrics) == {"loss", "calibration_error", *shares}


def test_fine_tuning_starts_from_the_backbone_and_changes_it(data, encoder):
    settings = TINY | {"steps": 1, "optimizer": {"lr": 1e-4}}
    task = samestep.train("video.classify", data=data, init_from=encoder.run, **settings).task
    pairs = zip(task.backbone.parameters(), encoder.task.backbone.parameters(), strict=True)
    assert all(0 < (tuned - given).abs().max() < 2e-4 for tuned, given in pairs)


def test_pre_training_can_go_on_from_a_run_of_either_kind(encoder, probe_run):
    task = Pretrain(encoder.task.config)
    task.load_weights(probe_run.task.state_dict())
    torch.testing.assert_close(task.key_backbone.state_dict(), encoder.task.backbone.state_dict())
    task.load_weights(encoder.task.state_dict())
    assert torch.equal(task.queue.keys, encoder.task.queue.keys)


def test_predict_averages_the_logits_of_spread_clips_and_names_a_bad_file(probe_run, data):
    path = next(data.glob("val/darting/*"))
    Path("bad.mp4").write_bytes(b"no video")
    with pytest.raises(samestep.InputError, match=r"bad\.mp4"):
        samestep.predict(probe_run.run, [path, "bad.mp4"], out="labels.csv", clips=3)
    with open("labels.csv", encoding="utf-8-sig") as file:
        (row,) = csv.DictReader(file)

    task = samestep.load(probe_run.run).eval()
    # 4 frames at stride 2 span 7 of the 40 frames.
    clips = [probe(path).read(range(s, s + 8, 2), (24, 24)) for s in (0, 16, 33)]
    clips = augment.central_view(torch.tensor(np.stack(clips)), torch.ones(3), 16)
    expected = task({"clips": clips}).mean(0).softmax(0)
    assert [float(row[c]) for c in task.config.classes] == pytest.approx(
        expected.tolist(), abs=1e-4
    )
    assert row["label"] == task.config.classes[expected.argmax()]


def test_other_data_without_splits_is_scored_whole(probe_run, data):
    assert samestep.evaluate(probe_run.run, data=data / "val") == pytest.approx(probe_run.metrics)


@pytest.mark.slow
def test_a_resume_on_videos_that_have_changed_names_that_cause(data):
    folder = Path(shutil.copytree(data / "train", "grown"))
    samestep.train("video.classify", data=folder, run="run", stop_after=1, **TINY)
    shutil.copy(next(data.glob("val/darting/*")), folder / "darting" / "new.mp4")
    with pytest.raises(samestep.InputError, match=r"training data of .* has changed"):
        samestep.train("run")


@pytest.mark.slow
def test_search_lists_the_most_similar_videos_first(encoder, data):
    query = next(data.glob("val/rushing/*"))
    shutil.copytree(data / "train", "library")
    shutil.copy(query, "library/copy.bin")
    Path("library/broken.mp4").write_bytes(b"no video")
    done = cli("video", "search", encoder.run, query, "library", "--top", "4")
    assert done.returncode == 0 and "broken.mp4" in done.stderr, done.stderr
    similarities, paths = zip(*(line.split("\t") for line in done.stdout.splitlines()), strict=True)
    assert (similarities[0], paths[0], len(paths)) == ("1.0000", "library/copy.bin", 4)
    assert list(similarities) == sorted(similarities, reverse=True)


def test_search_needs_a_pre_training_run_and_one_query(encoder, probe_run, data):
    with pytest.raises(samestep.InputError, match="not a run of `video`"):
        search(probe_run.run, next(data.glob("val/*/*")), data)
    with pytest.raises(samestep.InputError, match="holds 5 videos"):
        search(encoder.run, data / "val", data)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["encoder", "probe_run"])
def test_the_exported_network_equals_the_task(name, request):
    result = request.getfixturevalue(name)
    samestep.export(result.run, out="network.onnx")
    pixels = torch.rand(3, 3, 4, 16, 16)
    (found,) = onnxruntime.InferenceSession("network.onnx").run(None, {"clips": pixels.numpy()})
    task = samestep.load(result.run).eval()
    expected = task.backbone.features(augment.normalise_(pixels.clone()))
    expected = task.head(expected) if name == "probe_run" else expected
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)


@pytest.mark.slow
@BOTH
def test_a_resumed_run_ends_with_the_same_bits(recipe, settings, data, few_triples):
    assert_resumes_exactly(recipe, data=data, **settings)


@pytest.mark.slow
@BOTH
def test_it_trains_on_two_processes(recipe, settings, data):
    assert_trains_on_two_processes(recipe, data=data, **settings)


@pytest.mark.slow
@BOTH
def test_it_passes_the_check_and_can_be_captured(recipe, settings, data, few_triples):
    assert assert_passes_check(recipe, data=data, **settings)["resume"].level == "ok"
