import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from helpers import assert_same_run, saved_steps, summary
from safetensors.torch import load_file
from tasks import Plain
from torch import nn

import samestep
from samestep.run.checkpoints import Checkpoint
from samestep.run.saving import Saver

FROZEN_BYTES = 1024 * 1024 * 4


class Probe(Plain):
    """A frozen matrix of 4 MiB, used under two names, between layers that train."""

    class Config(Plain.Config):
        thaw: int = 0
        freeze: int = 0
        drift_every: int = 0
        checkpoint = {"every": 3}

    def layers(self, width):
        wide = [nn.Linear(1024, 1024, bias=False) for _ in range(2)]
        wide[1].weight = wide[0].weight.requires_grad_(bool(self.config.freeze))
        return nn.Sequential(nn.Linear(6, 1024), *wide, nn.Tanh(), nn.Linear(1024, 5))

    def after_step(self, output):
        config, weight, step = self.config, self.net[1].weight, int(self.step)
        if step in (config.thaw, config.freeze):
            weight.requires_grad_(step == config.thaw)
        if config.drift_every and step % config.drift_every == 0:
            weight.data.mul_(0.99)


def size(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def formats(run):
    manifests = sorted(Path(run, "checkpoints").glob("step-*/manifest.json"))
    return [json.loads(path.read_text())["format"] for path in manifests]


def frozen_files(run):
    return sorted(Path(run, "checkpoints").glob("frozen-*/*"))


def assert_same_weights(first, second):
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=0)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def test_frozen_weights_are_written_once_for_all_checkpoints_and_starts():
    samestep.train(Probe, run="a", stop_after=3)
    written = {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in frozen_files("a")}
    task = samestep.train(Probe, run="a", checkpoint={"keep": 9}).task
    assert {p: (p.stat().st_ino, p.stat().st_mtime_ns) for p in frozen_files("a")} == written
    assert len({inode for inode, _ in written.values()}) == 2 and formats("a") == [2] * 4
    trained = sum(p.nbytes for p in task.parameters() if p.requires_grad)
    assert size("a/checkpoints") - 2 * FROZEN_BYTES < 4 * 3.2 * trained  # With Adam's moments.


def test_a_run_with_little_that_is_frozen_keeps_the_first_format():
    class Small(Plain):
        def layers(self, width):
            return nn.Sequential(nn.Linear(6, 9000).requires_grad_(False), nn.Linear(9000, 5))

    run = samestep.train(Small, steps=2).run
    assert os.listdir(run / "checkpoints") == ["step-00000002"] and formats(run) == [1]
    assert json.loads((run / "run.json").read_text())["format"] == 1


def test_weights_that_no_gradient_reaches_count_as_frozen_but_not_those_of_a_warm_up():
    class Detached(Probe):
        def forward(self, batch):
            return self.net[-1](self.net[:-1](batch["x"]).detach())

    settings = {"freeze": 99, "steps": 2, "schedule": {"warmup": 2}, "checkpoint": {"every": 1}}
    assert formats(samestep.train(Probe, **settings).run) == [1, 1]
    assert formats(samestep.train(Detached, **settings).run) == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize("damage", [flip_a_bit, Path.unlink, lambda path: os.truncate(path, 50)])
def test_no_single_file_of_the_checkpoints_costs_the_run(damage, monkeypatch):
    straight = samestep.train(Probe, run="straight", steps=7).task.state_dict()
    samestep.train(Probe, run="sound", steps=7, stop_after=6)
    monkeypatch.setenv("TOY_INIT", "5")
    files = list(Path("sound").glob("checkpoints/*/*"))
    assert len(files) == 8
    for file in files:
        shutil.rmtree("a", ignore_errors=True)
        damage(shutil.copytree("sound", Path("a")) / file.relative_to("sound"))
        samestep.load("a", "last")
        assert_same_weights(samestep.train(Probe, run="a", steps=7).task.state_dict(), straight)
        assert summary("a")["starts"][-1]["step"] == (3 if "step-00000006" in str(file) else 6)
        assert_same_run("straight", "a")


