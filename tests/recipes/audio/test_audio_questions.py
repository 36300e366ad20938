"""Several labels, quantities, other bands, pretrained encoders, and results that can be quoted."""

import csv
import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import onnxruntime
import pytest
import sklearn.metrics
import soundfile
import torch
import transformers
from helpers import assert_passes_check, assert_resumes_exactly

import samestep
from samestep import InputError
from samestep.data import write_csv
from samestep.recipes.audio import pretrained
from samestep.recipes.audio.features import Hearing, LogMel

HERTZ = {"low": 300, "middle": 1000, "high": 3000}
LONGER = {"steps": 100, "optimizer": {"lr": 1e-2}, "dropout": 0}


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def tone(hertz, rate=16000, seconds=0.95):
    return 0.2 * np.sin(2 * np.pi * hertz * np.arange(round(rate * seconds)) / rate)


@pytest.fixture(scope="module")
def table(tiny, tmp_path_factory):
    """48 recordings of six speakers. Each has one tone or two, and one more at its `pitch`."""
    folder, rng, rows = tmp_path_factory.mktemp("chords"), np.random.default_rng(0), []
    for n in range(48):
        names, pitch = rng.choice(list(HERTZ), 1 + n % 2, replace=False), rng.uniform(4500, 7000)
        sound = sum(tone(HERTZ[name]) for name in names) + tone(pitch)
        soundfile.write(folder / f"{n}.wav", sound + rng.normal(0, 0.01, len(sound)), 16000)
        rows.append([f"{n}.wav", ";".join(names), names[0], round(pitch), f"s{n // 8}", f"=x{n}"])
    write_csv(folder / "t.csv", ["path", "all", "first", "pitch", "speaker", "note"], rows)
    return tiny | {"data": folder / "t.csv", "holdout": 0.34}


@pytest.mark.slow
def test_several_labels_are_named_and_scored_as_scikit_learn_does(table):
    result = samestep.train("audio.classify", **table | LONGER, label="all", multilabel=True)
    rows = read(result.run / "predictions/val.csv")
    assert np.mean([row["label"] == row["true_label"] for row in rows]) > 0.9
    for name in HERTZ:
        truth, given = zip(*((name in r["true_label"], float(r[name])) for r in rows), strict=True)
        expected = sklearn.metrics.average_precision_score(truth, given)
        assert result.metrics[f"average_precision/{name}"] == pytest.approx(expected)
    assert result.metrics["mean_average_precision"] > 0.95
    assert result.task.config.evaluate.best == "max:mean_average_precision"
    assert all(row["note"] == f"'=x{Path(row['path']).stem}" and row["speaker"] for row in rows)


@pytest.mark.slow
def test_a_quantity_is_learnt_and_exported_in_its_unit(table):
    settings = table | LONGER | {"label": "pitch", "regression": True, "views": "none"}
    result = samestep.train("audio.classify", **settings | {"width": 64, "channels": 8})
    rows = read(result.run / "predictions/val.csv")
    errors = [abs(float(row["label"]) - float(row["true_label"])) for row in rows]
    assert result.metrics["mae"] == pytest.approx(np.mean(errors), rel=1e-3)
    assert result.metrics["r2"] > 0.5
    assert read(result.run / "pictures/mistakes.csv")[0]["path"] == rows[np.argmax(errors)]["path"]
    samestep.export(result.run, "pitch.onnx")
    sound = soundfile.read(rows[0]["path"], dtype="float32")[0][None]
    (value,) = onnxruntime.InferenceSession("pitch.onnx").run(["value"], {"waveform": sound})
    assert value[0] == pytest.approx(float(rows[0]["label"]), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "asked", [{"label": "all", "multilabel": True}, {"label": "pitch", "regression": True}]
)
def test_each_kind_resumes_exactly_and_can_be_captured(table, asked):
    assert_resumes_exactly("audio.classify", **table, **asked)
    assert_passes_check("audio.classify", **table, **asked)


