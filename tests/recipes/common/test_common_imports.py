"""What all recipes' imports share: files of names, refusals, and their own exports."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli

import samestep
from samestep import InputError
from samestep.recipes.mri import Mri

RECIPES = ["audio", "audio.classify", "mri", "video", "video.classify", "hand", "grounding"]
NAMES = ("Zebra finch", "Amsel", "Möwe, große")


def classes(value):
    return samestep.config("mri", f"classes={value}").classes


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classInd.txt", "1 {0}\r\n2 {1}\r\n3 {2}\r\n"),
        ("plain.txt", "\ufeff{0}\n\n  {1}  \n{2}"),
        ("table.CSV", 'Our birds\nid,name\n2,"{2}"\n0,{0}\n,\n1,{1}\n'),
        ("wide.csv", 'name,seen,index\n"{2}",x,2.0\n{0},x,0.0\n{1},,1.0\n'),
        ("bare.csv", '{0}\n{1}\n"{2}"\n'),
        ("table.csv", "0;{0};\n1;{1};\n2;{2};\n"),
        ("column.csv", 'Class\n{0}\n{1}\n"{2}"\n'),
        ("table.tsv", "1\t{0}\n2\t{1}\n3\t{2}\n"),
        ("list.json", '["{0}", "{1}", "{2}"]'),
        ("labels.json", '{{"{1}": "1", "{0}": "0", "{2}": "2"}}'),
        ("dic.json", '{{"videos": [], "ix_to_word": {{"3": "{2}", "1": "{0}", "2": "{1}"}}}}'),
    ],
)
def test_names_come_from_a_file_as_people_save_it(name, text):
    Path(name).write_text(text.format(*NAMES), "utf-8")
    assert classes(name) == NAMES


def test_names_come_from_a_folder_or_the_command():
    for name in ("b", "a", ".hidden"):
        Path("videos", name).mkdir(parents=True)
    Path("videos/notes.txt").touch()
    assert classes("videos") == ("a", "b")
    assert classes("M, F") == classes("[M,F]") == ("M", "F")
    assert samestep.config("mri", classes=[1, 0]).classes == ("1", "0")


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("absent.txt", None, "absent.txt"),
        ("gap.txt", "1 a\n3 b\n", "skip or repeat"),
        ("wide.csv", "bird,seen\na,x\nb,y\n", "no column 'name'"),
        ("blank.csv", "id,name\n0,a\n1,\n", "line 3 has no name"),
        ("twice.txt", "a\nb\na\n", "has a twice"),
        ("empty.txt", "\n", "no names"),
        ("other.json", '{"a": "b"}', "should hold a list of names"),
    ],
)
def test_a_faulty_file_of_names_is_refused(name, text, message):
    if text is not None:
        Path(name).write_text(text)
    with pytest.raises(InputError, match=message):
        classes(name)


@pytest.fixture
def checkpoint():
    """Of a small NiT, in the original's layout."""
    model = {"name": "nit", "patch": 4, "width": 8, "depth": 1, "mlp": 4}
    return Mri(Mri.Config(data=".", grid_size=8, model=model)).original_checkpoint({})


@pytest.mark.parametrize(
    "recipe", [name for name in RECIPES if name not in ("mri", "audio.classify")]
)
def test_another_programs_file_is_refused_in_two_lines(recipe, checkpoint, command):
    torch.save(checkpoint, "nit.pt")
    status, _, errors = command("import", recipe, "nit.pt", "--out", "run")
    cause, _ = errors.splitlines()
    assert status == 2 and f"nit.pt does not fit {recipe}" in cause
    assert next(iter(checkpoint["model_state_dict"])) in cause
    assert not Path("run").exists() and not list(Path().glob(".partial*"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"mlp_head.0.bias": torch.zeros(9)}, r"its mlp_head.0.bias is \(9,\), not \(8,\)"),
        ({"extra.weight": torch.zeros(1)}, "no place for its tensor extra.weight"),
        ({"cls_token": None}, "lacks the tensor cls_token"),
        ({"pos_embedding": torch.zeros(())}, r"its pos_embedding is \(\)"),
        ({"cls_token": 3}, "cls_token is not a tensor"),
    ],
)
def test_the_first_tensor_that_does_not_fit_is_named(checkpoint, change, cause):
    state = checkpoint["model_state_dict"] | change
    torch.save({key: value for key, value in state.items() if value is not None}, "nit.pt")
    with pytest.raises(InputError, match=rf"{cause}\.\n[^\n]+$"):
        samestep.import_run("mri", "nit.pt", out="run")


def test_no_code_of_the_file_is_run_and_its_other_objects_do_no_harm(checkpoint):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (os.path.abspath("ran"),)

    state = {f"module.{key}": value for key, value in checkpoint["model_state_dict"].items()}
    torch.save({"model_state_dict": state, "lr": np.float64(1), "x": MakesAFolder()}, "epoch_1")
    samestep.import_run("mri", "epoch_1", out="run")
    torch.save({"model_state_dict": MakesAFolder()}, "whole.pt")
    with pytest.raises(InputError, match="holds no state_dict"):
        samestep.import_run("mri", "whole.pt", out="other")
    assert not Path("ran").exists()


@pytest.mark.slow
def test_the_command_says_what_it_took_from_the_original(checkpoint):
    torch.save(checkpoint, "nit.pt")
    done = cli("import", "mri", "nit.pt", "--out", "run")
    for said in ("prepare_arrays=false", "numbered from 0", "how it oriented"):
        assert said in done.stderr and said in Path("run/log.txt").read_text()
    assert (
        "for 2 classes, and classes= has 3"
        in cli("import", "mri", "nit.pt", "--out", "b", "classes=a,b,c").stderr
    )


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipes_export_predicts_without_its_run(recipe):
    run = samestep.demo(recipe, stop_after=1, workers=0, batch_size=8).run
    file = samestep.export(run, "model.safetensors", weights="last")
    imported = samestep.import_run(recipe, file, "workers=0", out="imported")
    patterns = {"audio": "*.wav", "mri": "*.nii.gz", "video": "*.mp4", "hand": "*.jpg"}
    inputs = sorted(run.rglob(patterns.get(recipe.partition(".")[0], "queries.jsonl")))[:2]
    if recipe == "grounding":
        lines = inputs[0].read_text().splitlines()[:2]
        inputs = [inputs[0].with_name("two.jsonl")]
        inputs[0].write_text("\n".join(json.dumps(json.loads(line)) for line in lines))
    found, expected = (samestep.predict(each, inputs, weights="last") for each in (imported, run))
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        assert torch.equal(found[name], value) if torch.is_tensor(value) else found[name] == value
    other = "mri" if recipe != "mri" else "audio"
    with pytest.raises(InputError, match=f"is an export of {recipe}"):
        samestep.import_run(other, file, out="other")
