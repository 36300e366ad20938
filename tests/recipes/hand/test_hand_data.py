import contextlib
import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image

import samestep
from samestep.recipes.hand import Hand, labels
from samestep.recipes.hand.data import Crops, NewPhotos
from samestep.recipes.hand.layouts import find_splits
from samestep.recipes.hand.splits import divide


def read(data, split="train"):
    return find_splits(data)[split]()


def stored(folder, name):
    return np.array(json.loads((folder / f"{name}.json").read_text()))


def rewrite(path, change):
    path.write_text(json.dumps(change(np.array(json.loads(path.read_text()))).tolist()))


def resolved(data, **settings):
    return Hand.resolve(Hand.Config(data=data, **Hand.presets["demo"]).replace(**settings), None)


def assert_has_the_labels(photos, hands, split="training", rows=slice(None)):
    found = zip(*map(photos.labels, range(len(photos))), strict=True)
    for values, name in zip(found, ("K", "xyz", "verts"), strict=True):
        np.testing.assert_allclose(values, stored(hands, f"{split}_{name}")[rows], 1e-6, 1e-7)


def test_both_layouts_give_the_stored_labels(hands, sidecars):
    for data in (hands, sidecars):
        assert_has_the_labels(read(data), hands)
        assert_has_the_labels(read(data, "val"), hands, "evaluation")


@pytest.mark.parametrize("data", ["train.json", "images", "images/training"])
def test_photos_with_sidecars_are_found_by_list_by_split_folder_and_undivided(
    hands, sidecars, data
):
    assert_has_the_labels(read(sidecars / data), hands)


def test_versions_of_a_sample_share_its_labels_and_its_side_of_the_split(hands, own_hands):
    rgb = own_hands / "training" / "rgb"
    for number in range(24, 96):
        shutil.copy(rgb / f"{number % 24:08d}.jpg", rgb / f"{number:08d}.jpg")
    (rgb / "00000003.jpg").unlink()
    photos = read(own_hands)
    assert_has_the_labels(photos, hands, rows=np.delete(np.arange(96) % 24, 3))
    rows = list(
        zip(photos.files, divide(photos, samestep.config("hand", holdout=0.25)).splits, strict=True)
    )
    training, held = ({int(f.stem) % 24 for f, s in rows if s == side} for side in ("train", "val"))
    assert (len(training), len(held), training & held) == (18, 6, set())


def test_evaluation_labels_are_found_in_their_own_download(hands, own_hands):
    (second := own_hands.with_name("FreiHAND_pub_v2_eval")).mkdir()
    for name in ("evaluation_xyz.json", "evaluation_verts.json"):
        shutil.move(own_hands / name, second)
    for data in (own_hands, own_hands.parent):
        assert_has_the_labels(read(data, "val"), hands, "evaluation")


@pytest.mark.parametrize("factor", [100, 1000])
def test_centimetres_and_millimetres_become_metres(hands, own_hands, factor):
    for name in ("training_xyz.json", "training_verts.json"):
        rewrite(own_hands / name, lambda values: values * factor)
    assert_has_the_labels(read(own_hands), hands)


@pytest.mark.parametrize("mode", ["L", "RGBA"])
def test_a_png_of_another_size_and_mode_gives_the_same_crop(hands, own_hands, mode):
    photo = own_hands / "training" / "rgb" / "00000000.jpg"
    Image.open(photo).convert(mode).crop((0, 0, 300, 200)).save(photo.with_suffix(".png"))
    photo.unlink()
    changed, plain = (Crops(read(data), 64, mesh=True)[0] for data in (own_hands, hands))
    np.testing.assert_array_equal(changed["uv"], plain["uv"])
    assert np.abs(changed["image"].mean(2) - plain["image"].mean(2)).mean() < 8


def test_a_dataset_pickles_and_its_fingerprint_follows_the_labels_not_the_place(hands, own_hands):
    crops = Crops(read(hands), 64, mesh=True)
    np.testing.assert_equal(pickle.loads(pickle.dumps(crops))[3], crops[3])
    assert read(own_hands).fingerprint == crops.fingerprint
    rewrite(own_hands / "training_verts.json", lambda values: values + 1e-3)
    assert read(own_hands).fingerprint != crops.fingerprint


def test_the_evaluation_set_validates_unless_it_has_no_labels(own_hands):
    def lengths(**settings):
        task = Hand(resolved(own_hands, **settings))
        return [len(task.dataset(split)) for split in ("train", "val", "test")]

    assert lengths() == [24, 6, 6]
    assert lengths(holdout=0.125) == [21, 3, 6]
    (own_hands / "evaluation_xyz.json").unlink()
    assert lengths() == [23, 1, 6]


