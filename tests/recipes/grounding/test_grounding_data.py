"""The data format, its errors, and contrastive sampling."""

import contextlib
import json
import pickle
import random
import zipfile

import numpy as np
import pytest

from samestep import InputError
from samestep.recipes.grounding import Grounding, arrays, clips
from samestep.recipes.grounding.corpus import DataFolder
from samestep.recipes.grounding.queries import as_query, read_queries
from samestep.recipes.grounding.sampling import DistractorSampler


def dataset(data, split="train", **settings):
    network = {"embedding": 2, "lstm": 2, "encoder": 2, "head": 2} | settings.pop("network", {})
    config = Grounding.Config(data=data, network=network, **settings)
    return Grounding(Grounding.resolve(config, None)).dataset(split)


def test_a_sample_is_rescaled_to_the_canvas_and_labelled(small_folder):
    samples = dataset(small_folder.path, setting="svsq")
    sample = samples[0]
    assert samples.config.vocabulary == ("a", "man", "waves")
    assert sample["words"].tolist() == [1, 2, 3] + [4] * 17
    assert sample["spans"].tolist() == [[0, 1], [2, 2], [-1, -1], [-1, -1], [-1, -1]]
    assert sample["boxes"][0, 1, 1].tolist() == [200, 25, 400, 75]
    assert np.argwhere(sample["positive"]).tolist() == [[0, 1, 1]]
    assert np.argwhere(sample["overlaps"]).tolist() == [[0, 1, 1]]
    assert sample["annotation_rank"].tolist() == [[2, 0]]
    assert samples.source(2).endswith("queries.jsonl, line 3")


def test_long_sentences_are_cut_and_unknown_words_share_a_row(small_folder):
    sample = dataset(small_folder.path, network={"words": 2}, vocabulary=["man"])[0]
    assert sample["words"].tolist() == [0, 1]
    assert sample["spans"][:2].tolist() == [[0, 1], [1, 1]]


def test_missing_clips_are_masked_copies_of_the_first_slot(small_folder):
    small_folder.queries[0]["distractors"] = ["qc"]
    small_folder.write()
    samples, targets = dataset(small_folder.path), set()
    for seed in range(8):
        random.seed(seed)
        sample = samples[0]
        shown = "".join(chr(int(x)) for x in sample["features"][:, 0, 0, 0])
        assert shown in ("acaa", "cacc") and shown[sample["target"]] == "a"
        assert sample["real"].tolist() == sample["valid"].any((1, 2)).tolist() == [1, 1, 0, 0]
        assert (sample["annotation_rank"][2:] == 2).all()
        targets.add(sample["target"])
    assert targets == {0, 1}


def test_evaluation_always_shows_the_same_distractors_from_its_own_split(relations):
    for samples, split in [
        (dataset(relations, "val"), "val"),
        (dataset(relations).for_evaluation(), "train"),
    ]:
        first = [samples[i]["slots"].tolist() for i in range(len(samples))]
        copy = pickle.loads(pickle.dumps(samples))
        assert [copy[i]["slots"].tolist() for i in range(len(copy))] == first
        assert set(samples.corpus.splits[first].ravel()) == {split}


def test_a_damaged_clip_spoils_only_its_own_training_queries(small_folder):
    (small_folder.path / "clips/a.npz").write_bytes(b"broken")
    samples = dataset(small_folder.path)
    with pytest.raises(InputError, match=r"a\.npz cannot be read"):
        samples[0]
    assert samples[1]["real"].sum() == 2


def test_the_fingerprint_follows_the_labels_and_not_the_place(small_folder, tmp_path):
    before = dataset(small_folder.path).fingerprint
    small_folder.path = small_folder.path.rename(tmp_path / "moved")
    assert dataset(small_folder.path).fingerprint == before
    small_folder.queries[1]["roles"][0]["boxes"][0]["frame"] = 0
    small_folder.write()
    assert dataset(small_folder.path).fingerprint != before


