"""ActivityNet-SRL, on generated files in the release's layout."""

import contextlib
import csv
import json
import pickle
import random
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torchvision.ops import box_iou

import samestep
from samestep import InputError
from samestep.recipes.grounding import Grounding
from samestep.recipes.grounding.activitynet import import_activitynet, oracle_five, scene_rows
from samestep.recipes.grounding.corpus import DataFolder

PROPOSALS = np.array([[7 * j, 0, 7 * j + 20, 20] for j in range(100)], float)
SCORES = 1 - np.arange(100) / 100
TRUTH = [[350, 0, 370, 20], [15, 0, 35, 20], [600, 300, 700, 400]]
SEGMENTS = {
    "trn": ["v_a-1_segment_00", "v_a-1_segment_01"],
    "val": ["v_b_segment_00", "v_c_segment_00"],
}
ROWS = {"v_a-1_segment_00": 3, "v_a-1_segment_01": 0, "v_b_segment_00": 2, "v_c_segment_00": 1}


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def write_proposals(root, detections, features, count):
    """A feature is (HDF5 row, frame, proposal). Row 3 lacks its last frame."""
    (root / features).mkdir(parents=True)
    labels = np.zeros((4, 10, count, 7), np.float32)
    labels[..., :4], labels[..., 6] = PROPOSALS[:count], SCORES[:count]
    labels[..., 4] = np.arange(10)[:, None]
    labels[3, 9] = 0
    with h5py.File(root / f"anet_detection_vg_fc6_feat_{detections}.h5", "w") as file:
        file["dets_labels"] = labels.reshape(4, -1, 7)
        file["dets_num"] = np.array([10, 10, 10, 9]) * count
        file["hw"] = np.array([[405, 720]] * 3 + [[810, 360]])
    for name, row in ROWS.items():
        grid = np.moveaxis(np.mgrid[row : row + 1, : 9 if row == 3 else 10, :count], 0, -1)[0]
        np.save(root / features / f"{name}.npy", grid.astype(np.float32))


@pytest.fixture
def release(tmp_path):
    root, entities = tmp_path / "release", tmp_path / "release/anet_cap_ent_files"
    write_proposals(root / "anet", "100rois_resized", "fc6_feat_100rois", 100)
    (root / "anet/rgb_motion_1d").mkdir()
    for video in ("a-1", "b", "c"):
        rows = np.arange(30, dtype=np.float32)[:, None]
        np.save(root / f"anet/rgb_motion_1d/{video}_resnet.npy", np.tile(rows, 2))
        np.save(root / f"anet/rgb_motion_1d/{video}_bn.npy", -rows)
    for sheet, names in SEGMENTS.items():
        table = entities / f"csv_dir/{'train' if sheet == 'trn' else 'val'}_postproc.csv"
        write_table(table, [{"id": name, "Index": ROWS[name]} for name in reversed(names)])
        queries = [
            {
                "srl_ind": 90 + i,
                "vid_seg": name,
                "vt_split": "train" if sheet == "trn" else ["val", "test"][i],
                "ann_ind": 1 - i,
                "words": ["A", "man", "throws", "it", "in", "a", "park"],
                "req_pat_ix": [
                    ("ARG0", [0, 1]),
                    ("V", [2]),
                    ("ARG1", [3]),
                    ("ARGM-LOC", [4, 5, 6]),
                ],
                "req_cls_pats_mask": [
                    ("ARG0", 1, [0]),
                    ("V", 0, [0]),
                    ("ARG1", 0, [0]),
                    ("ARGM-LOC", 1, [1]),
                ],
                "gt_bboxes": TRUTH,
                "gt_frms": [4, 4, 2],
                "lemma_verb": "throw",
                "lemma_ARG0": ["man", "boy"],
                "lemma_ARG1": [],
                "lemma_ARGM_LOC": ["park"],
                "DS4_Inds": {"ARG0": [i, 1 - i], "V": [i]},
            }
            for i, name in enumerate(names)
        ]
        write_table(root / f"anet_srl_files/{sheet}_asrl_annots.csv", queries)
    captions = {
        f"v_{v}": {"duration": 16, "timestamps": [[16, 0], [2, 4]]} for v in ("a-1", "b", "c")
    }
    (entities / "anet_captions_all_splits.json").write_text(json.dumps(captions))
    words = {"10": "UNK", "2": "man", "1": "A"}
    (entities / "dic_anet.json").write_text(json.dumps({"ix_to_word": words}))
    return root


def task_on(data):
    network = {"embedding": 2, "lstm": 2, "encoder": 2, "head": 2}
    return Grounding(Grounding.resolve(Grounding.Config(data=data, network=network), None))