def test_other_data_is_evaluated_whole(own_hands, sidecars):
    config = resolved(own_hands, holdout=0.25)
    assert len(Hand(config.replace(data=sidecars / "images" / "training")).dataset("val")) == 24


def test_the_mesh_is_as_large_as_the_data_has_it(own_hands):
    assert resolved(own_hands).vertices == stored(own_hands, "training_verts").shape[1]
    with pytest.raises(samestep.InputError, match="vertices=778"):
        resolved(own_hands, vertices=778)
    (own_hands / "training_verts.json").unlink()
    config = resolved(own_hands, batch_size=100)
    assert (config.vertices, config.batch_size) == (0, 24)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("K", lambda k: k.swapaxes(1, 2), "entry 0: K must be a 3 × 3 camera matrix"),
        ("K", lambda k: k * [[4], [4], [1]], "joints fall inside their photos"),
        ("K", lambda k: k[:5], "00000023.jpg has no labels"),
        ("xyz", lambda x: x[:-1], "23 entries, but there are 24"),
        ("xyz", lambda x: x[:, :16], r"21 × 3 numbers. Found the shape \(16, 3\)"),
        ("xyz", lambda x: x - x[:, 9:10], "not in front of the camera"),
        ("xyz", lambda x: x * 10, "no palm in metres"),
        ("xyz", lambda x: np.where(x == x[7, 2, 1], np.nan, x), "entry 7.*not finite"),
        ("verts", lambda v: v * 1000, "not where its joints are"),
    ],
)
def test_wrong_labels_are_refused_with_the_cause(own_hands, name, change, message):
    rewrite(own_hands / f"training_{name}.json", change)
    with pytest.raises(samestep.InputError, match=message):
        resolved(own_hands)


@pytest.mark.parametrize(
    ("name", "message"), [("extra.jpg", "named by their number"), ("1.jpg", "the same number")]
)
def test_a_photo_whose_labels_are_in_doubt_is_refused(own_hands, name, message):
    rgb = own_hands / "training" / "rgb"
    shutil.copy(rgb / "00000000.jpg", rgb / name)
    with pytest.raises(samestep.InputError, match=message):
        read(own_hands)


def test_a_folder_without_labels_is_told_the_layouts(hands, tmp_path):
    for data in (hands / "training", tmp_path / "absent", hands / "training_K.json"):
        with pytest.raises(samestep.InputError, match="FreiHAND's layout"):
            resolved(data)


def test_a_damaged_sidecar_is_named_and_skipped_but_mixed_labels_are_refused(sidecars, caplog):
    sidecar = sidecars / "images" / "training" / "00000002.json"
    content = json.loads(sidecar.read_text())
    sidecar.write_text("{")
    assert len(read(sidecars)) == 23
    assert "00000002.json" in caplog.text
    sidecar.write_text(json.dumps(content | {"vertices": None}))
    with pytest.raises(samestep.InputError, match=r"00000002\.json has joints and no vertices"):
        read(sidecars)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("indent", [None, 2])
def test_a_list_read_in_pieces_equals_the_whole(hands, tmp_path, monkeypatch, encoding, indent):
    expected = stored(hands, "training_xyz")
    text = json.dumps(expected.tolist(), indent=indent)
    (path := tmp_path / "xyz.json").write_text(text + "\n", encoding, newline="\r\n")
    for characters in range(1500, 1540):
        monkeypatch.setattr(labels, "MAX_ENTRY_CHARACTERS", characters)
        np.testing.assert_array_equal(labels.read_list(path, "xyz"), expected.astype(np.float32))


def test_numbers_in_quotes_are_read(hands, tmp_path, monkeypatch):
    expected = stored(hands, "training_xyz")
    (path := tmp_path / "xyz.json").write_text(json.dumps(expected.astype(str).tolist()))
    monkeypatch.setattr(labels, "MAX_ENTRY_CHARACTERS", 1501)
    np.testing.assert_array_equal(labels.read_list(path, "xyz"), expected.astype(np.float32))


@pytest.mark.parametrize(
    "entry", ["[" * 200, '["]",' * 200, '{"a":' * 200, "[" + "1," * 2000 + "1]"]
)
def test_an_entry_is_refused_before_it_can_exhaust_memory(tmp_path, monkeypatch, entry):
    monkeypatch.setattr(labels, "MAX_ENTRY_CHARACTERS", 1000)
    (path := tmp_path / "xyz.json").write_text(f"[{entry}]")
    with pytest.raises(samestep.InputError, match=r"nested too deeply|limit is 1,000 characters"):
        labels.read_list(path, "xyz")


