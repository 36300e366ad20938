import json
import shutil
from pathlib import Path

import huggingface_hub.constants
import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import assert_passes_check, assert_resumes_exactly, assert_trains_on_two_processes
from PIL import Image
from safetensors.torch import save_file

import samestep
from samestep.recipes.common.media.images import read_image
from samestep.recipes.hand.geometry import project

RANDOM = {"dropout": 0.1, "drop_path": 0.1, "augment": {"mirror": True, "rotation": 180}}


def load(path):
    return json.loads(Path(path).read_text())


def obj_lines(path, kind):
    return [line.split()[1:] for line in Path(path).read_text().splitlines() if line[0] == kind]


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return samestep.train("hand", **tiny, run=tmp_path_factory.mktemp("hand") / "run")


@pytest.fixture
def photo(hands):
    return hands / "evaluation" / "rgb" / "00000000.jpg"


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))


@pytest.mark.slow
def test_it_resumes_bit_for_bit(tiny):
    assert_resumes_exactly("hand", **tiny, **RANDOM)


@pytest.mark.slow
def test_it_trains_on_two_processes(tiny):
    assert_trains_on_two_processes("hand", **tiny)


@pytest.mark.slow
def test_it_passes_the_check_and_can_be_captured(tiny):
    assert_passes_check("hand", **tiny, **RANDOM)


def test_the_original_preset_has_the_published_schedule(hands):
    from samestep.optim.schedules import Schedule

    config = samestep.config("hand", preset="original", data=hands)
    rate = Schedule(config, steps_per_epoch=508)
    expected = {0: 0, 640: 5e-4 * 640 / 1279, 1279: 5e-4, 25_599: 5e-4, 25_600: 5e-5, 51_199: 5e-5}
    assert {done: rate(done + 1) for done in expected} == pytest.approx(expected)
    assert (rate.total, config.batch_size, config.with_replacement) == (51_200, 256, True)


def test_the_scores_are_those_of_pred_json_against_the_label_files(trained, hands):
    joints, vertices = map(np.array, load(Path(trained.run) / "predictions/val/pred.json"))
    true_joints, true_vertices = (
        np.array(load(hands / f"evaluation_{n}.json")) for n in ("xyz", "verts")
    )
    for name, found, true in (("mpjpe", joints, true_joints), ("mpvpe", vertices, true_vertices)):
        error = 1000 * np.linalg.norm(found - (true - true_joints[:, 9:10]), axis=-1).mean()
        assert trained.metrics[f"{name}_mm"] == pytest.approx(error, abs=0.01)
        assert trained.metrics[f"pa_{name}_mm"] <= trained.metrics[f"pa_{name}_rotation_only_mm"]
    assert {"loss", "f_at_5", "f_at_15", "pa_auc_joints", "pa_auc_vertices"} <= set(trained.metrics)
    assert not joints[:, 9].any()
    regressor = samestep.load(trained.run).net.regressor.numpy()
    np.testing.assert_allclose(regressor @ true_vertices, true_joints, atol=1e-4)
    assert list(Path(trained.run).rglob("hands.png"))


def test_a_perfect_network_gives_back_the_labels_in_the_photos_axes(trained, hands, monkeypatch):
    task = samestep.load(trained.run)
    batch = task.collate([task.dataset("train")[i] for i in range(4)])
    answers = {"uv": batch["uv"], "joints": batch["joints"] + 1, "vertices": batch["vertices"] + 1}
    monkeypatch.setattr(task, "forward", lambda batch: answers)
    rows = task.predict(batch)
    joints, cameras = (np.array(load(hands / f"training_{n}.json"))[:4] for n in ("xyz", "K"))
    np.testing.assert_allclose(rows["joints"], joints - joints[:, 9:10], atol=1e-6)

    dataset = task.predict_dataset([hands / "training" / "rgb"])
    rows |= dict.fromkeys(["has_box", "has_intrinsics"], torch.ones(4))
    task.write_predictions(rows, torch.utils.data.Subset(dataset, range(4)), Path("out"))
    for i in range(4):
        seen, pixels = (
            batch["uv_mask"][i].numpy() > 0,
            np.array(load(f"out/{i:08d}.json")["pixels"]),
        )
        np.testing.assert_allclose(pixels[seen], project(joints[i], cameras[i])[seen], atol=0.02)
    x, y = pixels[seen][0].round().astype(int)
    assert read_image(Path("out/00000003.overlay.jpg"))[y, x].min() > 200