def test_scene_rows_are_those_of_the_original():
    assert scene_rows(0, 16, 30).tolist() == [0, 3, 7, 10, 13, 16, 19, 23, 26, 29]


def test_gt5_takes_the_matches_and_then_the_top_scorers():
    assert oracle_five(PROPOSALS, SCORES, np.array(TRUTH[:2])) == [50, 2, 0, 1, 3]


def test_queries_are_converted_to_source_pixels_with_their_lemmas_and_distractors(release):
    import_activitynet(release, Path("data"))
    queries = [json.loads(line) for line in Path("data/queries.jsonl").read_text().splitlines()]
    assert [(q["id"], q["split"], q.get("distractors")) for q in queries] == [
        ("trn-0", "train", None),
        ("trn-1", "train", None),
        ("val-0", "val", ["val-1"]),
        ("val-1", "test", ["val-0"]),
    ]
    assert [(role["lemma"], role["boxes"]) for role in queries[0]["roles"]] == [
        ("man", [{"frame": 4, "box": [175, 0, 185, 40]}]),
        ("throw", []),
        ("<none>", []),
        ("park", [{"frame": 4, "box": [7.5, 0, 17.5, 40]}]),
    ]
    task = task_on("data")
    assert task.config.vocabulary == ("A", "man", "UNK")
    sample = task.dataset("train")[0]
    np.testing.assert_allclose(sample["boxes"][sample["target"], 0], PROPOSALS, atol=1e-3)
    assert sample["overlaps"][0, 4, 50] and sample["real"].sum() == 2


def test_clips_refer_to_the_features_where_they_lie(release):
    import_activitynet(release, Path("data"))
    assert "features" not in np.load("data/clips/v_a-1_segment_00.npz")
    clip = DataFolder(Path("data")).clip(0)
    assert clip.features[8, 17].tolist() == [3, 8, 17] and not clip.features[9].any()
    assert clip.valid.all(1).tolist() == [True] * 9 + [False]
    assert clip.scene[:3].tolist() == [[0, 0, 0], [3, 3, -3], [7, 7, -7]]
    assert clip.times[0] == 0.8 and clip.annotated.tolist() == [4, 4, 2]

    release.rename("elsewhere")
    with pytest.raises(InputError, match="change features_root"):
        DataFolder(Path("data"))
    Path("data/dataset.json").write_text('{"features_root": "../elsewhere/anet"}')
    assert DataFolder(Path("data")).clip(1).features[0, 0, 0] == 0


def test_gt5_is_an_oracle_from_the_releases_files_or_from_the_hundred(release, caplog):
    import_activitynet(release, Path("chosen"), "gt5")
    clip = DataFolder(Path("chosen")).clip(1)
    assert clip.features[4, :, 2].tolist() == [50, 2, 0, 1, 3]
    assert clip.boxes[4].tolist() == PROPOSALS[[50, 2, 0, 1, 3]].tolist()

    write_proposals(release / "anet", "gt5_rois", "fc6_feat_5rois", 5)
    shutil.rmtree(release / "anet/fc6_feat_100rois")
    import_activitynet(release, Path("given"), "gt5")
    task = task_on("given")
    assert task.dataset("val")[0]["features"].shape == (4, 10, 5, 3)
    assert "oracle" in caplog.text and task.threshold == 0.2
    with pytest.raises(InputError, match="chosen by looking at the answers"):
        task.predict_dataset([Path("given")])


def test_a_model_of_five_proposals_reads_data_of_a_hundred(release):
    import_activitynet(release, Path("five"), "gt5")
    import_activitynet(release, Path("hundred"))
    task = Grounding(task_on("five").config.replace(data="hundred"))
    assert task.dataset("val")[0]["features"].shape == (4, 10, 100, 3)


def test_imported_data_trains_as_the_original_did(release):
    Grounding.commands["import"](release, out=Path("data"), proposals="gt5")
    network = {"embedding": 4, "lstm": 4, "encoder": 4}
    settings = {"preset": "original", "network": network, "steps": 1, "workers": 0}
    result = samestep.train("grounding", data="data", **settings)
    assert result.status == "finished" and "accuracy/ARGM-LOC" in result.metrics


def test_a_cell_is_never_run_as_code(release):
    path = release / "anet_srl_files/val_asrl_annots.csv"
    path.write_text(path.read_text().replace("[4, 4, 2]", "open('ran', 'w')"))
    with pytest.raises(InputError, match=r"val_asrl_annots\.csv, line 2, field gt_frms"):
        import_activitynet(release, Path("data"))
    assert not Path("ran").exists() and not Path("data/queries.jsonl").exists()


