import json
import os
import re
import resource
import shutil
import tempfile
import threading
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, cli, last_state, records, saved_steps, summary
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tasks import PLAIN, Busy, Plain
from torch import nn
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

import samestep
from samestep.run import saving

EVERY = {"checkpoint": {"every": 3}}


def flip_a_bit(path, place=-5):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda step: os.truncate(step / "model.safetensors", 100),
    "flipped bit": lambda step: flip_a_bit(step / "optimizer.safetensors"),
    "missing file": lambda step: (step / "optimizer.safetensors").unlink(),
    "missing manifest": lambda step: (step / "manifest.json").unlink(),
    "empty manifest": lambda step: (step / "manifest.json").write_text(""),
    "edited manifest": lambda step: (step / "manifest.json").write_text(
        (step / "manifest.json").read_text().replace('"skipped_steps": 0', '"skipped_steps": 1')
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_named_and_set_aside(damage, capsys):
    samestep.train(Busy, run="straight")
    samestep.train(Busy, run="a", stop_after=6, **EVERY)
    DAMAGE[damage](Path("a/checkpoints/step-00000006"))
    samestep.train(Busy, run="a", **EVERY)
    assert "step-00000006 is damaged" in capsys.readouterr().err
    assert Path("a/checkpoints/damaged-step-00000006").is_dir()
    assert summary("a")["starts"][-1]["step"] == 3
    assert_same_run("straight", "a")


def test_with_no_sound_checkpoint_the_run_never_starts_again_in_silence():
    samestep.train(Plain, run="a", stop_after=6, **EVERY)
    for step in Path("a/checkpoints").iterdir():
        DAMAGE["flipped bit"](step)
    for _ in range(2):
        with pytest.raises(samestep.InputError, match=r"optimizer.safetensors.*--fresh"):
            samestep.train(Plain, run="a")
    shutil.rmtree("a/checkpoints")
    with pytest.raises(samestep.InputError, match="checkpoints are gone"):
        samestep.train(Plain, run="a")
    assert len(records("a")) == 6


@pytest.mark.parametrize(
    ("name", "value"), [("precision", "fp[32"), ("workers", "0"), ("hardware", "x"), ("threads", 0)]
)
def test_a_damaged_choice_in_the_record_is_named(name, value):
    path = samestep.train(Plain, stop_after=1).run / "run.json"
    record = json.loads(path.read_text())
    record["choices"][name] = value
    path.write_text(json.dumps(record))
    with pytest.raises(samestep.InputError, match=rf"run\.json is damaged \(choices\.{name}"):
        samestep.train(Plain)


@pytest.mark.slow
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(
        [
            "run.json",
            "summary.json",
            "config.yaml",
            "metrics.jsonl",
            "checkpoints/step-00000002/manifest.json",
        ]
    ),
    st.floats(0, 1),
    st.sampled_from([b"", b"\0\0\0", b"[", b'"', b"null", b"\xff", b"-", b"1e999", b"}"]),
    st.integers(0, 2000),
)
def test_damage_to_any_small_file_gives_a_clear_error_or_a_run(name, where, junk, length):
    if not Path("sound").exists():
        samestep.train(PLAIN, run="sound", steps=3, stop_after=2)
    shutil.rmtree("copy", ignore_errors=True)
    path = shutil.copytree("sound", Path("copy")) / name
    data, place = path.read_bytes(), int(where * path.stat().st_size)
    path.write_bytes(data[:place] + junk + data[place + length % 7 ** (length % 5) :])
    try:
        assert samestep.train("copy").status == "finished"
    except samestep.InputError as error:
        # An error in config.yaml may name the setting instead.
        assert "copy" in str(error) or name == "config.yaml"


@pytest.mark.parametrize(("name", "key"), [("run.json", "workers"), ("summary.json", "setup")])
def test_a_number_that_is_not_finite_is_damage(name, key):
    path = samestep.train(PLAIN, run="a", steps=3, stop_after=2).run / name
    path.write_text(re.sub(rf'"{key}": [\d.]+', f'"{key}": 1e999', path.read_text()))
    with pytest.raises(samestep.InputError, match=f"{name} is damaged .a number is not finite"):
        samestep.train("a")


@pytest.mark.slow
def test_a_failed_write_names_the_path_and_keeps_the_last_checkpoint():
    def small_files_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    samestep.train(PLAIN, run="straight", width=4000)
    samestep.train(PLAIN, run="a", width=4000, stop_after=3)
    failed = cli(
        "train", "a", "checkpoint.every=3", "checkpoint.keep=1", preexec_fn=small_files_only
    )
    assert failed.returncode == 1 and "Traceback" not in failed.stderr
    assert "step-00000006" in failed.stderr and "File too large" in failed.stderr
    assert os.listdir("a/checkpoints") == ["step-00000003"] and summary("a")["status"] == "failed"
    samestep.train("a")
    assert_same_run("straight", "a")


