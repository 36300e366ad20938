import io
import json
import struct
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
import wandb
from helpers import records, start, wait_until
from tasks import PLAIN
from tensorboard import plugin_util
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter
from wandb.proto.wandb_internal_pb2 import Record

import samestep
from samestep.run.folder import RunFolder
from samestep.run.trackers import Trackers


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    for name in ("STATS", "META", "MACHINE_INFO"):
        monkeypatch.setenv(f"WANDB_X_DISABLE_{name}", "true")
    yield
    wandb.teardown()


def track(after, until, loss, **log):
    """Log the steps of one start, all with the same loss."""
    Path("run").mkdir(exist_ok=True)
    trackers = Trackers(RunFolder(Path("run").absolute()), samestep.Config(log=log), after)
    for step in range(after + 1, until + 1):
        trackers.write({"step": step, "split": "train", "loss": loss, "grad_norm": None})
    trackers.write({"step": until, "split": "val", "accuracy": loss})
    trackers.close()


def scalars(name):
    events = EventAccumulator("run/tensorboard").Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


def wandb_records(path):
    """The records of an offline run: a LevelDB log, which cuts them at each block of 32 KiB."""
    data, at, pieces = path.read_bytes(), 7, b""
    while at < len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        if kind in (1, 4):  # A whole record, or its last piece
            yield Record.FromString(pieces)
            pieces = b""
        at += 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0


def wandb_row(record):
    return {
        item.key or ".".join(item.nested_key): json.loads(item.value_json)
        for item in record.history.item
    }


def test_tensorboard_shows_each_step_once_after_a_crash():
    track(0, 4, loss=1, tensorboard=True)
    track(2, 5, loss=2, tensorboard=True)
    assert scalars("train/loss") == [(1, 1), (2, 1), (3, 2), (4, 2), (5, 2)]
    assert scalars("val/accuracy") == [(5, 2)]


def test_wandb_continues_the_same_run_and_keeps_steps_that_go_backwards():
    track(0, 12, loss=1, wandb="birds")
    (first,) = Path("run/wandb").glob("offline-*/*.wandb")
    before = list(wandb_records(first))
    first.unlink()
    track(10, 13, loss=2, wandb="birds")
    (second,) = Path("run/wandb").glob("offline-*/*.wandb")
    after = list(wandb_records(second))

    old, new = (next(r.run for r in records if r.HasField("run")) for records in (before, after))
    assert (new.run_id, new.project) == (old.run_id, "birds")
    assert any(r.metric.glob_name == "*" and r.metric.step_metric == "step" for r in after)
    rows = [wandb_row(record) for record in after]
    assert [row["step"] for row in rows if row.get("train/loss") == 2] == [11, 12, 13]
    # W&B's own counter, by which it drops rows, is never set to ours.
    assert [row["_step"] for row in rows if row] == [0, 1, 2, 3]


def last_wandb_records():
    return list(wandb_records(max(Path("run/wandb").glob("offline-*/*.wandb"))))


def exit_codes(records):
    return [record.exit.exit_code for record in records if record.HasField("exit")]


@pytest.fixture
def samples(make_samples, caplog):
    """Gives a tracker the same files at steps 0 and 5, then a loss, and returns their folder."""

    def send(**log):
        files = {"bad.png": b"?", "digit.PNG": (8, 4), "digit.txt": "<b>é</b>\n# *a*".encode()}
        files |= {f"tones/{kind}.wav": kind for kind in ("PCM_16", "FLOAT", "DOUBLE")}
        folder = make_samples("run", 0, files | {"film.mp4": b""})
        with Trackers(RunFolder(Path("run").absolute()), samestep.Config(log=log), 0) as trackers:
            for step in (0, 5):
                trackers.write_samples(step, folder)
            trackers.write({"step": 6, "split": "train", "loss": 1})
        (warning,) = (r.message for r in caplog.records if r.name.startswith("samestep"))
        assert "bad: damaged" in warning
        return folder

    return send


