"""The ten layouts of the original programs, at their published sizes, against their own outputs.

The layouts and answers lie beside the real sample data, with the script that builds the files.
"""

import csv
import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

import samestep
from samestep.recipes.grounding.demo import write_relations
from samestep.recipes.hand.demo import write_hands

LAYOUTS = [
    *("audio-efficientnet", "mri-nit", "mri-minit", "hand-fastvit", "grounding-vognet"),
    *(f"video-{name}" for name in ("resnet18", "c3d", "r2plus1d", "s3dg", "classifier")),
]
WORDS = [f"word{number}" for number in range(1, 4904)] + ["UNK"]


@pytest.fixture
def imported(request, real_data, tmp_path):
    folder = real_data.parent / "originals"
    if not folder.is_dir():
        pytest.skip("the originals' layouts are not beside the real sample data")
    make = SimpleNamespace(**runpy.run_path(folder / "make.py"))
    spec = json.loads((folder / f"{request.param}.json").read_text())
    file, words = make.write_checkpoint(spec, tmp_path), []
    if spec["recipe"] == "grounding":
        numbered = {str(number): word for number, word in enumerate(WORDS, 1)}
        Path("dic_anet.json").write_text(json.dumps({"ix_to_word": dict(sorted(numbered.items()))}))
        words = ["vocabulary=dic_anet.json"]
    run = samestep.import_run(spec["recipe"], file, *words, "workers=0", "device=cpu", out="run")

    def check(name, output):
        answer = spec["answer"][name]
        assert output.numel() == np.prod(answer["shape"])
        values, total = make.sample(output, answer)
        assert values == pytest.approx(answer["values"], abs=answer["tolerance"], rel=0)
        assert total == pytest.approx(answer["sum"], abs=answer["sum_tolerance"], rel=0)

    yield SimpleNamespace(spec=spec, file=file, run=run, check=check, **make.inputs(spec))
    shutil.rmtree(tmp_path)  # A gigabyte for each


def audio(case, task):
    embedding = task.encoder(case.spectrogram[:, 0].mT)
    case.check("embedding", embedding)
    case.check("projection", task.projector(embedding))
    soundfile.write("noise.wav", case.waveform[0].numpy(), 16000, "FLOAT")
    case.check("embedding_of_waveform", samestep.predict(case.run, "noise.wav")["embedding"])


def mri(case, task):
    stored = case.volume[:, 0].permute(0, 2, 3, 1)  # The original moves the last axis first.
    case.check("logits", task.net(stored))
    for number, array in enumerate(stored):
        np.save(f"{number}.npy", array.numpy())
    samestep.predict(case.run, sorted(Path().glob("*.npy")), out="labels.csv")
    with open("labels.csv") as file:
        found = [[float(row["0"]), float(row["1"])] for row in csv.DictReader(file)]
    expected = torch.tensor(case.spec["answer"]["logits"]["values"]).view(-1, 2).softmax(1)
    np.testing.assert_allclose(found, expected, atol=2e-5)


def hand(case, task):
    output = task.net(case.image.flip(1))
    case.check("uv", output["uv"])
    case.check("vertices", output["vertices"])
    photo = case.image[0].flip(0).round()
    Image.fromarray(photo.permute(1, 2, 0).byte().numpy()).save("hand.png")
    rows, expected = samestep.predict(case.run, "hand.png"), task.net(photo[None])
    torch.testing.assert_close(rows["vertices"], expected["vertices"], atol=2e-3, rtol=0)
    torch.testing.assert_close(rows["crop_pixels"], 224 * expected["uv"], atol=0.02, rtol=0)


def video(case, task):
    features = task.backbone.features(case.clip)
    if case.spec["recipe"] == "video.classify":
        case.check("logits", task.head(features))
        return
    case.check("features", features)
    case.check("heads", task.heads(features))
    case.check("key_heads", task.key_heads(task.key_backbone.features(case.clip)))


