"""Complete trainings, against the scores that the manual promises."""

import signal
from contextlib import chdir

import numpy as np
import psutil
import pytest
import soundfile
from helpers import (
    assert_same_run,
    cli,
    measured,
    records,
    saved_steps,
    scores_after,
    start,
    summary,
    wait_until,
)

import samestep
from samestep.data import read_table, write_csv

pytestmark = [pytest.mark.full, pytest.mark.cold, pytest.mark.timeout(3600)]

CLASSIFY = ["train", "audio.classify"]


@pytest.fixture(scope="module")
def small(real_data):
    return ["train", "audio", f"data={real_data / 'audio'}", "preset=small", "log.every=1"]


@pytest.fixture(scope="module")
def undisturbed(small, tmp_path_factory):
    with chdir(folder := tmp_path_factory.mktemp("undisturbed")):
        scores_after(*small)
    return folder / "run"


def test_the_small_preset_beats_a_random_encoder_on_spoken_digits(undisturbed):
    val = summary(undisturbed)["val"]
    memory_mb = max(record["memory_mb"] for record in records(undisturbed))
    assert val["knn_accuracy"] >= max(0.92, val["random_knn_accuracy"] + 0.05)
    assert memory_mb < 2000


@pytest.mark.parametrize(
    ("settings", "target"), [("", 0.96), ("preset=small", 0.96), ("preset=small frozen=true", 0.9)]
)
def test_a_classifier_from_that_run_knows_the_digits(undisturbed, real_data, settings, target):
    data = real_data / "audio"
    scores = scores_after(*CLASSIFY, f"data={data}", f"init_from={undisturbed}", *settings.split())
    print("  unseen speaker:", samestep.evaluate("run", data=data / "unseen-speaker"))
    assert scores["accuracy"] >= target


def test_that_run_killed_again_and_again_ends_the_same(small, undisturbed, tmp_path):
    run, end = tmp_path / "killed", summary(undisturbed)["step"]
    resumed_at = [0]
    # Half way is a validation step. Saves every 37 steps fall in the middle of epochs.
    for workers, step in ((2, end // 6), (0, end // 2), (3, end * 5 // 6)):
        process = start(*small, f"run={run}", f"workers={workers}", "checkpoint.every=37")
        wait_until(lambda step=step: len(records(run)) >= step, process, seconds=1800)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGKILL)
        assert process.wait() == -signal.SIGKILL
        psutil.wait_procs(children, timeout=15)
        resumed_at.append(saved_steps(run)[-1])
        assert step - 2 * 37 < resumed_at[-1] < end

    done = cli(*small, f"run={run}", "workers=1")
    assert done.returncode == 0, done.stderr
    assert [launch["step"] for launch in summary(run)["starts"]] == resumed_at
    print("resumed at", resumed_at)
    assert_same_run(run, undisturbed)


def test_the_demo_beats_a_random_encoder_and_says_what_to_try_next():
    done = measured("demo", "run=demo")
    val = summary("demo")["val"]
    print(val)
    assert val["knn_accuracy"] >= val["random_knn_accuracy"] + 0.15
    assert "samestep train audio data=" in done.output


def spoken(folder):
    return [(path.parent.name, soundfile.read(path)[0]) for path in sorted(folder.glob("*/*.flac"))]


def splice(clips, name, rng):
    """Recordings of 30 clips each, 0.3 to 3 s apart, in hiss. Returns a row for each clip."""
    rows = []
    for number, chosen in enumerate(rng.permutation(len(clips)).reshape(-1, 30)):
        sound = np.zeros(0)
        for label, clip in (clips[index] for index in chosen):
            sound = np.r_[sound, np.zeros(int(rng.uniform(0.3, 3) * 8000)), clip]
            rows.append(
                [f"{name}-{number}.wav", (len(sound) - len(clip)) / 8000, len(sound) / 8000, label]
            )
        sound = np.pad(sound, (0, 8000))
        soundfile.write(
            rows[-1][0], rng.normal(sound, 10 ** rng.uniform(-3.2, -2.5)).clip(-1, 1), 8000
        )
    return rows


def test_the_timeline_finds_digits_in_new_recordings_and_few_in_an_hour_of_noise(real_data):
    rng = np.random.default_rng(0)
    known, new = (
        splice(spoken(real_data / "audio" / name), name, rng) for name in ("train", "val")
    )
    write_csv("events.csv", ["path", "start", "end", "label"], known)
    scores_after(*CLASSIFY, "data=events.csv", "preset=small")
    samestep.predict("run", {row[0] for row in new}, out="new.csv", timeline=True)
    found = read_table("new.csv")
    middles = (found.numbers("start") + found.numbers("end")) / 2
    events = list(zip(found["path"], middles, found["label"], strict=True))
    hits = sum(
        any((p, c) == (path, label) and first <= middle <= last for p, middle, c in events)
        for path, first, last, label in new
    )
    print(f"  F1 {(f1 := 2 * hits / (len(events) + len(new))):.3f}")
    assert f1 >= 0.9
    for hours in (1, 5):
        with soundfile.SoundFile(f"{hours}h.wav", "w", 8000, 1) as file:
            for _ in range(hours):
                file.write(rng.normal(0, 0.002, 3600 * 8000))
        done = measured("predict", "run", file.name, "--out", "hiss.csv", "timeline=true")
        print(f"  {(alarms := len(read_table('hiss.csv')))} events")
        assert alarms <= 5 * hours and done.gigabytes < 1.5


def test_two_overlaid_digits_are_both_named(real_data):
    rng, rows = np.random.default_rng(0), []
    for split in ("train", "val"):
        clips = spoken(real_data / "audio" / split)
        for number, first in enumerate(clips):
            others = [clip for clip in clips if clip[0] != first[0]]
            pair, sound = (first, others[rng.integers(len(others))]), np.zeros(20000)
            for _, clip in pair:
                sound[: len(clip)] += 0.4 * clip / abs(clip).max()
            soundfile.write(f"{split}-{number}.wav", np.trim_zeros(sound, "b"), 8000)
            rows.append([f"{split}-{number}.wav", f"{pair[0][0]};{pair[1][0]}", split])
    write_csv("pairs.csv", ["path", "label", "split"], rows)
    scores = scores_after(*CLASSIFY, "data=pairs.csv", "preset=small", "multilabel=true")
    assert scores["mean_average_precision"] >= 0.9


@pytest.mark.parametrize("settings", ["frozen=true", "steps=100 evaluate.every=null"])
def test_whisper_knows_the_digits_of_an_unseen_speaker(real_data, settings):
    data = real_data / "audio"
    scores_after(*CLASSIFY, f"data={data}", "encoder=openai/whisper-tiny", *settings.split())
    unseen = samestep.evaluate("run", data=data / "unseen-speaker")
    print("  unseen speaker:", unseen)
    assert unseen["accuracy"] >= 0.93
