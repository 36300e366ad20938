import csv
import tracemalloc
import wave
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from helpers import assert_passes_check, assert_resumes_exactly, assert_trains_on_two_processes

import samestep
from samestep import InputError
from samestep.data import Files, write_csv
from samestep.recipes.audio import decoding, joins, views
from samestep.recipes.audio.tracks import DecodedTracks, Sliding

HERTZ = {"=low": 400, "high": 2500}


def record(path, seed, seconds=20, every=2.0):
    """Tones of 0.3 to 0.6 s in hiss. Returns their start, end and label."""
    rng = np.random.default_rng(seed)
    sound, events = rng.normal(0, 0.01, int(seconds * 8000)), []
    for start in np.arange(0.5, seconds - 2, every) + rng.uniform(0, 0.8):
        label, t = rng.choice(list(HERTZ)), np.arange(int(rng.uniform(0.3, 0.6) * 8000)) / 8000
        sound[int(start * 8000) :][: len(t)] += 0.2 * np.sin(2 * np.pi * HERTZ[label] * t)
        events.append((start, start + t[-1], label))
    soundfile.write(path, sound, 8000)
    return events


def read(path, **options):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, **options))


@pytest.fixture(scope="module")
def marked(tiny, tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("nights"), []
    for n, split in enumerate(["train", "train", "val"]):
        rows += [[f"{n}.wav", *event, split, n] for event in record(folder / f"{n}.wav", n)]
    write_csv(folder / "events.csv", ["path", "start", "end", "label", "split", "group"], rows)
    return tiny | {"data": folder / "events.csv"}


@pytest.fixture(scope="module")
def detector(marked, tmp_path_factory):
    settings = marked | {"steps": 150, "optimizer": {"lr": 5e-3}, "dropout": 0}
    return samestep.train("audio.classify", **settings, run=tmp_path_factory.mktemp("detector"))


@pytest.mark.slow
def test_a_timeline_has_the_events_of_a_new_recording_and_a_raven_table(detector):
    assert detector.metrics["event_f1"] == 1 and detector.metrics["onset_error"] < 0.1
    true = record("new.flac", 9, seconds=50, every=1.5)
    record("quiet.wav", 10, seconds=2)
    samestep.predict(detector.run, ["new.flac", "quiet.wav"], out="events.csv", timeline=True)
    assert Path("events.csv").read_text().startswith("path,start,end,label,score\n")
    found = read("events.csv")
    assert [row["label"].lstrip("'") for row in found] == [label for *_, label in true]
    times = np.array([[float(row["start"]), float(row["end"])] for row in found])
    assert times == pytest.approx(np.array([event[:2] for event in true]), abs=0.15)
    raven = read("events-timelines/new.Table.1.selections.txt", delimiter="\t")
    assert [row["Begin Time (s)"] for row in raven] == [row["start"] for row in found]
    assert [int(row["Selection"]) for row in raven] == list(range(1, len(true) + 1))
    assert {row["Annotation"] for row in raven} == {"'=low", "high"}
    assert {(row["View"], float(row["High Freq (Hz)"])) for row in raven} == {
        ("Spectrogram 1", 7800)
    }
    assert {path.name for path in Path("events-timelines").glob("*.png")} == {
        "new.png",
        "quiet.png",
    }

    samestep.predict(detector.run, ["new.flac", "quiet.wav"], out="files.csv")
    assert [row["label"] for row in read("files.csv")] == ["'=low; high", ""]


@pytest.mark.slow
def test_workers_and_the_cache_give_the_same_events_and_a_broken_file_is_named(detector, marked):
    Path("broken.wav").write_text("no sound")
    inputs = ["broken.wav", marked["data"].with_name("2.wav")]
    with pytest.raises(InputError, match=r"(?s)1 input.*rest are written.*broken.wav"):
        samestep.predict(
            detector.run, inputs, out="2.csv", timeline=True, workers=2, evaluate={"batch_size": 1}
        )
    assert read("2.csv") == read(detector.run / "predictions/val.csv") != []


@pytest.mark.slow
def test_misses_can_be_heard_and_the_report_counts_events(detector):
    scores = samestep.evaluate(detector.run, threshold=1 - 1e-9)
    mistakes = read(detector.run / "pictures/mistakes.csv")
    assert scores["event_recall"] == 0 and len(mistakes) == 9
    with wave.open(str(detector.run / "pictures" / mistakes[0]["shown"])) as file:
        sound = np.frombuffer(file.readframes(10**6), np.int16)
    heard = np.fft.rfftfreq(len(sound), 1 / 16000)[abs(np.fft.rfft(sound)).argmax()]
    assert heard == pytest.approx(HERTZ[mistakes[0]["true_label"].lstrip("'")], abs=5)
    page = (detector.run / "report.html").read_text()
    assert (
        "Validation · 9 events in 0.3 minutes · step 150 · threshold=" in page
        and page.count("<audio") == 9
    )


@pytest.mark.slow
def test_the_exported_network_answers_for_each_step(detector):
    samestep.export(detector.run, "detector.onnx")
    sound = np.random.default_rng(0).normal(0, 0.01, (1, 15360)).astype(np.float32)
    sound[0, 6400:11520] += 0.2 * np.sin(2 * np.pi * 2500 * np.arange(5120) / 16000)
    (logits,) = onnxruntime.InferenceSession("detector.onnx").run(None, {"waveform": sound})
    assert logits.shape == (1, 12, 2) and (logits[0, 5:9, 1] > 0).all()
    assert (logits[0, :4] < 0).all()


@pytest.mark.slow
def test_training_on_events_resumes_exactly_and_can_be_captured(marked):
    assert_resumes_exactly("audio.classify", **marked)
    assert_passes_check("audio.classify", **marked)
    assert_trains_on_two_processes("audio.classify", **marked)


@pytest.mark.slow
def test_events_are_cross_validated(marked, command):
    words = f"data={marked['data']} preset=demo steps=2 folds=group workers=0 run=folds".split()
    status, table, _ = command("audio.classify", "cross-validate", *words)
    scores = {row["score"]: row for row in read("folds/scores.csv")}
    assert status == 0 and "fold 2" in table
    # None of the 27 events is found yet.
    assert float(scores["event_recall"]["pooled"]) == 0 < float(scores["event_recall"]["high"])


def test_a_classifier_of_clips_slides_too_with_a_warning(tiny, caplog):
    run = samestep.train("audio.classify", **tiny).run
    record("new.wav", 0, seconds=5)
    samestep.predict(run, "new.wav", out="events.csv", timeline=True, threshold=0.01)
    assert "background too" in caplog.text
    assert {(row["start"], row["end"]) for row in read("events.csv")} == {("0.0000", "5.0000")}


def test_targets_move_with_their_spectrogram():
    targets = torch.zeros(1, 12, 1).index_fill(1, torch.tensor([4, 5]), 1)
    spectrogram = torch.zeros(1, 1, 97).index_fill(2, torch.arange(32, 48), 1)
    x = torch.linspace(-1, 1, 97)[None] * 0.7 + 0.2
    moved = views.resample(spectrogram, x, torch.zeros(1, 1))[0, 0, :96].view(12, 8).mean(1)
    assert views.follow(targets, x)[0, :, 0] == pytest.approx(moved, abs=0.13)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.mp3", "joined.ogg"])
def test_a_stream_gives_the_samples_of_the_whole_file_in_any_order(name, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_VALUES", 3000)
    monkeypatch.setattr(joins, "_BYTES_AT_ONCE", 101)
    rng = np.random.default_rng(0)
    subtype, level = ("FLOAT", 2) if name == "a.wav" else (None, 0.1)
    soundfile.write(name, rng.normal(0, level, (22050, 2)), 22050, subtype)
    Path(name).write_bytes(Path(name).read_bytes() * (1 + name.startswith("joined")))
    whole = decoding.read_audio(Path(name))
    assert len(whole) == pytest.approx(16000 * (1 + name.startswith("joined")), abs=1200)
    stream = decoding.Stream(Path(name), 16000, decoding.survey(Path(name), 16000))
    for start, length in rng.integers(0, [len(whole) + 500, 5000], (40, 2)):
        assert np.array_equal(stream.read(start, start + length), whole[start : start + length])


@pytest.mark.slow
def test_memory_does_not_grow_with_a_recording_and_no_length_is_refused(monkeypatch):
    monkeypatch.setattr(decoding, "LONGEST_HOURS", 0.01)
    peaks = []
    for minutes in (2, 20):
        soundfile.write(f"{minutes}.wav", np.zeros(minutes * 60 * 16000, np.int16), 16000)
        tracemalloc.start()
        tracks = DecodedTracks(Files("", [f"{minutes}.wav"]), Sliding(16000, 15360, 1280, 12))
        ends = [tracks.piece(0, n)["steps"][-1, 1] for n in range(tracks.count_pieces(0))]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert ends[-1] == 60 * minutes
    assert peaks[1] < 1.2 * peaks[0]