def test_a_start_replaces_a_damaged_copy_and_a_save_one_that_goes_missing(capsys):
    class Careless(Probe):
        def after_step(self, output):
            if self.step == 11:
                frozen_files(self.config.run)[0].unlink()

    samestep.train(Careless, run="a", steps=13, stop_after=12)
    first, second = frozen_files("a")
    flip_a_bit(second)
    samestep.train(Careless, run="a", steps=13, stop_after=12)
    assert first.read_bytes() == second.read_bytes() and saved_steps("a") == [9, 12]
    assert "copy of the frozen weight net.1.weight" in capsys.readouterr().err


@pytest.mark.parametrize("every", [1, 2])
def test_weights_that_change_without_a_gradient_are_not_taken_for_frozen(every):
    saving = {"every": 1, "keep": 9}
    task = samestep.train(Probe, run="a", steps=5, drift_every=every, checkpoint=saving).task
    assert formats("a") == [every, 1, 1, 1, 1]
    assert size("a/checkpoints") < 5.1 * 2 * FROZEN_BYTES
    assert_same_weights(samestep.load("a").state_dict(), task.state_dict())


def test_the_copies_of_an_unfrozen_weight_go_with_the_checkpoints_that_need_them():
    at_6 = samestep.train(Probe, run="a", thaw=7, stop_after=6).task.state_dict()
    flip_a_bit(frozen_files("a")[0])
    samestep.train(Probe, run="a", thaw=7, stop_after=9)
    assert formats("a") == [2, 1] and len(frozen_files("a")) == 1
    assert_same_weights(samestep.load("a", 6).state_dict(), at_6)
    samestep.train(Probe, run="a", thaw=7)
    assert formats("a") == [1, 1] and not frozen_files("a")


def test_a_weight_that_has_trained_is_stored_once_it_is_frozen():
    task = samestep.train(Probe, run="a", freeze=4, checkpoint={"keep": 9}).task
    assert formats("a") == [1, 1, 2, 2]
    assert_same_weights(samestep.load("a").state_dict(), task.state_dict())


@pytest.mark.slow
def test_a_moved_run_gives_whole_weights_in_every_way():
    result = samestep.train(Probe, run="before")
    weights = result.task.state_dict()
    last = Path("before").rename("a") / "checkpoints/step-00000012"
    Path("link").symlink_to(last)
    assert samestep.evaluate("a") == summary("a")["val"]
    assert samestep.replay("a", 11).indices
    assert_same_weights(load_file(samestep.export("a", "a.safetensors")), weights)
    for source in ("a", last, "link", last / "model.safetensors"):
        still = samestep.train(Probe, "optimizer.lr=0", seed=1, steps=1, init_from=source)
        assert_same_weights(still.task.state_dict(), weights)


def test_a_checkpoint_or_its_file_copied_out_alone_is_refused_with_the_fix():
    samestep.train(Probe, run="a", steps=1)
    shutil.copytree("a/checkpoints/step-00000001", "step-00000001")
    shutil.copy("step-00000001/model.safetensors", "alone.safetensors")
    for source in ("step-00000001", "step-00000001/model.safetensors", "alone.safetensors"):
        with pytest.raises(samestep.InputError, match=r"frozen weight.*samestep export"):
            samestep.train(Probe, init_from=source)


def test_a_whole_checkpoint_of_such_a_run_resumes_exactly():
    samestep.train(Probe, run="straight")
    samestep.train(Probe, run="a", stop_after=3)
    source = Checkpoint(Path("a/checkpoints").rename("old") / "step-00000003")
    saver = Saver(Path("a/checkpoints"), lambda: None)
    saver.save(source.read(), source.progress, lambda steps: steps)
    saver.wait()
    saver.close()
    assert formats("a") == [1]
    samestep.train(Probe, run="a")
    assert saved_steps("a") == [9, 12] and formats("a") == [2, 2]
    assert_same_run("straight", "a")