def test_tables_that_do_not_belong_together_are_refused(release):
    rows = [{"id": name, "Index": ROWS[name]} for name in SEGMENTS["trn"]]
    write_table(release / "anet_cap_ent_files/csv_dir/train_postproc.csv", rows)
    with pytest.raises(InputError, match=r"line 2, field ann_ind.*is v_a-1_segment_01"):
        import_activitynet(release, Path("data"))


def test_a_damaged_release_gives_a_clear_error_or_a_folder(release):
    rng, imported = random.Random(0), 0
    tables = sorted(path for path in release.rglob("*") if path.suffix in (".csv", ".json"))
    others = sorted(release.rglob("*.h5")) + sorted(release.rglob("*b_*.npy"))
    for path in tables * 10 + others:
        sound = path.read_bytes()
        at = rng.randrange(len(sound))
        insert = rng.choice([b"", b"-", b"99", b"[" * 300, b'"', b"\xff", b"\n"])
        path.write_bytes(sound[:at] + (insert + sound[at + 1 :] if path in tables else b""))
        with contextlib.suppress(InputError):
            import_activitynet(release, Path("data"))
            imported += 1
        path.write_bytes(sound)
    assert 0 < imported < 50


def officially_correct(record, role, setting, threshold):
    """One role of `TRUTH`'s first two boxes, on frame 4, by the rules of the official scorer."""
    target, (slot, truth) = record["targ_cmp"], role
    boxes, scores, named = (record[f"pred_{name}"][slot] for name in ("boxes", "scores", "cmp"))
    shifted = np.add(truth, np.array([720, 0, 720, 0]) * target * (setting == "spat"))
    hit = box_iou(*torch.tensor([[boxes[target][4][:4]], [shifted.tolist()]])) > 0.5
    hit = bool(hit) and scores[target][4] > threshold
    others = [v for v, real in enumerate(record["cmp_msk"]) if real and v != target]
    if setting == "temp":
        return hit and all(scores[v][frame] <= threshold for v in others for frame in (2, 4))
    if setting == "spat":
        wins = (v == target or (f != 4 and scores[v][f] <= threshold) for f, v in enumerate(named))
        return hit and all(wins)
    return hit and named[0] == target


@pytest.mark.parametrize("setting", ["svsq", "sep", "temp", "spat"])
def test_the_official_scorers_file_holds_what_was_scored(release, setting, monkeypatch):
    def finds_the_man_in_one_clip(task, batch):
        """The clip of val-1, which is right for that query and wrong for val-0."""
        is_own = batch["features"][..., 0] == ROWS["v_c_segment_00"]
        logits = (8.0 * is_own - 4 - (batch["features"][..., 2] - 50).abs())[:, None]
        verbs = {"verb_logits": torch.zeros(batch["real"].shape)} if setting == "sep" else {}
        return {"logits": logits.expand(-1, 5, -1, -1, -1)} | verbs

    with h5py.File(release / "anet/anet_detection_vg_fc6_feat_100rois_resized.h5", "r+") as file:
        file["hw"][1] = [810, 360]
    import_activitynet(release, Path("data"))
    config = task_on("data").config
    save_file(Grounding(config.replace(setting=setting)).state_dict(), "model.safetensors")
    fixed = config.model_dump(include={"data", "network", "clip_shape", "vocabulary"})
    samestep.import_run(
        "grounding", "model.safetensors", **fixed, setting=setting, workers=0, out="run"
    )
    monkeypatch.setattr(Grounding, "forward", finds_the_man_in_one_clip)
    for row, split in enumerate(("val", "test")):
        accuracy = samestep.evaluate("run", split=split)["accuracy"]
        (record,) = pickle.loads(Path(f"run/predictions/{split}.pkl").read_bytes())
        clips = 1 if setting == "svsq" else 4
        assert record["idx_sent"] == record["idx_verbs"][record["targ_cmp"]] == row
        assert record["cmp_msk"] == [1, 1, 0, 0][:clips]
        assert np.shape(record["pred_boxes"]) == (5, clips, 10, 7)
        assert record["pred_boxes"][0][-1][2][4] == (32 if setting == "temp" else 2)
        threshold = 0.1 * (setting in ("temp", "spat"))
        correct = [
            officially_correct(record, r, setting, threshold)
            for r in ((0, TRUTH[0]), (3, TRUTH[1]))
        ]
        assert accuracy == np.mean(correct) == (0.5 if row or setting == "svsq" else 0)
