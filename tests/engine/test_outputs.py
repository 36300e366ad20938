"""Predictions, pictures and exports: whole or not at all, and never over an input."""

import errno
import os
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tasks import Plain, Points

import samestep


class Listed(Points):
    def __init__(self, files):
        super().__init__(len(files), 1)
        self.files = files

    def source(self, index):
        return self.files[index]


class Reading(Plain):
    """Predicts the .dat files of a folder, or those that a list names."""

    class Config(Plain.Config):
        steps = 1
        table: str = ""

    def predict_dataset(self, inputs):
        (given,) = inputs
        files = given.read_text().split() if given.is_file() else sorted(given.glob("*.dat"))
        return Listed(files)


def writer(write):
    """A run whose task writes new predictions with `write(out)`."""

    class Writing(Reading):
        def write_predictions(self, rows, samples, out):
            if isinstance(samples.dataset, Listed):
                write(out)

    return samestep.train(Writing, run="a").run


def contents(folder):
    files = filter(Path.is_file, Path(folder).rglob("*"))
    return {file.relative_to(folder).as_posix(): file.read_text() for file in files}


@pytest.fixture(autouse=True)
def user_files():
    for name in ("new/0.dat", "new/1.dat", "new/truth.csv", "data/labels.csv", "table.csv"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("mine")


@pytest.mark.parametrize(
    "out", ["table.csv", "link.csv", "data/labels.csv", "new/0.dat", "new/truth.csv", "a/run.json"]
)
def test_predict_refuses_to_replace_an_input(out):
    samestep.train(Reading, run="a", data="data", table="table.csv")
    Path("link.csv").symlink_to("table.csv")
    before = Path(out).read_bytes()
    with pytest.raises(samestep.InputError, match=f"{out}.*overwritten.*--out"):
        samestep.predict("a", "new", out=out)
    assert Path(out).read_bytes() == before


def test_a_prediction_among_the_inputs_may_be_replaced_until_it_is_edited():
    samestep.train(Reading, run="a", data=".")
    samestep.predict("a", "new", out="new/rows.npz")
    Path("new/2.dat").touch()
    samestep.predict("a", "new", out="new/rows.npz")
    with np.load("new/rows.npz") as saved:
        assert len(saved["indices"]) == 3
    Path("new/rows.npz").write_text("corrected")
    with pytest.raises(samestep.InputError, match="lies in the input"):
        samestep.predict("a", "new", out="new/rows.npz")


def test_a_folder_of_outputs_replaces_no_sample():
    run = writer(lambda out: [(out / name).write_text("guess") for name in ("0.txt", "1.dat")])
    Path("list.txt").write_text("new/0.dat new/1.dat")
    before = contents("new")
    with pytest.raises(samestep.InputError, match=r"1\.dat is an input"):
        samestep.predict(run, "list.txt", out="new")
    assert contents("new") == before


@pytest.mark.parametrize("name", ["", "part.txt"], ids=["file", "folder"])
def test_a_failed_write_leaves_the_earlier_output_as_it_was(name):
    def write(out):
        (out / name).write_text("half")
        out.with_name("beside.txt").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    earlier = Path("out/result", name)
    earlier.parent.mkdir(parents=True)
    earlier.write_text("earlier")
    before = contents("out")
    with pytest.raises(samestep.RunError, match="out/result: No space"):
        samestep.predict(writer(write), "new", out="out/result")
    assert contents("out") == before


def test_a_writer_may_append_to_its_files_and_name_them():
    def write(out):
        out.mkdir(exist_ok=True)
        for file in (out / "all.txt", out.with_name("index.txt")):
            with file.open("a") as lines:
                print(out / "all.txt", file=lines)

    run = writer(write)
    samestep.predict(run, "new", out="out/result")
    Path("out/result/notes.txt").write_text("mine")
    samestep.predict(run, "new", out="out/result")
    twice = 2 * f"{Path('out/result/all.txt').absolute()}\n"
    expected = {"index.txt": twice, "result/all.txt": twice, "result/notes.txt": "mine"}
    assert contents("out") == expected


def test_a_writer_may_refuse_to_replace_a_file():
    def write(out):
        if (out / "labels.csv").exists():
            raise samestep.InputError(f"{out / 'labels.csv'} is precious.")
        (out / "labels.csv").write_text("guess")

    with pytest.raises(samestep.InputError, match=f"^{Path.cwd()}/data/labels.csv is precious"):
        samestep.predict(writer(write), "new", out="data")
    assert contents("data") == {"labels.csv": "mine"}


def test_an_output_goes_through_a_link_or_a_pipe():
    run, received = writer(lambda out: out.write_text("guess")), []
    Path("link").symlink_to("table.csv")
    samestep.predict(run, "new", out="link")
    assert Path("link").is_symlink() and Path("table.csv").read_text() == "guess"
    os.mkfifo("pipe")
    reader = threading.Thread(target=lambda: received.append(Path("pipe").read_text()), daemon=True)
    reader.start()
    samestep.predict(run, "new", out="pipe")
    reader.join(60)
    assert received == ["guess"]


def test_export_refuses_to_replace_the_weights_that_the_run_began_with():
    save_file(Plain(Plain.Config()).state_dict(), "first.safetensors")
    before = Path("first.safetensors").read_bytes()
    samestep.train(Plain, run="a", steps=1, init_from="first.safetensors")
    with pytest.raises(samestep.InputError, match="is an input"):
        samestep.export("a", "first.safetensors")
    assert Path("first.safetensors").read_bytes() == before


@pytest.mark.slow
def test_weights_too_large_for_an_onnx_file_go_beside_it(monkeypatch):
    runtime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)

    class Exported(Plain):
        def inference_network(self):
            return samestep.InferenceNetwork(self.net, {"x": torch.ones(2, 6)}, ["y"])

    net = samestep.train(Exported, run="a", steps=1, width=512).task.net
    samestep.export("a", "out/net.onnx")
    assert sorted(os.listdir("out")) == ["net.onnx", "net.onnx.data"]
    (got,) = runtime.InferenceSession("out/net.onnx").run(None, {"x": np.ones((3, 6), "float32")})
    np.testing.assert_allclose(got, net(torch.ones(3, 6)).detach(), atol=1e-5)


class Drawing(Plain):
    def write_pictures(self, rows, samples, folder):
        (folder / "drawn.png").write_text(f"{len(samples)} at {int(self.step)}")


def test_evaluate_draws_pictures_without_overwriting_those_of_other_data():
    samestep.train(Drawing, run="a", checkpoint={"every": 6})
    Path("a/pictures/drawn.png").unlink()
    for options in ({}, {"split": "train"}, {"weights": 6}):
        samestep.evaluate("a", **options)
    assert contents("a/pictures") == {
        "drawn.png": "21 at 12",
        "weights-6/drawn.png": "21 at 6",
    }


def test_without_validation_data_pictures_are_drawn_or_the_run_says_why_not(capsys):
    class NeedsRows(Plain):
        def write_pictures(self, rows, samples, folder):
            (folder / "drawn.png").write_text(str(rows["logits"]))

    assert contents(samestep.train(Drawing, val_samples=0).run / "pictures") == {
        "drawn.png": "0 at 12"
    }
    assert not (samestep.train(NeedsRows, val_samples=0).run / "pictures").exists()
    assert "write_pictures gets no rows (KeyError" in capsys.readouterr().err