@pytest.mark.slow
def test_cross_validation_keeps_speakers_apart_and_pools_its_predictions(table, command):
    words = f"data={table['data']} label=first preset=demo steps=2 folds=3 workers=0".split()
    assert command("audio.classify", "cross-validate", *words, "stop_after=1")[0] == 75
    assert command("audio.classify", "cross-validate", *words)[0] == 0
    (folder,) = Path("runs").iterdir()
    rows, scores = read(folder / "predictions.csv"), read(folder / "scores.csv")
    assert len({row["path"] for row in rows}) == len(rows) == 48
    assert len({(row["speaker"], row["fold"]) for row in rows}) == 6
    for fold in range(3):
        sides = {(r["subject"], r["split"]) for r in read(folder / f"fold-{fold}/split.csv")}
        assert len(sides) == 6
    truth, said = ([row[name] for row in rows] for name in ("true_label", "label"))
    accuracy, f1 = (next(r for r in scores if r["score"] == n) for n in ("accuracy", "macro_f1"))
    assert float(accuracy["pooled"]) == pytest.approx(sklearn.metrics.accuracy_score(truth, said))
    assert float(f1["pooled"]) == pytest.approx(
        sklearn.metrics.f1_score(truth, said, average="macro")
    )
    assert float(accuracy["low"]) < float(accuracy["pooled"]) < float(accuracy["high"])
    assert (folder / "calibration.png").exists()


def test_test_scores_are_saved_and_shown_with_the_twenty_worst_mistakes(table):
    run = samestep.train(
        "audio.classify", **table | {"steps": 1}, label="first", fold=0, folds=2
    ).run
    assert samestep.runs(run)[0]["test"] == {}
    scores = samestep.evaluate(run, split="test")
    saved = json.loads((run / "scores/test.json").read_text())
    assert (saved["scores"], saved["samples"], saved["step"]) == (scores, 24, 1)
    assert samestep.runs(run)[0]["test"] == scores
    wrong = [r for r in read(run / "predictions/test.csv") if r["label"] != r["true_label"]]
    wrong.sort(key=lambda row: float(row[row["true_label"]]))
    listed = read(run / "pictures/test/mistakes.csv")
    assert [row["path"] for row in listed] == [row["path"] for row in wrong[:20]] != []
    page = (run / "report.html").read_text()
    assert "Test · 24 samples · step 1" in page and "Validation · 8 samples" in page
    assert "The worst mistakes of the test split" in page and page.count("<audio") >= len(listed)


@pytest.mark.slow
def test_ultrasound_is_warned_of_and_learnt_with_the_settings_that_the_warning_gives(tiny, caplog):
    for n in range(20):
        Path("bats", name := ("noctule", "pipistrelle")[n % 2]).mkdir(parents=True, exist_ok=True)
        call = tone((22e3, 45e3)[n % 2] + 50 * n, 192000, 0.05) * np.hanning(9600)
        soundfile.write(f"bats/{name}/{n}.wav", call, 192000)
    run = samestep.train("audio.classify", **tiny | {"data": "bats", "steps": 1}).run
    warning = next(m for m in caplog.messages if "outside 60 to 7,800 Hz" in m)
    assert warning in (run / "data-account.txt").read_text()
    words = warning.rpartition("give ")[2].rstrip(".").split()
    assert words == ["sample_rate=192000", "band=18000,55000"]
    caplog.clear()
    settings = tiny | LONGER | {"data": "bats", "window": 0.05, "steps": 60}
    result = samestep.train("audio.classify", *words, **settings)
    assert result.metrics["accuracy"] == 1 and "energy" not in caplog.text
    samestep.predict(result.run, "bats/pipistrelle/1.wav", out="bat.csv")
    assert read("bat.csv")[0]["label"] == "pipistrelle"


def test_another_rate_and_band_equal_the_filters_of_transformers():
    hearing, sound = (
        Hearing(48000, 480, (1500.0, 20000.0)),
        np.random.default_rng(0).normal(size=9600),
    )
    utils = transformers.audio_utils
    filters = utils.mel_filter_bank(2049, 64, *hearing.band, 48000, "slaney", "slaney")
    power = utils.spectrogram(
        sound, utils.window_function(4096), 4096, 480, power=2, mel_filters=filters
    )
    found = LogMel(hearing)(torch.tensor(sound)[None].float())[0]
    assert found.numpy() == pytest.approx(np.log(power * 3 / 16), abs=1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("band=100,9000", "end at half of sample_rate=16000"),
        ("band=20,60", "too narrow for a hop"),
        ("window=0.05 hop=0.01", "under 10 hops"),
        ("encoder=openai/whisper-tiny sample_rate=8000", "its own way to hear"),
    ],
)
def test_settings_that_cannot_be_heard_are_refused(tiny, words, message):
    with pytest.raises(InputError, match=message):
        samestep.train("audio.classify", *words.split(), **tiny)


