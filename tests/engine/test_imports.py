"""`import`, for any task: from its own export to a run."""

import json
import os
import pickle
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tasks import Busy, Plain

import samestep
from samestep import InputError

RELEASED = Path(__file__).parents[1] / "compatibility" / "format-1"


class Named(Plain):
    class Config(Plain.Config):
        data: Path
        classes: tuple[str, ...] = ()
        more: tuple[Path, ...] = ()


class NeedsItsFile(Named):
    def __init__(self, config):
        super().__init__(config)
        config.data.exists()


def test_an_export_becomes_a_run_with_its_settings_step_and_scores(command):
    settings = {"width": 7, "optimizer": {"ema": 0.5}, "evaluate": {"best": "last"}}
    trained = samestep.train(Busy, run="trained", **settings)
    samestep.export("trained", "model.safetensors")
    target = f"{Path(__file__).parents[1] / 'tasks.py'}:Busy"
    status, out, err = command("import", target, "model.safetensors", "--out", "shared")
    assert (status, out.strip(), "width=7" in err) == (0, os.path.abspath("shared"), True)
    ours, theirs = samestep.load("shared"), samestep.load("trained")
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert (ours.step, ours.progress) == (12, 1)
    assert samestep.evaluate("shared") == trained.metrics
    assert samestep.train(Busy, init_from="shared", width=7, steps=3).status == "finished"
    assert [row["status"] for row in samestep.runs("shared")] == ["finished"]
    assert "imported from" in samestep.report("shared").read_text()


def test_an_export_holds_no_path_and_nothing_of_the_cluster(tmp_path):
    settings = {"classes": ["/m/09x0r", "/"], "more": [tmp_path], "slurm": {"account": "ours"}}
    samestep.train(Named, run="a", data=tmp_path / "secret", steps=1, **settings)
    with safe_open(samestep.export("a", "model.safetensors"), "pt") as file:
        text = json.dumps(file.metadata())
    assert str(tmp_path) not in text and "ours" not in text
    config = samestep.load(samestep.import_run(Named, "model.safetensors", out="b")).config
    assert (config.classes, config.data, config.more) == (("/m/09x0r", "/"), None, ())
    assert pickle.loads(pickle.dumps(config)).model_dump() == config.model_dump()
    with pytest.raises(InputError, match=r"imported without data\. To score it, add data="):
        samestep.evaluate("b")
    assert samestep.evaluate("b", data="anywhere") == samestep.evaluate("a")
    with pytest.raises(InputError, match=r"cannot be built .*\nGive data="):
        samestep.import_run(NeedsItsFile, "model.safetensors", out="c")


def test_a_file_cannot_say_where_or_how_a_run_is_carried_out():
    settings = {"run": "elsewhere", "slurm": {"setup": ["touch a"]}, "log": {"wandb": True}}
    state = Plain(Plain.Config()).state_dict()
    save_file(state, "model.safetensors", {"settings": json.dumps(settings)})
    config = samestep.config(samestep.import_run(Plain, "model.safetensors", out="run"))
    assert (config.slurm.setup, config.log.wandb) == ((), False)
    save_file(state, "damaged.safetensors", {"settings": "{"})
    with pytest.raises(InputError, match="'settings' in its metadata"):
        samestep.import_run(Plain, "damaged.safetensors", out="other")


@pytest.mark.parametrize("name", ["plain.pt", "bare.safetensors"])
def test_a_file_without_settings_takes_those_that_are_given(name):
    state = Plain(Plain.Config(width=5)).state_dict()
    torch.save({"model": state}, "plain.pt")
    save_file(state, "bare.safetensors", {"format": "pt", "step": "12"})
    with pytest.raises(InputError) as refusal:
        samestep.import_run(Plain, name, out="runs/a")
    cause, fix = str(refusal.value).splitlines()
    assert "its net.0." in cause and "(5," in cause and "settings of its run" in fix
    assert list(Path("runs").iterdir()) == []
    task = samestep.load(samestep.import_run(Plain, name, "width=5", out="runs/a"))
    torch.testing.assert_close(task.state_dict(), state, rtol=0, atol=0)


def test_an_export_of_the_first_release_imports():
    (file,) = RELEASED.glob("*.safetensors")
    target = f"{RELEASED / 'run/code/lasting.py'}:Lasting"
    with pytest.raises(InputError, match="those that its run took from the data"):
        samestep.import_run(target, file, out="run")
    task = samestep.load(samestep.import_run(target, file, width=4, out="run"))
    torch.testing.assert_close(dict(task.state_dict()), load_file(file), rtol=0, atol=0)


def test_a_part_of_a_model_is_refused():
    samestep.train(Plain, run="a", steps=1)
    samestep.export("a", "part.safetensors", module="net")
    with pytest.raises(InputError, match=r"no place for its tensor 0\.\w+\.\n.*init_from="):
        samestep.import_run(Plain, "part.safetensors", out="b")


def test_an_imported_run_has_no_training_to_go_on_with():
    samestep.train(Plain, run="a", steps=1)
    samestep.import_run(Plain, samestep.export("a", "model.safetensors"), out="b")
    for attempt in (
        lambda: samestep.train("b", steps=9),
        lambda: samestep.train("b", fresh=True),
        lambda: samestep.train(Plain, run="b", steps=1),
        lambda: samestep.branch("b", run="c"),
        lambda: samestep.replay("b", 1),
        lambda: samestep.check("b"),
    ):
        with pytest.raises(InputError, match=r"was imported.*init_from="):
            attempt()
    assert samestep.evaluate("b") == samestep.evaluate("a")


def test_nothing_is_overwritten_and_an_empty_folder_will_do():
    samestep.train(Plain, run="a", steps=1)
    file = samestep.export("a", "model.safetensors")
    for taken in ("a", file, "."):
        with pytest.raises(InputError, match="already holds something"):
            samestep.import_run(Plain, file, out=taken)
    for wrong, message in (("a", "is a folder"), ("none.pth", "does not exist")):
        with pytest.raises(InputError, match=message):
            samestep.import_run(Plain, wrong, out="b")
    Path("empty").mkdir()
    assert samestep.load(samestep.import_run(Plain, file, out="empty")).step == 1


@pytest.mark.parametrize(
    ("out", "options", "message"),
    [
        ("a.pth", {}, "or add --layout original"),
        ("a.pth", {"layout": "theirs"}, "There is no layout 'theirs'"),
        ("a.onnx", {"layout": "original"}, "writes a PyTorch file"),
        ("a.pth", {"layout": "original", "module": "net"}, "needs every tensor"),
        ("a.pth", {"layout": "original"}, "Plain has no original program"),
    ],
)
def test_an_impossible_export_in_the_original_layout_is_refused(out, options, message):
    samestep.train(Plain, run="run", steps=1)
    with pytest.raises(InputError, match=message):
        samestep.export("run", out, **options)
    assert not Path(out).exists()
