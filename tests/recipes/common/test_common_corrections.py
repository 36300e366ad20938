"""Runs and cache entries from a time when some files were read wrongly."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

import samestep
from samestep.recipes.audio import data as audio_data
from samestep.recipes.audio import decoding
from samestep.recipes.common.media import images
from samestep.recipes.hand.demo import write_hands

AUDIO = {"preset": "small", "channels": 2, "width": 8, "projector_width": 8, "batch_size": 4}
SHORT = {"steps": 3, "workers": 0, "evaluate": {"every": None}}


@pytest.fixture
def started_without_joining(monkeypatch):
    """Starts a run as samestep 0.1 did, which read the first stream of a chained Ogg file."""

    def start(chained):
        Path("sounds").mkdir()
        for number in range(4):
            soundfile.write(f"sounds/{number}.ogg", np.sin(np.arange(8000) * number / 9), 16_000)
        if chained:
            Path("sounds/0.ogg").write_bytes(
                b"".join(Path(f"sounds/{n}.ogg").read_bytes() for n in (1, 2))
            )
        with monkeypatch.context() as patch:
            patch.setattr(decoding, "joined_parts", lambda path: [])
            patch.setattr(audio_data, "_joined", lambda files: files[:0])
            samestep.train("audio", data="sounds", run="old", stop_after=1, **AUDIO, **SHORT)

    return start


def test_a_run_that_read_a_file_wrongly_is_refused_and_a_new_one_reads_it_anew(
    started_without_joining,
):
    started_without_joining(chained=True)
    with pytest.raises(samestep.InputError, match=r"0\.1, since which\n +joined .*: 0\.ogg\n"):
        samestep.train("old")
    samestep.train("audio", data="sounds", run="new", stop_after=1, **AUDIO, **SHORT)
    sounds = samestep.train("new").task.open_split("train").sounds
    assert [len(sounds[index]) for index in range(4)] == [16_000, 8000, 8000, 8000]


def test_a_run_that_read_its_files_rightly_goes_on_from_its_cache(
    started_without_joining, monkeypatch
):
    started_without_joining(chained=False)
    monkeypatch.setattr(audio_data, "read_audio", lambda *_, **__: pytest.fail("decoded"))
    assert samestep.train("old").status == "finished"


@pytest.mark.slow
def test_a_run_says_when_a_photo_that_it_replaced_can_be_read(monkeypatch, capfd):
    write_hands(Path("hands"), training=4, evaluation=1)
    with Image.open(photo := "hands/training/rgb/00000002.jpg") as image:
        image.save("marked.jpg", comment="odd")
    shutil.move("marked.jpg", photo)
    with monkeypatch.context() as patch:
        patch.setattr(images, "_upright", lambda i: abs("72") if "comment" in i.info else i)
        settings = {"preset": "demo", "batch_size": 4, "vertices": 0, **SHORT}
        samestep.train("hand", data="hands", run="old", stop_after=1, **settings)
    capfd.readouterr()
    assert samestep.train("old").status == "finished"
    said = " ".join(capfd.readouterr().err.split())
    assert "can be read now" in said and "00000002.jpg" in said
