import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st

from samestep import InputError
from samestep.recipes.audio import Classify, Pretrain, data


def build(task, **settings):
    config = task.Config(**task.presets["small"] | {"channels": 4, "width": 16} | settings)
    return task(task.resolve(config, None))


def sources(dataset):
    return [dataset.source(i) for i in range(len(dataset))]


def write_table(rows, header="path,label"):
    Path("labels.csv").write_text("\n".join([header, *(",".join(map(str, r)) for r in rows)]))
    return Path("labels.csv")


def test_a_short_sound_is_centred_with_the_odd_zero_on_the_right():
    assert data.cut_window(np.ones(15_197, np.int16), 0)[[0, 1, -3, -2]].tolist() == [0, 1, 1, 0]


@given(st.integers(1, 100_000) | st.sampled_from([15_200, 15_201, 30_400]))
def test_the_fewest_windows_cover_every_sample(length):
    windows = data.covering_windows(np.arange(1, length + 1))
    assert windows.shape == (-(-length // 15_200), 15_200)
    assert np.array_equal(np.setdiff1d(windows, [0]), np.arange(1, length + 1))


def test_a_very_long_recording_is_sampled_from_end_to_end(monkeypatch):
    monkeypatch.setattr(data, "MAX_WINDOWS", 3)
    windows = data.covering_windows(np.arange(100_000))
    assert windows[:, 0].tolist() == [0, 42_400, 84_800]


def test_training_windows_start_anywhere_in_a_recording():
    Path("ramps").mkdir()
    for name in "ab":
        soundfile.write(f"ramps/{name}.wav", np.arange(15_203, dtype=np.int16), 16_000)
    dataset = build(Pretrain, data="ramps").dataset("train")
    np.random.seed(0)
    assert {dataset[0]["waveform"][0].item() for _ in range(60)} == {0, 1, 2, 3}


def test_a_flat_folder_is_all_trained_on_with_a_batch_that_fits(tones):
    task = build(Pretrain, data=tones / "train" / "low")
    assert (len(task.dataset("train")), task.config.batch_size) == (8, 8)
    assert task.dataset("val") is None


def test_a_lowered_batch_holds_whole_mixup_groups(tones):
    table = write_table([[path] for path in sorted(tones.rglob("*.wav"))[:11]], "path")
    assert build(Pretrain, data=table, views="mixup").config.batch_size == 8


def test_both_tasks_hold_out_the_same_recordings_whatever_the_seed(tones):
    pretrain = build(Pretrain, data=tones / "train")
    classify = build(Classify, data=tones / "train", seed=5)
    train, val = sources(classify.dataset("train")), sources(classify.dataset("val"))
    assert (len(train), len(val), len({*train, *val})) == (18, 6, 24)
    assert sources(pretrain.dataset("train")) == train
    assert sources(pretrain.dataset("val")) == val + train


def test_unlabelled_rows_are_all_pre_trained_on_and_never_scored(tones):
    paths = sorted((tones / "train").rglob("*.wav"))
    table = write_table([(p, p.parent.name if int(p.stem) < 3 else "") for p in paths])
    task = build(Pretrain, data=table)
    assert len(task.dataset("train")) == 21
    assert sorted(sources(task.dataset("val"))) == [str(p) for p in paths if int(p.stem) < 3]
    assert len(build(Classify, data=table).dataset("train")) == 6


def test_named_columns_are_read_and_a_speaker_is_never_divided(tones):
    paths = sorted((tones / "train").rglob("*.wav"))
    rows = [(p.parent.name if p.parent.name != "low" else "", p, p.stem, "x") for p in paths]
    table = write_table(rows, "pitch,where,voice,label")
    task = build(Pretrain, data=table, label="pitch", path_column="where", group_column="voice")
    train, val = ({Path(p).stem for p in sources(task.open_split(s))} for s in ("train", "val"))
    assert (len(train), len(val), len(train | val)) == (6, 2, 8)


def test_an_unreadable_file_is_named_before_training_and_left_out(tones, caplog):
    folder = Path(shutil.copytree(tones / "train" / "low", "low"))
    (folder / "3.wav").write_bytes(b"RIFF")
    task = build(Pretrain, data=folder)
    assert "3.wav cannot be decoded" in caplog.text
    assert len(task.dataset("train")) == task.config.batch_size == 7


def test_the_statistics_standardise_the_training_data(tones):
    task = build(Pretrain, data=tones)
    task.initialize()
    windows = torch.stack([sample["waveform"] for sample in task.dataset("train")])
    values = task.features.standardise(task.features(windows))
    assert [values.mean(), values.std()] == pytest.approx([0, 1], abs=0.02)


@pytest.mark.parametrize(
    ("task", "folder", "settings", "message"),
    [
        (Classify, "train/low", {}, "two or more classes"),
        (Pretrain, "val/low", {"views": "mixup"}, "3 readable training .* at least 4"),
        (Pretrain, ".", {"batch_size": 1}, "batch_size=1 is too small"),
    ],
)
def test_data_that_cannot_train_is_refused_with_the_cause(tones, task, folder, settings, message):
    with pytest.raises(InputError, match=message):
        build(task, data=tones / folder, **settings)


def test_data_without_a_training_split_is_refused(tones):
    shutil.copytree(tones / "val", "only/val")
    with pytest.raises(InputError, match="no training recordings"):
        build(Pretrain, data="only")


def test_the_warm_up_is_ten_epochs_unless_the_run_is_short(tones):
    def warmup(**settings):
        config = Pretrain.Config(data=tones, width=16, batch_size=8, **settings)
        return Pretrain.resolve(config, None).schedule.warmup

    assert (warmup(epochs=100), warmup(epochs=99), warmup(steps=40)) == ("10ep", "10%", "10%")
    assert warmup(epochs=20, schedule={"warmup": "5ep"}) == "5ep"