def assert_same_sound(wav, path):
    (found, rate), (expected, _) = soundfile.read(io.BytesIO(wav)), soundfile.read(path)
    assert rate == 8000
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_samples_reach_tensorboard_although_one_is_damaged(samples):
    folder = samples(tensorboard=True)
    events = EventAccumulator("run/tensorboard").Reload()
    picture = (folder / "digit.PNG").read_bytes()
    assert [
        (event.step, event.width, event.height, event.encoded_image_string)
        for event in events.Images("samples/digit.PNG")
    ] == [(0, 8, 4, picture), (5, 8, 4, picture)]
    for path in (folder / "tones").iterdir():
        _, event = events.Audio(f"samples/tones/{path.stem}")
        assert_same_sound(event.encoded_audio_string, path)
    _, event = events.Tensors("samples/digit.txt")
    shown = plugin_util.markdown_to_safe_html(event.tensor_proto.string_val[0])
    assert shown == "<pre><code>&lt;b&gt;é&lt;/b&gt;\n# *a*\n</code></pre>"
    assert scalars("train/loss") == [(6, 1)]


def test_samples_reach_wandb_although_one_is_damaged(samples):
    folder = samples(wandb=True)
    rows = [wandb_row(record) for record in last_wandb_records()]
    (files,) = Path("run/wandb").glob("offline-*/files")

    def stored(name, kind):
        found = [row for row in rows if row.get(f"samples/{name}._type") == kind]
        assert [row["step"] for row in found] == [0, 5]
        return (files / found[1][f"samples/{name}.path"]).read_bytes()

    assert stored("digit.PNG", "image-file") == (folder / "digit.PNG").read_bytes()
    for path in (folder / "tones").iterdir():
        assert_same_sound(stored(f"tones/{path.stem}", "audio-file"), path)
    assert "&lt;b&gt;é&lt;/b&gt;\n# *a*</pre>" in stored("digit.txt", "html-file").decode()
    assert [row["step"] for row in rows if "train/loss" in row] == [6]


def test_wandb_is_told_that_a_run_failed(toy):
    toy(RAISE=[3])
    with pytest.raises(KeyError):
        samestep.train(PLAIN, "log.wandb=true", run="run")
    assert exit_codes(last_wandb_records()) == [1]


@pytest.mark.slow
def test_wandb_is_told_of_a_good_end_although_sigterm_ends_its_service(toy):
    Path("slow").touch()
    toy(SLOW={"from": 0, "while": "slow"})
    job = start("train", PLAIN, "log.wandb=true", "run=run", "steps=5000", "workers=0")
    wait_until(lambda: len(records("run")) > 6, job)
    trainer = psutil.Process(job.pid)
    for process in (*trainer.children(recursive=True), trainer):
        process.terminate()
    assert job.wait() == 75 and "Error" not in job.output(), job.output()
    last = last_wandb_records()
    assert exit_codes(last) == [0]
    run_ids = {record.run.run_id for record in last if record.HasField("run")}
    assert run_ids == {Path("run/wandb/id.txt").read_text()}


def test_a_tracker_that_cannot_start_leaves_the_other_working(caplog):
    Path("run").mkdir()
    Path("run/wandb").write_text("a file in the way")
    track(0, 1, loss=1, tensorboard=True, wandb=True)
    assert scalars("train/loss") == [(1, 1)]
    assert "log.wandb failed" in caplog.text


@pytest.mark.parametrize("method", ["add_scalar", "close"])
def test_a_tracker_that_fails_later_warns_once(monkeypatch, caplog, method):
    def fail(*_):
        raise OSError("disk full")

    monkeypatch.setattr(SummaryWriter, method, fail)
    track(0, 3, loss=1, tensorboard=True)
    assert caplog.text.count("disk full") == 1


@pytest.mark.parametrize("name", ["tensorboard", "wandb"])
def test_a_missing_library_is_named_with_its_extra(monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    track(0, 1, loss=1)
    with pytest.raises(samestep.InputError, match=rf"\[{name}\]"):
        track(0, 1, loss=1, **{name: True})


def test_wandb_gets_histograms_at_their_steps():
    samestep.train(PLAIN, "log.wandb=true", "log.histograms=2", run="run", steps=4)
    rows = [wandb_row(record) for record in last_wandb_records()]
    found = [row for row in rows if row.get("weights/net.0.weight._type") == "histogram"]
    assert [row["step"] for row in found] == [2, 4]
    assert sum(found[0]["gradients/net.0.weight.values"]) == 6 * 16