def test_a_damaged_list_is_refused_unless_it_is_still_valid_json(hands, tmp_path):
    content = json.dumps(stored(hands, "training_K")[:3].tolist()).encode()
    random, path = np.random.default_rng(0), tmp_path / "K.json"
    trials = [b"", b"[]", b"{}", b"[" * 100_000, content * 2, content[:-1] + b",]"]
    for at in random.integers(len(content), size=100):
        trials += [content[:at], content[:at] + random.bytes(1) + content[at + 1 :]]
    for damaged in trials:
        path.write_bytes(damaged)
        try:
            found = labels.read_list(path, "K")
        except samestep.InputError as error:
            assert "K.json" in str(error)
        else:
            np.testing.assert_array_equal(found, np.float32(json.loads(damaged)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["eval.json", "images/evaluation/00000000.json"])
def test_damaged_sidecars_and_lists_of_photos_are_read_or_refused(sidecars, name):
    photo = sidecars / "images/evaluation/00000000.jpg"
    content = json.loads(photo.with_suffix(".json").read_text())
    kept = {
        "box": [20, 15, 110, 120],
        "K": content["K"],
        "xyz": np.round(content["xyz"], 2).tolist(),
    }
    for sidecar in photo.parent.glob("*.json"):
        sidecar.write_text(json.dumps(kept))
    sound, random, whole = (sidecars / name).read_bytes(), np.random.default_rng(0), 0
    inserts = [b"", b"-", b"[", b'"', b"null", b"e99", b"\\u0000", b"\xff"]
    for _ in range(60):
        at, insert = random.integers(120), inserts[random.integers(len(inserts))]
        (sidecars / name).write_bytes(sound[:at] + insert + sound[at + random.integers(2) :])
        with contextlib.suppress(samestep.InputError):
            crops = Crops(read(sidecars, "val"), 32, mesh=False)
            for sample in (crops[0], NewPhotos([photo], 32, None, None)[0]):
                assert np.isfinite(sample["homography"]).all()
            whole += len(crops) == 6
    assert 0 < whole < 60


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("xyz", lambda x: x * 0 - 1),
        ("xyz", lambda x: x * 0),
        ("xyz", lambda x: x * 1000),
        ("xyz", lambda x: np.where(np.arange(21)[:, None] == 4, -1, x)),
        ("verts", lambda v: v * 0 - 1),
    ],
)
def test_labels_that_are_no_hand_are_named_and_skipped(hands, own_hands, name, change, caplog):
    wrong = np.isin(np.arange(24), [0, 7])
    path = own_hands / f"training_{name}.json"
    rewrite(path, lambda values: np.where(wrong[:, None, None], change(values), values))
    assert_has_the_labels(read(own_hands), hands, rows=~wrong)
    assert "Skipped 2 of 24 photos" in caplog.text
    assert "00000000.jpg, 00000007.jpg." in caplog.text


def test_placeholders_have_no_say_in_the_unit_even_if_they_are_most(hands, own_hands):
    rewrite(own_hands / "training_xyz.json", lambda x: np.concatenate([x[:4], x[4:] * 0 - 1]))
    assert_has_the_labels(read(own_hands), hands, rows=slice(4))


@pytest.mark.parametrize("layout", ["hands", "sidecars"])
def test_data_that_is_all_used_gets_no_warning(layout, request, caplog):
    resolved(request.getfixturevalue(layout))
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_photos_lists_and_splits_that_are_not_used_are_named(sidecars, caplog):
    names = json.loads((sidecars / "train.json").read_text())
    (sidecars / "train.json").write_text(json.dumps(names[:20]))
    (sidecars / "test.json").write_text(json.dumps(names[20:21]))
    for name in ("val.json", "testing_list.txt", "labels.csv", "README.txt"):
        (sidecars / name).write_text("[]")
    resolved(sidecars, holdout=0.1)
    assert "eval.json is not used: holdout=0.1" in caplog.text
    assert ": labels.csv, testing_list.txt, val.json. A split is" in caplog.text
    assert "3 pictures" in caplog.text and "no split: images/training/ (3)." in caplog.text


def test_a_folder_beside_freihands_and_entries_without_a_photo_are_named(own_hands, caplog):
    shutil.copytree(own_hands / "evaluation/rgb", own_hands / "training/mask")
    shutil.copytree(own_hands / "evaluation/rgb", own_hands / "testing")
    (own_hands / "training/rgb/00000003.jpg").unlink()
    resolved(own_hands)
    assert "no split: testing/ (6)." in caplog.text
    assert "Skipped 1 of the 24 entries" in caplog.text and "rgb: 3." in caplog.text