def test_the_temporary_folder_may_be_on_another_mount(monkeypatch):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == os.stat(".").st_dev:
        pytest.skip("needs a second file system at /dev/shm")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    monkeypatch.setattr(tempfile, "tempdir", None)
    assert saved_steps(samestep.train(Plain, **EVERY).run) == [9, 12]


def test_training_goes_on_while_a_checkpoint_is_written(monkeypatch):
    moved_on, write = threading.Event(), saving.write_tensors

    class Watched(Plain):
        def after_step(self, output):
            if self.step == 5:
                moved_on.set()

    def slow_disk(*arguments):
        assert moved_on.wait(60)
        write(*arguments)

    expected = last_state(samestep.train(Plain, stop_after=3).run, "model")
    monkeypatch.setattr(saving, "write_tensors", slow_disk)
    run = samestep.train(Watched, checkpoint={"every": 3, "keep": 9}).run
    torch.testing.assert_close(samestep.load(run, 3).state_dict(), expected, rtol=0, atol=0)


def test_keep_every_keeps_its_multiples():
    run = samestep.train(Plain, checkpoint={"every": 1, "keep": 1, "keep_every": 5}).run
    assert saved_steps(run) == [5, 10, 12]


def test_the_clock_can_ask_for_checkpoints():
    run = samestep.train(Plain, checkpoint={"every": "0.00001s", "keep": 99}).run
    assert saved_steps(run) == list(range(1, 13))


def test_tied_weights_and_extra_state_are_stored_without_pickle():
    class Tied(Plain):
        notes = None

        def layers(self, width):
            net = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 5), nn.Linear(5, 5))
            net[2].weight = net[1].weight
            return net

        def after_step(self, output):
            self.notes = {
                "sum": (self.notes or {"sum": 0.0})["sum"] + 1,
                3: (float("inf"), output[0]),
            }

        def get_extra_state(self):
            return self.notes

        def set_extra_state(self, state):
            self.notes = state

    samestep.train(Tied, run="a", stop_after=5)
    samestep.train(Tied, run="a")
    task = samestep.load("a")
    assert task.net[2].weight is task.net[1].weight
    assert (task.notes["sum"], task.notes[3][0]) == (12, float("inf"))
    assert {path.suffix for path in Path("a/checkpoints").glob("*/*")} == {".safetensors", ".json"}


def test_a_newer_format_is_refused_by_name():
    samestep.train(Plain, run="a", stop_after=3)
    for name in ("checkpoints/step-00000003/manifest.json", "run.json"):
        path = Path("a", name)
        path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
        with pytest.raises(samestep.InputError, match=r"format 3.*Upgrade"):
            samestep.train(Plain, run="a")
    assert saved_steps("a") == [3]


def test_init_from_takes_a_run_a_checkpoint_safetensors_or_a_pytorch_file():
    weights = samestep.train(Plain, run="a").task.state_dict()
    torch.save(
        {"state_dict": {f"module._orig_mod.{k}": v for k, v in weights.items()}, "epoch": 3}, "a.pt"
    )
    sources = ["a", "a/checkpoints/step-00000012", samestep.export("a", "a.safetensors"), "a.pt"]
    for source in sources:
        result = samestep.train(Plain, "optimizer.lr=0", steps=1, init_from=source)
        torch.testing.assert_close(result.task.state_dict(), weights, rtol=0, atol=0)
    with pytest.raises(samestep.InputError, match="do not fit"):
        samestep.train(Plain, width=3, init_from="a")


def test_init_from_never_unpickles_objects():
    torch.save({"net": nn.Linear(2, 2)}, "whole.pt")
    Path("junk.pt").write_bytes(b"junk")
    for name in ("whole.pt", "junk.pt"):
        with pytest.raises(samestep.InputError, match="holds more than tensors"):
            samestep.train(Plain, init_from=name)


@pytest.mark.slow
def test_an_export_has_the_tasks_own_keys_or_those_of_one_module():
    task = samestep.train(Busy, run="a").task
    for module, expected in ((None, task), ("net", task.net), ("net.1", task.net[1])):
        exported = load_file(samestep.export("a", "out/a.safetensors", module=module))
        torch.testing.assert_close(exported, dict(expected.state_dict()), rtol=0, atol=0)
    with pytest.raises(samestep.InputError, match="Its modules: net"):
        samestep.export("a", "a.safetensors", module="encoder")


@pytest.mark.slow
def test_a_compiled_run_has_plain_keys_and_keeps_its_cache_in_the_folder(monkeypatch):
    # As it is in any script that has imported torchvision or timm.
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    eager = samestep.train(Plain, run="eager", steps=3)
    samestep.train(Plain, run="compiled", steps=3, compile=True)
    torch.testing.assert_close(
        last_state("compiled", "model"), dict(eager.task.state_dict()), rtol=0, atol=1e-4
    )
    assert any(Path("compiled/.cache").rglob("*.so"))