def test_pred_json_is_written_without_labels_and_keeps_every_place(trained, own_hands, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "run")
    for name in ("evaluation_xyz.json", "evaluation_verts.json"):
        (own_hands / name).unlink()
    (own_hands / "evaluation" / "rgb" / "00000002.jpg").write_bytes(b"")
    assert samestep.evaluate(run, split="test", data=own_hands) == {}
    (file,) = (run / "predictions").rglob("test*/pred.json")
    joints, vertices = load(file)
    assert [entry and len(entry) for entry in joints] == [21, 21, None, 21, 21, 21]
    assert len(vertices[5]) == trained.task.config.vertices


def test_pred_json_follows_the_photos_numbers_whatever_the_list(trained, sidecars, tmp_path):
    run, photos = shutil.copytree(trained.run, tmp_path / "run"), sidecars / "images/evaluation"
    expected = load(run / "predictions/val/pred.json")[0]
    (sidecars / "eval.json").write_text(json.dumps(load(sidecars / "eval.json")[::-1]))
    (photos / "00000001.json").unlink()
    unlabelled = load(photos / "00000003.json") | {"xyz": [[-1] * 3] * 21}
    (photos / "00000003.json").write_text(json.dumps(unlabelled))
    samestep.evaluate(run, split="test", data=sidecars)
    (file,) = (run / "predictions").rglob("test*/pred.json")
    joints = load(file)[0]
    assert [number for number, entry in enumerate(joints) if entry is None] == [1, 3]
    for number in (0, 2, 4, 5):
        np.testing.assert_allclose(joints[number], expected[number], atol=1e-5)


def test_other_data_of_training_hands_and_placeholders_is_refused_as_such(trained, sidecars):
    sidecar = sidecars / "images/training/00000003.json"
    sidecar.write_text(json.dumps(load(sidecar) | {"xyz": [[0] * 3] * 21}))
    with pytest.raises(samestep.InputError, match=r"trained on all 23 hands.*: 00000003\.jpg"):
        samestep.evaluate(trained.run, data=sidecar.parent)


def test_predict_writes_joints_a_mesh_and_an_overlay_and_says_what_it_assumed(
    trained, photo, hands, capfd
):
    samestep.predict(trained.run, [photo], out="out")
    record = load("out/00000000.json")
    assert record["assumed"] == ["box", "intrinsics"]
    assert "assumed to fill the whole photo" in " ".join(capfd.readouterr().err.split())
    vertices = np.array(obj_lines("out/00000000.obj", "v"), dtype=float)
    np.testing.assert_allclose(
        trained.task.net.regressor.numpy() @ vertices, record["joints"], atol=1e-4
    )
    assert obj_lines("out/00000000.obj", "f") == obj_lines(hands / "faces.obj", "f")
    assert Image.open("out/00000000.overlay.jpg").size == Image.open(photo).size


@pytest.mark.slow
def test_a_box_and_intrinsics_give_the_evaluations_answer(trained, photo, hands):
    camera, joints = (np.array(load(hands / f"evaluation_{n}.json")[0]) for n in ("K", "xyz"))
    pixels = project(joints, camera)
    box = [*pixels.min(axis=0).tolist(), *pixels.max(axis=0).tolist()]
    intrinsics = ",".join(map(str, camera[[0, 1, 0, 1], [0, 1, 2, 2]]))
    samestep.predict(trained.run, [photo], out="given", box=box, intrinsics=intrinsics)
    shutil.copy(photo, "00000000.jpg")
    Path("00000000.json").write_text(json.dumps({"box": box, "K": camera.tolist()}))
    samestep.predict(trained.run, ["00000000.jpg"], out="beside")
    expected = load(Path(trained.run) / "predictions/val/pred.json")[0][0]
    for record in (load("given/00000000.json"), load("beside/00000000.json")):
        np.testing.assert_allclose(record["joints"], expected, atol=1e-4)
        assert record["assumed"] == []
    with pytest.raises(samestep.InputError, match="would be overwritten"):
        samestep.predict(trained.run, ["00000000.jpg"], out=".")
    samestep.predict(trained.run, ["00000000.jpg"], out="beside")
    with pytest.raises(samestep.InputError, match="does not lie on"):
        samestep.predict(trained.run, [photo], out="off", box=[0.1, 0.1, 0.9, 0.9])