def grounding(case, task):
    clip = {name: getattr(case, name)[:, None] for name in ("features", "scene", "boxes")}
    valid = torch.ones(1, 1, 10, 5, dtype=torch.bool)
    output = task.net(clip | {"words": case.words, "spans": case.spans, "valid": valid})
    case.check("logits", output["logits"][:, :4, 0])

    # From files, whose boxes have their corners in order, and with an unknown word for UNK.
    Path("data/clips").mkdir(parents=True)
    clip["boxes"] = clip["boxes"].unflatten(-1, (2, 2)).sort(-2).values.flatten(-2)
    arrays = {name: tensor[0, 0].numpy() for name, tensor in (clip | {"valid": valid}).items()}
    np.savez("data/clips/a.npz", **arrays, size=(720, 405), times=np.arange(10))
    tokens = [WORDS[row - 1].replace("UNK", "unheard") for row in case.words[0, :8]]
    roles = [
        {"role": f"ARG{n}", "tokens": list(range(first, last + 1)), "lemma": "it"}
        for n, (first, last) in enumerate(case.spans[0, :4].tolist())
    ]
    query = {"id": "q", "clip": "a", "split": "test", "tokens": tokens, "roles": roles}
    Path("data/queries.jsonl").write_text(json.dumps(query))
    output = task.net(clip | {"words": case.words, "spans": case.spans, "valid": valid})
    found = samestep.predict(case.run, "data")["score"]
    torch.testing.assert_close(found, output["logits"].amax(-1).sigmoid())


@pytest.mark.slow
@pytest.mark.parametrize("imported", LAYOUTS, indirect=True)
def test_a_layout_gives_the_originals_outputs_and_goes_back_bit_for_bit(imported):
    with torch.no_grad():
        globals()[imported.spec["recipe"].partition(".")[0]](imported, samestep.load(imported.run))
    exported = samestep.export(imported.run, "back.pth", layout="original")
    before, after = (torch.load(file, weights_only=True) for file in (imported.file, exported))
    entry = imported.spec["file"]["state"]
    assert list(after[entry]) == list(before[entry])
    torch.testing.assert_close(after[entry], before[entry], rtol=0, atol=0)
    assert after.get("arch") == before.get("arch")


def data_for(recipe, real_data):
    """Real data where there is some, and settings with which one step fits two cores."""
    if recipe == "grounding":
        write_relations(Path("data"), {"train": 4, "val": 2})
        for path in Path("data/clips").iterdir():
            clip = dict(np.load(path))
            for name, width in (("features", 2048), ("scene", 3072)):
                clip[name] = np.tile(clip[name], width // clip[name].shape[-1])
            np.savez(path, **clip)
        return {"data": "data"}
    if recipe == "hand":
        write_hands(Path("data"), training=4, evaluation=2)
        return {"data": "data"}
    if recipe == "audio":
        return {"data": real_data / "audio/unseen-speaker", "preset": "published"}
    if recipe == "mri":
        return {"data": real_data / "mri/labels.csv", "label": "sex"}
    small = {"data": real_data / "video/val", "frames": 8, "image_size": 32, "clips": 1}
    return small | ({"norm_groups": 1, "holdout": 0} if recipe == "video" else {})


@pytest.mark.full
@pytest.mark.parametrize("imported", LAYOUTS, indirect=True)
def test_a_layout_is_fine_tuned_and_exported_with_the_originals_keys(imported, real_data):
    recipe, entry = imported.spec["recipe"], imported.spec["file"]["state"]
    settings = data_for(recipe, real_data) | {"batch_size": 2, "steps": 2, "workers": 0}
    settings |= {"evaluate": {"every": None}, "schedule": {"warmup": 0}}
    settings["optimizer"] = {"name": "adamw", "lr": 1e-5, "reference_batch": None}
    result = samestep.train(recipe, init_from=imported.run, run="tuned", **settings)
    assert result.status == "finished"
    exported = samestep.export("tuned", "back.pth", layout="original")
    before, after = (torch.load(f, weights_only=True)[entry] for f in (imported.file, exported))
    assert sorted(after) == sorted(before)
    reshaped = [key for key in before if after[key].shape != before[key].shape]
    # The data has other classes, words and meshes.
    assert all(key.startswith(("fc.", "lstm_encoder.embed", "mesh_head.")) for key in reshaped)
    first = next(k for k, v in before.items() if v.ndim > 1 and k not in ("queue", *reshaped))
    assert 0 < (after[first] - before[first]).abs().max() < 1e-2
