import csv
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from helpers import (
    assert_passes_check,
    assert_resumes_exactly,
    assert_trains_on_two_processes,
    records,
    summary,
)
from pytest import approx
from safetensors.torch import load_file
from sklearn.neighbors import KNeighborsClassifier

import samestep
from samestep.recipes.common import classifier

ENCODER = {"channels": 8, "width": 48}
PROJECTOR = {"projector_width": 16}
LARS = {"name": "lars", "lr": 0.2, "reference_batch": 256}


@pytest.fixture(scope="module")
def encoder_run(tiny, tmp_path_factory):
    settings = tiny | PROJECTOR | ENCODER | {"steps": 40}
    return samestep.train("audio", **settings, run=tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def classifier_run(tones, encoder_run, tmp_path_factory):
    return samestep.train(
        "audio.classify",
        data=tones,
        init_from=encoder_run.run,
        steps=40,
        batch_size=8,
        optimizer={"lr": 0.01},
        evaluate={"every": None},
        workers=0,
        run=tmp_path_factory.mktemp("classifier"),
    )


def read_csv(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def embeddings(run, *inputs):
    samestep.predict(run, list(inputs), out="out.npz", workers=0)
    with np.load("out.npz") as saved:
        return dict(zip(map(Path, saved["paths"]), saved["embeddings"], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_a_classifier_of_the_same_classes_keeps_its_head(classifier_run, tiny, frozen):
    settings = tiny | {"steps": 1, "seed": 1, "optimizer": {"lr": 0}, "frozen": frozen}
    new = samestep.train("audio.classify", **settings, init_from=classifier_run.run).task
    expected = samestep.load(classifier_run.run).head.state_dict()
    torch.testing.assert_close(new.head.state_dict(), expected, rtol=0, atol=0)


def test_a_head_for_other_classes_is_said_to_start_anew(classifier_run, tiny, tones, capfd):
    shutil.copytree(tones / "train", "other")
    Path("other/low").rename("other/deep")
    settings = tiny | {"data": "other", "steps": 1, "init_from": classifier_run.run}
    new = samestep.train("audio.classify", **settings, optimizer={"lr": 0}).task
    assert not torch.equal(new.head.weight, samestep.load(classifier_run.run).head.weight)
    assert "head of init_from is not taken" in capfd.readouterr().err
    shutil.rmtree("other/deep")
    with pytest.raises(samestep.InputError, match=r"no head for 2 classes.*keep_head=false"):
        samestep.train("audio.classify", **settings, keep_head=True)


def test_many_classes_are_scored_alike_without_keeping_logits(classifier_run, monkeypatch):
    run = shutil.copytree(classifier_run.run, Path("run"))
    expected, table = samestep.evaluate(run), read_csv(run / "predictions/val.csv")
    monkeypatch.setattr(classifier, "MANY_CLASSES", 2)
    monkeypatch.setattr(classifier, "_ROWS_AT_ONCE", 4)
    assert samestep.evaluate(run) == approx(expected, rel=1e-4, abs=1e-6)
    for new, old in zip(read_csv(run / "predictions/val.csv"), table, strict=True):
        assert (new["label"], float(new["low"])) == (
            old["label"],
            approx(float(old["low"]), abs=1e-5),
        )
    task = samestep.load(run)
    rows = task.predict(task.collate([task.dataset("val")[0]]))
    assert "logits" not in dict(rows) and rows["logits"].shape == (1, 3)


def test_the_reported_knn_accuracy_is_that_of_the_predicted_embeddings(encoder_run, tones):
    train, val = (embeddings(encoder_run.run, tones / split) for split in ("train", "val"))
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda d: np.exp(-d / 0.07))
    oracle.fit(list(train.values()), [path.parent.name for path in train])
    expected = oracle.score(list(val.values()), [path.parent.name for path in val])
    assert encoder_run.metrics["knn_accuracy"] == approx(expected)
    assert expected > 0.5, "a constant answer would agree with any oracle"
    assert set(encoder_run.metrics) == {
        f"{encoder}{method}_{score}"
        for encoder in ("", "random_")
        for method in ("knn", "probe")
        for score in ("accuracy", "macro_f1")
    }


@pytest.mark.parametrize("split", ["train", "val"])
def test_an_evaluation_writes_the_embeddings_of_its_own_whole_recordings(encoder_run, tones, split):
    samestep.evaluate(encoder_run.run, split=split)
    saved = np.load(encoder_run.run / "predictions" / f"{split}.npz")
    expected = embeddings(encoder_run.run, tones / split)
    assert [*map(Path, saved["paths"])] == list(expected)
    assert saved["labels"].tolist() == [path.parent.name for path in expected]
    np.testing.assert_allclose(saved["embeddings"], list(expected.values()), atol=1e-5)


def test_an_embedding_is_the_mean_of_its_windows_whatever_else_is_in_the_batch(encoder_run, tones):
    halves = np.random.default_rng(0).normal(0, [[0.01], [0.2]], (2, 15_200))
    for name, sound in {"a": halves[0], "b": halves[1], "ab": halves.ravel()}.items():
        soundfile.write(f"{name}.wav", sound, 16_000)
    together = {p.stem: row for p, row in embeddings(encoder_run.run, ".", tones / "val").items()}
    (alone,) = embeddings(encoder_run.run, "ab.wav").values()
    assert not np.allclose(together["a"], together["b"], atol=1e-3)
    np.testing.assert_allclose(alone, together["ab"], atol=1e-5)
    np.testing.assert_allclose(alone, (together["a"] + together["b"]) / 2, atol=1e-5)


def test_predict_names_an_unreadable_file_and_writes_the_rest(encoder_run, tones):
    Path("broken.mp3").write_bytes(bytes(range(256)))
    with pytest.raises(samestep.InputError, match=r"broken\.mp3"):
        embeddings(encoder_run.run, "broken.mp3", tones / "val" / "low")
    assert np.load("out.npz")["embeddings"].shape == (3, 48)


def test_silent_and_tiny_recordings_train_and_can_later_be_scored_with_labels(tiny, tones):
    Path("quiet").mkdir()
    for length in (1, 50, 4000, 40_000):
        soundfile.write(f"quiet/{length}.wav", np.zeros(length), 8000)
    result = samestep.train("audio", **tiny | {"data": "quiet"}, **PROJECTOR)
    assert result.status == "finished"
    assert summary(result.run)["skipped_steps"] == 0
    assert 0 <= samestep.evaluate(result.run, data=tones)["random_knn_accuracy"] <= 1


def test_a_classifier_takes_the_encoders_size_and_learns_its_labels(classifier_run, tones):
    assert (classifier_run.task.config.channels, classifier_run.task.config.width) == (8, 48)
    assert classifier_run.metrics["accuracy"] == classifier_run.metrics["macro_f1"] == 1
    samestep.predict(classifier_run.run, [tones / "val"], out="labels.csv")
    rows = read_csv("labels.csv")
    assert len(rows) == 9 and list(rows[0]) == ["path", "label", "high", "low", "middle"]
    for row in rows:
        probabilities = {name: float(row[name]) for name in ("high", "low", "middle")}
        assert sum(probabilities.values()) == approx(1)
        assert row["label"] == max(probabilities, key=probabilities.get)
        assert row["label"] == Path(row["path"]).parent.name


def test_a_classifier_is_scored_on_all_of_other_data(classifier_run, tones):
    shutil.copytree(tones / "val" / "low", "other/low")
    shutil.copytree(tones / "val" / "middle", "other/high")  # wrongly labelled
    assert samestep.evaluate(classifier_run.run, data="other")["accuracy"] == 0.5


@pytest.mark.slow
def test_a_frozen_encoder_keeps_every_tensor_while_the_head_learns(tiny, encoder_run):
    settings = tiny | {"steps": 80, "optimizer": {"lr": 0.03}, "views": "none"}
    result = samestep.train("audio.classify", **settings, init_from=encoder_run.run, frozen=True)
    for part in ("encoder", "features"):
        found, expected = (getattr(r.task, part).state_dict() for r in (result, encoder_run))
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert result.metrics["accuracy"] > 0.85


def test_pre_training_continues_from_an_export_with_its_statistics(tiny, encoder_run, tones):
    samestep.export(encoder_run.run, out="all.safetensors")
    settings = tiny | PROJECTOR | ENCODER | {"data": tones / "val", "optimizer": {"lr": 0}}
    task = samestep.train("audio", **settings, init_from="all.safetensors").task
    saved = load_file("all.safetensors")
    for name, tensor in [*task.named_parameters(), ("features.mean", task.features.mean)]:
        assert torch.equal(tensor, saved[name]), name


def test_runs_end_with_their_pictures(encoder_run, classifier_run):
    assert list(encoder_run.run.rglob("embeddings.png"))
    assert list(classifier_run.run.rglob("confusion.png"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["encoder_run", "classifier_run"])
def test_the_onnx_export_goes_from_waveforms_to_the_tasks_own_output(kind, request):
    result = request.getfixturevalue(kind)
    samestep.export(result.run, out="model.onnx")
    session = onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])
    waveforms = 0.1 * torch.randn(3, 15_200, generator=torch.manual_seed(0))
    (found,) = session.run(None, {"waveform": waveforms.numpy()})
    with torch.no_grad():
        rows = samestep.load(result.run).predict({"windows": list(waveforms[:, None])})
    np.testing.assert_allclose(found, rows[session.get_outputs()[0].name], atol=1e-3)


def test_lars_gives_one_dimensional_tensors_their_published_rate(tiny):
    settings = tiny | {"optimizer": LARS, "schedule": {"name": "constant", "warmup": 0}, "steps": 1}
    run = samestep.train("audio", **settings, **PROJECTOR, log={"every": 1}).run
    (record,) = records(run)
    assert [record["lr/decay"], record["lr/no_decay"]] == approx([0.2 / 32, 0.0048 / 32])


@pytest.mark.slow
@pytest.mark.parametrize("preset", [None, "original"])
def test_the_published_models_take_a_step_and_point_a_cpu_to_small(tones, preset):
    settings = {"data": tones / "train" / "low", "batch_size": 4, "steps": 1, "workers": 0}
    size = {"preset": preset, "projector_width": 64} if preset else {}
    result = samestep.train("audio", **settings, **size, device="cpu")
    log = (result.run / "log.txt").read_text()
    assert "preset=small is the one" in log and "will take about" in log
    (record,) = records(result.run)
    assert record["loss"] > 0 and record["grad_norm"] > 0 and not record.get("skipped")


CASES = {
    "level": ("audio", PROJECTOR),
    "mixup": ("audio", PROJECTOR | {"views": "mixup", "optimizer": LARS}),
    "masks": ("audio", PROJECTOR | {"views": "masks"}),
    "classify": ("audio.classify", {}),
    "frozen": ("audio.classify", {"frozen": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_check_finds_no_fault_and_the_step_can_be_captured(tiny, case):
    findings = assert_passes_check(CASES[case][0], **tiny, **CASES[case][1])
    assert [findings[name].level for name in ("gradients", "resume")] == ["ok", "ok"], findings


@pytest.mark.slow
@pytest.mark.parametrize("case", ["mixup", "classify"])
def test_a_stopped_run_resumes_bit_for_bit(tiny, case):
    assert_resumes_exactly(CASES[case][0], **tiny, **CASES[case][1])


@pytest.mark.slow
def test_the_classifier_trains_on_two_processes(tiny):
    assert_trains_on_two_processes("audio.classify", **tiny)


@pytest.mark.slow
def test_the_gradient_is_the_same_on_one_two_and_three_processes(tiny, tones):
    task = f"{Path(__file__).parent / 'audio_in_float64.py'}:Float64"
    # Four mixup groups of four, so three processes have uneven shares.
    settings = tiny | PROJECTOR | {"views": "mixup", "dropout": 0, "batch_size": 16, "steps": 1}
    settings |= {
        "data": tones / "train",
        "holdout": 0,
        "schedule": {"name": "constant", "warmup": 0},
    }

    def after_a_step(processes, lr):
        optimizer = {"name": "sgd", "lr": lr, "momentum": 0, "weight_decay": 0}
        run = f"{processes}-{lr}"
        samestep.train(task, **settings, optimizer=optimizer, processes=processes, run=run)
        assert summary(run)["starts"][0]["processes"] == processes
        return samestep.load(run, weights="last").state_dict()

    # At a rate of 1, the weights move by the gradient itself.
    start, expected = after_a_step(1, lr=0), after_a_step(1, lr=1)
    first = "encoder.stages.0.conv.weight"
    assert (start[first] - expected[first]).norm() > 1
    for processes in (2, 3):
        torch.testing.assert_close(after_a_step(processes, lr=1), expected, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["audio", "audio.classify"])
def test_the_demo_runs_on_its_own_recordings(recipe):
    result = samestep.demo(recipe, steps=2, channels=4, workers=0)
    assert result.status == "finished"
    assert len(result.task.dataset("train")) == 240


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_on_a_gpu_the_captured_step_resumes_bit_for_bit(tiny, case):
    gpu = {"device": "cuda", "cuda_graph": True, "deterministic": True}
    assert_resumes_exactly(CASES[case][0], **tiny, **CASES[case][1], **gpu)