def test_queries_read_the_same_as_windows_saves_them(small_folder):
    path = small_folder.path / "queries.jsonl"
    expected, _ = read_queries(path)
    text = path.read_text().replace('"train"', '" Train"').replace("ARG0", "Arg0")
    path.write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-16"))
    assert read_queries(path) == (expected, [1, 3, 5])


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("id", "qa", "field id: 'qa' is also the id on line 1"),
        ("clip", "absent", r"field clip: .*absent\.npz"),
        ("clip", "../a", "field clip: .*name of a file in clips/"),
        ("split", "dev?", "field split: .*'train', 'val' or 'test'"),
        ("tokens", "a man waves", "field tokens: .*list"),
        ("distractor", [], "field distractor: the format has no such field"),
        ("distractors", ["qb"], "field distractors: 'qb' is not the id of a query on another"),
        ("distractors", ["qz"], "field distractors: 'qz'"),
        ("roles", [], "field roles: .*at least 1"),
        ("roles.0", {"role": "V", "tokens": [0]}, r"field roles\[0\].lemma: it is missing"),
        ("roles.1.tokens", [4], r"field roles\[1\].tokens: there is no token 4"),
        ("roles.1.tokens", [-1], r"field roles\[1\].tokens\[0\]"),
        ("roles.0.boxes.0.frame", 2, r"field roles\[0\].boxes\[0\].frame: .*has 2 frames"),
        ("roles.0.boxes.0.box", [9, 9, 5, 20], r"field roles\[0\].boxes\[0\].box: .*top left"),
        ("roles.0.boxes.0.box", [9, 9, 900, 20], r"field roles\[0\].boxes\[0\].box: .*360×810"),
    ],
)
def test_a_wrong_query_is_named_by_file_line_and_field(small_folder, place, value, message):
    *parents, last = (int(key) if key.isdigit() else key for key in place.split("."))
    holder = small_folder.queries[1]
    for key in parents:
        holder = holder[key]
    holder[last] = value
    small_folder.write()
    with pytest.raises(InputError, match=r"queries\.jsonl, line 2, " + message):
        dataset(small_folder.path)[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"times": None}, "field times: it is missing"),
        ({"features": np.ones((2, 4, 5))}, r"field features: its shape is \[2, 4, 5\]"),
        ({"features": np.ones((2, 3, 7))}, r"\(2, 3, 7, 6\), but the first clip has"),
        ({"scene": np.full((2, 6), np.nan)}, "field scene: it holds NaN"),
        ({"size": (810, 100)}, "field boxes: .* is not a box in a frame of 810×100"),
        ({"size": (0, 0)}, "field size"),
        ({"valid": np.full((2, 3), "yes")}, "field valid: it holds <U3"),
        ({"scene": np.array([{}], object)}, "cannot be read.*allow_pickle"),
    ],
)
def test_a_wrong_clip_is_named_by_file_and_field(small_folder, changes, message):
    small_folder.write_clip("b", **changes)
    with pytest.raises(InputError, match=r"b\.npz.*" + message):
        DataFolder(small_folder.path).clip(1)


def test_a_clip_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "MAX_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("features.npy", bytes(20_000))
    with pytest.raises(InputError, match="more than 10,000 bytes"):
        clips.read_clip(tmp_path / "big.npz")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["queries.jsonl", "clips/b.npz", "dataset.json"])
def test_damaged_files_give_a_clear_error_or_a_sample(small_folder, name):
    about = {"vocabulary": ["a", "man"], "oracle": False, "extraction": {"frames": 2}}
    (small_folder.path / "dataset.json").write_text(json.dumps(about))
    path, rng, read = small_folder.path / name, random.Random(0), 0
    sound = path.read_bytes()
    for _ in range(60):
        at = rng.randrange(len(sound))
        insert = rng.choice([b"", b"-", b"9", b"[", b'"', b"null", b"1e999", rng.randbytes(2)])
        path.write_bytes(sound[:at] + insert + sound[at + rng.choice([0, 1, 1, 9999]) :])
        with contextlib.suppress(InputError):
            read += np.isfinite(dataset(small_folder.path)[1]["boxes"]).all()
    assert read < 60


