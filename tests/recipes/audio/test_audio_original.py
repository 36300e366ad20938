"""The original's options: a rate for biases, and whole clips."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from helpers import assert_resumes_exactly, records

import samestep
from samestep import InputError
from samestep.recipes.audio import Pretrain, data
from samestep.recipes.audio.decoding import read_audio


@pytest.mark.parametrize(
    ("settings", "rate"),
    [({}, 0.0048 / 2), ({"bias_lr": 0.01}, 0.01 / 2), ({"bias_lr": 0}, 0)],
)
def test_biases_have_a_rate_of_their_own_that_scales_with_the_batch(tiny, settings, rate):
    optimizer = {"name": "lars", "lr": 0.2, "reference_batch": 16}
    fixed = {"optimizer": optimizer, "schedule": {"name": "constant", "warmup": 0}, "steps": 1}
    record = records(samestep.train("audio", **tiny | fixed | settings).run)[0]
    assert (record["lr/decay"], record["lr/no_decay"]) == pytest.approx((0.1, rate))


def test_whole_clips_train_at_the_longest_length_and_are_embedded_in_one_piece(tiny, tones):
    assert_resumes_exactly("audio", **tiny | {"whole_clips": True, "views": "masks", "steps": 2})
    result = samestep.train("audio", **tiny | {"whole_clips": True, "steps": 1})
    task, training = result.task, result.task.dataset("train")
    assert task.config.window == 2.2
    for index in range(3):
        sound, waveform = read_audio(training.files[index]), training[index]["waveform"].numpy()
        assert np.array_equal(np.trim_zeros(waveform), np.trim_zeros(sound))

    soundfile.write("click.wav", np.ones(10), 16000)
    files = [*sorted((tones / "val/low").iterdir()), Path("click.wav")]
    found = samestep.predict(result.run, files)["embedding"]
    for file, embedding in zip(files[:3], found, strict=False):
        whole = task.features(torch.from_numpy(read_audio(file))[None])
        torch.testing.assert_close(embedding, task.encoder(task.features.standardise(whole))[0])
    assert found.isfinite().all()

    later = samestep.train("audio.classify", **tiny | {"steps": 1, "init_from": result.run})
    assert (later.task.config.whole_clips, later.task.config.window) == (True, 2.2)


def test_a_window_of_any_length_is_inherited(tiny):
    first = samestep.train("audio", **tiny | {"window": 0.2, "views": "masks", "steps": 1})
    later = samestep.train("audio.classify", **tiny | {"steps": 1, "init_from": first.run}).task
    assert later.dataset("val")[0]["windows"].shape == (3, 3200)
    assert later.inference_network().inputs["waveform"].shape == (2, 3200)


def test_recordings_too_long_to_take_whole_are_refused(tiny, monkeypatch):
    monkeypatch.setattr(data, "LONGEST_SECONDS", 2)
    with pytest.raises(InputError, match=r"wav lasts 2 s.*Give window="):
        samestep.train("audio", **tiny | {"whole_clips": True})
    with pytest.raises(InputError, match=r"long.wav is longer than 10 minutes.*whole_clips=false"):
        data.Framing(is_whole=True).windows(np.zeros(601 * 16000, np.int16), "long.wav")


def test_the_released_preset_keeps_its_windows_and_says_so(tones, caplog):
    def resolved(preset):
        return Pretrain.resolve(samestep.config("audio", data=tones, preset=preset), None)

    assert (resolved("published").window, "0.95 s" in caplog.text) == (2.2, False)
    assert (resolved("original").window, "0.95 s" in caplog.text) == (None, True)


def test_an_export_names_what_the_original_must_do_or_is_refused(tones, caplog):
    with pytest.raises(InputError, match="has no encoder=cnn"):
        Pretrain(Pretrain.Config(data=tones, width=4)).original_checkpoint({})
    task = Pretrain(Pretrain.Config(data=tones, encoder="efficientnet", projector_width=8))
    task.features.mean.fill_(-7.5)
    task.original_checkpoint({})
    assert all(text in caplog.text for text in ("less -7.5,", "0.95 s", "width to 8"))