def save_small(family, folder):
    if family == "whisper":
        sizes = {
            f"{side}_{name}": 2
            for side in ("encoder", "decoder")
            for name in ("layers", "attention_heads")
        }
        config = transformers.WhisperConfig(
            d_model=16, encoder_ffn_dim=16, decoder_ffn_dim=16, **sizes
        )
        model = transformers.WhisperForConditionalGeneration(config)
    else:
        sizes = {"hidden_size": 16, "intermediate_size": 16, "conv_dim": [8] * 7}
        config = transformers.Wav2Vec2Config(num_hidden_layers=2, num_attention_heads=2, **sizes)
        model = transformers.Wav2Vec2ForCTC(config)
    model.save_pretrained(folder)
    return model.eval()


def test_whisper_gives_what_transformers_gives_for_thirty_seconds():
    model, sound = save_small("whisper", "m"), np.random.default_rng(0).normal(0, 0.1, 480000)
    sound[100000:] = 0
    encoder = pretrained.build(pretrained.read_architecture("m"), len(sound)).eval()
    encoder.load_published("m")
    features = transformers.WhisperFeatureExtractor()(
        sound, sampling_rate=16000, return_tensors="pt"
    )
    expected = model.model.encoder(features.input_features).last_hidden_state
    torch.testing.assert_close(
        encoder.sequence(torch.tensor(sound)[None].float()), expected, atol=1e-3, rtol=0
    )


@pytest.mark.slow
@pytest.mark.parametrize(("family", "frozen"), [("whisper", True), ("wav2vec2", False)])
def test_a_pretrained_encoder_trains_resumes_and_works_without_its_source(
    tiny, tones, family, frozen
):
    model, settings = save_small(family, "m"), tiny | {"encoder": "m", "frozen": frozen}
    assert_resumes_exactly("audio.classify", **settings)
    assert_passes_check("audio.classify", **settings)
    samestep.train("audio.classify", **settings, run="run", stop_after=3)
    shutil.rmtree("m")
    task = samestep.train("run").task
    source = model.model.encoder if family == "whisper" else model.wav2vec2
    key = "conv1.weight" if family == "whisper" else "feature_projection.projection.weight"
    moved = (task.encoder.net.state_dict()[key] - source.state_dict()[key]).abs().max()
    assert moved == 0 if frozen else 0 < moved < 6 * 1e-3 * 0.03 * 1.1

    soundfile.write("a.wav", tone(1000), 16000)
    logits = samestep.predict("run", "a.wav")["logits"]
    samestep.export("run", "a.onnx")
    (exported,) = onnxruntime.InferenceSession("a.onnx").run(
        None, {"waveform": soundfile.read("a.wav", dtype="float32")[0][None]}
    )
    assert exported == pytest.approx(logits.numpy(), abs=0.02)
    samestep.export("run", "a.safetensors")
    imported = samestep.import_run("audio.classify", "a.safetensors", out="imported")
    assert torch.equal(samestep.predict(imported, "a.wav")["logits"], logits)
    longer = samestep.train("audio.classify", **tiny, init_from="run", window=1.5, frozen=True).task
    assert torch.equal(longer.encoder.net.state_dict()[key], task.encoder.net.state_dict()[key])


def test_an_encoder_that_cannot_be_had_names_the_way_out(tiny, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"encoder=cnm could not be loaded.*Give cnn or"):
        samestep.train("audio.classify", **tiny, encoder="cnm")
    transformers.BertConfig().save_pretrained("text")
    with pytest.raises(InputError, match="it is a bert model"):
        samestep.train("audio.classify", **tiny, encoder="text")