def described(*sentences):
    """One query on its own clip for each "ARG0 V ARG1". A word in capitals has no box."""
    queries = []
    for i, sentence in enumerate(sentences):
        roles = [
            {"role": label, "tokens": [0], "lemma": word.lower()}
            | ({"boxes": [{"frame": 0, "box": [0, 0, 1, 1]}]} if word.islower() else {})
            for label, word in zip(["ARG0", "V", "ARG1"], sentence.split()[1:], strict=False)
        ]
        record = {"id": i, "clip": sentence[0], "split": "train", "tokens": ["x"], "roles": roles}
        queries.append(as_query(record, "test"))
    return queries


SENTENCES = described(
    "a man RIDE bike",
    "b woman RIDE bike",
    "c man FIX bike",
    "d man RIDE horse",
    "e man RIDE BIKE",
    "a man RIDE camel",
    "f man RIDE bike",
    "g dog EAT bone",
    "h man RIDE",
)


def test_a_pool_differs_in_one_role_and_comes_from_other_clips():
    sampler = DistractorSampler(SENTENCES)
    pools = [sampler.pool(0, role).tolist() for role in ("ARG0", "V", "ARG1")]
    assert pools == [[1], [2], [3, 4, 8]]
    assert sampler.pool(7, "V").tolist() == []


def test_half_of_the_training_draws_are_contrastive_and_none_repeats_a_clip():
    sampler, rng = DistractorSampler(SENTENCES), random.Random(0)
    draws = [sampler.for_training(0, rng) for _ in range(600)]
    assert all(len({SENTENCES[i].clip for i in [0, *drawn]}) == 4 for drawn in draws)
    contrastive = np.mean([{1, 2} < set(drawn) <= {1, 2, 3, 4, 8} for drawn in draws])
    assert contrastive == pytest.approx(0.5 + 0.5 * 3 / 35, abs=0.06)


def test_empty_pools_fall_back_to_random_queries_but_never_to_the_target():
    sampler, rng = DistractorSampler(SENTENCES), random.Random(0)
    drawn = {i for _ in range(100) for i in sampler.for_evaluation(7, rng)}
    assert drawn == set(range(9)) - {7}
    assert len(sampler.for_evaluation(8, rng)) == 2
    assert DistractorSampler(SENTENCES[:1]).for_training(0, rng) == []


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_are_read_as_numpy_reads_them(tmp_path, save):
    numbers = np.arange(24.0).reshape(2, 3, 4)
    save(
        tmp_path / "a.npz",
        plain=numbers,
        fortran=np.asfortranarray(numbers),
        big=numbers.astype(">f2"),
        text="é.mp4",
        one=3,
        none=np.zeros((0, 4)),
        flags=numbers > 4,
    )
    ours = arrays.read_arrays(tmp_path / "a.npz")
    with np.load(tmp_path / "a.npz") as theirs:
        assert list(ours) == list(theirs)
        for name, array in ours.items():
            np.testing.assert_array_equal(array, theirs[name], strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_a_feature_file_is_mapped_unless_it_is_cut_short(tmp_path, version):
    path, numbers = tmp_path / "a.npy", np.arange(12.0).reshape(3, 4)
    with path.open("wb") as file:
        np.lib.format.write_array(file, numbers, version)
    assert np.array_equal(arrays.map_array(path, 2), numbers)
    for length in (path.stat().st_size - 1, 40, 3, 0):
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=r"a\.npy cannot be read"):
            arrays.map_array(path, 2)


def test_a_flipped_bit_in_a_clip_is_noticed(tmp_path):
    np.savez(path := tmp_path / "a.npz", features=np.zeros(1000))
    content = bytearray(path.read_bytes())
    content[4000] ^= 1
    path.write_bytes(content)
    with pytest.raises(InputError, match="Bad CRC"):
        arrays.read_arrays(path)


def test_a_clip_reads_the_same_again_and_a_wrong_one_is_refused_again(small_folder):
    small_folder.write_clip("b", scene=np.full((2, 6), np.nan))
    folder = DataFolder(small_folder.path)
    np.testing.assert_equal(vars(folder.clip(0)), vars(folder.clip(0)))
    for _ in range(2):
        with pytest.raises(InputError, match="it holds NaN"):
            folder.clip(1)