def test_every_odd_image_gets_a_prediction(trained, real_data):
    samestep.predict(trained.run, [real_data / "odd" / "image"], out="out")
    names = {path.name for path in Path("out").glob("*.json")}
    assert len(names) == 21
    assert {"Portrait_6.json", "hopper.jpg.json", "hopper.gif.json", "hopper.webp.json"} <= names
    assert Image.open("out/Portrait_6.overlay.jpg").size == (1200, 1800)


def test_joints_alone_train_also_from_a_mesh_model(tiny, trained, own_hands, photo):
    (own_hands / "training_verts.json").unlink()
    settings = tiny | {"data": own_hands, "optimizer": {"lr": 0.0}, "with_replacement": True}
    result = samestep.train("hand", **settings, init_from=trained.run)
    assert "mpjpe_mm" in result.metrics and "mpvpe_mm" not in result.metrics
    assert torch.equal(result.task.net.head.weight, trained.task.net.head.weight)
    samestep.predict(result.run, [photo], out="out")
    assert [len(obj_lines("out/00000000.obj", kind)) for kind in "vpf"] == [21, 21, 0]


def test_weights_that_cannot_be_downloaded_stop_the_run(tiny, offline):
    with pytest.raises(samestep.InputError, match=r"could not be downloaded.*pretrained=false"):
        samestep.train("hand", **tiny, pretrained=True)


@pytest.mark.slow
def test_resuming_and_predicting_need_neither_the_pretrained_weights_nor_the_data(
    tiny, own_hands, photo
):
    state = timm.create_model("test_resnet").state_dict()
    save_file(state, "backbone.safetensors")
    settings = tiny | {"data": own_hands, "run": "run", "pretrained": "backbone.safetensors"}
    # The first step's rate is 0, so it leaves the weights as they were loaded.
    started = samestep.train("hand", **settings, schedule={"warmup": 2}, stop_after=1)
    assert torch.equal(started.task.net.backbone.net.conv1[0].weight, state["conv1.0.weight"])
    Path("backbone.safetensors").unlink()
    assert samestep.train("hand", **settings, schedule={"warmup": 2}).status == "finished"
    shutil.move(own_hands / "faces.obj", "mine.obj")
    shutil.rmtree(own_hands)
    samestep.predict("run", [photo], out="points")
    samestep.predict("run", [photo], out="surface", faces="mine.obj")
    assert obj_lines("points/00000000.obj", "p") and obj_lines("surface/00000000.obj", "f")


@pytest.mark.slow
def test_the_onnx_network_gives_the_tasks_predictions(trained):
    samestep.export(trained.run, out="hand.onnx")
    task = samestep.load(trained.run).eval()
    batch = task.collate([task.dataset("val")[i] for i in range(3)])
    with torch.no_grad():
        rows = task.predict(batch | {"rotation": torch.eye(3).expand(3, 3, 3)})
    image = batch["image"].permute(0, 3, 1, 2).float().numpy()
    session = onnxruntime.InferenceSession("hand.onnx")
    found = session.run(["pixels", "joints", "vertices"], {"image": image})
    for values, name in zip(found, ("crop_pixels", "joints", "vertices"), strict=True):
        np.testing.assert_allclose(values, rows[name], rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_a_captured_gpu_run_resumes_bit_for_bit(tiny):
    gpu = {"device": "cuda", "deterministic": True, "cuda_graph": True}
    assert_resumes_exactly("hand", **tiny, **RANDOM, **gpu)


@pytest.mark.parametrize(
    ("holdout", "counts"), [(0, "train 24, val 6"), (0.125, "train 21, val 3, test 6")]
)
def test_the_account_counts_the_evaluation_folder_as_what_it_serves_for(tiny, holdout, counts):
    run = samestep.train("hand", **tiny, holdout=holdout, stop_after=1).run
    account = (run / "data-account.txt").read_text()
    assert account.startswith(f"Data: 30 photos: {counts}.\n")
    assert "evaluation/rgb: the data's val split" in account
