import os
import shutil
from collections import Counter

import nibabel
import numpy as np
import pytest
import torch

import samestep
from samestep.data import write_csv
from samestep.recipes.mri import Mri, data, preparation
from samestep.recipes.mri.cohort import read_cohort
from samestep.recipes.mri.splits import divide


def config(data, **settings):
    return Mri.Config(data=data, grid_size=16, **settings)


def task(data, **settings):
    return Mri(Mri.resolve(config(data, model={"width": 8, "depth": 1}, **settings), None))


def listed(data, **settings):
    cohort = read_cohort(config(data, **settings))
    return list(zip(cohort.files.names, cohort.groups, cohort.labels, strict=True))


def subjects_by_split(data, **settings):
    cohort, found = read_cohort(config(data, **settings)), {}
    for subject, split in zip(cohort.groups, divide(cohort, config(data, **settings)), strict=True):
        found.setdefault(split, set()).add(subject)
    return found


@pytest.fixture
def table(tmp_path):
    """Writes a table of empty files, which is enough for listing and dividing."""

    def write(columns, rows):
        for row in range(len(rows)):
            (tmp_path / f"{row}.nii").touch()
        cells = ([f"{index}.nii", *row] for index, row in enumerate(rows))
        write_csv(tmp_path / "labels.csv", ["file", *columns], cells)
        return tmp_path / "labels.csv"

    return write


@pytest.fixture
def bids(tmp_path, save_scan):
    names = ["sub-1/anat/sub-1_T1w", "sub-1/anat/sub-1_T2w", "sub-1/func/sub-1_bold"]
    names += [f"sub-10/ses-{visit}/anat/sub-10_ses-{visit}_T1w" for visit in (1, 2)]
    names += [f"sub-{n}/anat/sub-{n}_T1w" for n in (100, 2)] + ["derivatives/sub-1/anat/sub-1_T1w"]
    for name in names:
        save_scan(tmp_path / "bids" / f"{name}.nii.gz")
    rows = "participant_id\tsex\nsub-10\tM\nsub-1\tF\nsub-2\tn/a\nsub-3\tF\n"
    (tmp_path / "bids" / "participants.tsv").write_text(rows)
    return tmp_path / "bids"


def test_a_bids_tree_matches_participants_exactly_and_names_those_skipped(bids, caplog):
    assert listed(bids, label="sex") == [
        ("sub-1/anat/sub-1_T1w.nii.gz", "sub-1", "F"),
        ("sub-10/ses-1/anat/sub-10_ses-1_T1w.nii.gz", "sub-10", "M"),
        ("sub-10/ses-2/anat/sub-10_ses-2_T1w.nii.gz", "sub-10", "M"),
    ]
    assert "sub-100, sub-2." in caplog.text
    assert "without a T1w scan: sub-3." in caplog.text
    assert listed(bids / "participants.tsv", label="sex", modality="T2w") == [
        ("sub-1/anat/sub-1_T2w.nii.gz", "sub-1", "F")
    ]


def test_a_damaged_participants_table_is_read_or_refused(bids):
    path, random, refused = bids / "participants.tsv", np.random.default_rng(0), 0
    sound, inserts = path.read_bytes(), [b"", b"\t", b"\n", b'"', b"\0", b"\xff", b"0", b"sub-"]
    for _ in range(100):
        at, insert = random.integers(len(sound)), inserts[random.integers(len(inserts))]
        path.write_bytes(sound[:at] + insert + sound[at + random.choice([0, 1, 99]) :])
        try:
            scans = listed(bids, label="sex")
        except samestep.InputError as error:
            assert str(bids) in str(error)
            refused += 1
        else:
            assert all(name.startswith(f"{subject}/") and sex for name, subject, sex in scans)
    assert 0 < refused < 100


def test_of_a_bids_tree_only_the_modality_is_predicted(bids):
    assert len(data.new_scans([bids], config(bids))) == 5


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "label=NAME. Its columns are: participant_id, sex"),
        ({"label": "age"}, "no column 'age'"),
        ({"label": "sex", "modality": "FLAIR"}, "no scan named .*_FLAIR"),
    ],
)
def test_a_bids_tree_says_what_is_missing(bids, settings, message):
    with pytest.raises(samestep.InputError, match=message):
        listed(bids, **settings)


def test_class_folders_find_subjects_in_names_and_subfolders(tmp_path, save_scan):
    for name in ("ad/sub-7_run-1", "ad/sub-7_run-2", "cn/p4/first", "cn/p4/second"):
        save_scan(tmp_path / f"{name}.nii")
    save_scan(tmp_path / "cn/other.nii")
    nibabel.Nifti1Pair(np.ones((2, 2, 2)), np.eye(4)).to_filename(tmp_path / "ad/pair.img")
    assert listed(tmp_path) == [
        ("ad/pair.hdr", "ad/pair.hdr", "ad"),
        ("ad/sub-7_run-1.nii", "sub-7", "ad"),
        ("ad/sub-7_run-2.nii", "sub-7", "ad"),
        ("cn/other.nii", "cn/other.nii", "cn"),
        ("cn/p4/first.nii", "p4", "cn"),
        ("cn/p4/second.nii", "p4", "cn"),
    ]


def test_a_tables_columns_can_be_named_and_identifiers_stay_text(table):
    path = table(["who", "dx"], [["007", "AD"], ["7", "CN"], ["8", "n/a"], ["9", ""]])
    found = listed(path, path_column="file", subject_column="who", label="dx")
    assert found == [("0.nii", "007", "AD"), ("1.nii", "7", "CN")]


def test_a_column_called_group_is_not_taken_for_the_subject(table):
    path = table(["group", "sex"], [["AD", "F"], ["AD", "M"]])
    assert [subject for _, subject, _ in listed(path, label="sex")] == ["0.nii", "1.nii"]


def test_subjects_are_split_80_10_10_in_each_class_whatever_the_training_seed(table):
    path = table(
        ["subject", "label"], [[n // 2, "rare" if n < 40 else "usual"] for n in range(200)]
    )
    found = subjects_by_split(path)
    counts = {split: Counter(int(s) < 20 for s in subjects) for split, subjects in found.items()}
    assert counts == {
        "train": {True: 16, False: 64},
        "val": {True: 2, False: 8},
        "test": {True: 2, False: 8},
    }
    assert subjects_by_split(path, seed=1) == found != subjects_by_split(path, split_seed=1)


def test_a_study_too_small_for_a_test_split_keeps_both_classes_in_training(table):
    found = subjects_by_split(table(["label"], [["a"], ["a"], ["b"], ["b"]]))
    assert {split: len(subjects) for split, subjects in found.items()} == {"train": 2, "val": 2}


def test_folds_test_each_subject_once_and_validate_on_others(table):
    path = table(
        ["subject", "label"], [[n // 2, "rare" if n < 20 else "usual"] for n in range(100)]
    )
    folds = [subjects_by_split(path, fold=fold) for fold in range(5)]
    assert sorted(int(s) for fold in folds for s in fold["test"]) == list(range(50))
    for fold in folds:
        assert [len(fold[split]) for split in ("train", "val", "test")] == [35, 5, 10]
        assert sum(int(subject) < 10 for subject in fold["test"]) == 2


def test_a_tables_own_folds_are_used_and_its_test_subjects_stay_out_of_them(table):
    rows = [[n, "ab"[n % 2], "train" if n < 18 else "test", n % 3] for n in range(20)]
    found = subjects_by_split(table(["subject", "label", "split", "fold"], rows), fold=1)
    assert found["test"] == {"1", "4", "7", "10", "13", "16"}
    assert found[""] == {"18", "19"}


@pytest.mark.parametrize(
    ("column", "sides", "settings"),
    [("split", ["train", "val"], {}), ("fold", ["1", "2"], {"fold": 0})],
)
def test_a_subject_on_both_sides_is_refused(table, column, sides, settings):
    rows = [["s1", "a", sides[0]], ["s1", "a", sides[1]], ["s10", "b", sides[0]]]
    with pytest.raises(samestep.InputError, match=rf"more than one {column}: s1 \(\w+ and \w+\)\."):
        task(table(["subject", "label", column], rows), **settings)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"label": "age"}, "30 different numbers.*regression=true"),
        ({"label": "label", "regression": True}, "patient"),
        ({"positive": "ill"}, "classes are: control, patient"),
    ],
)
def test_labels_of_the_wrong_kind_are_refused(study, settings, message):
    with pytest.raises(samestep.InputError, match=message):
        task(study, **settings)


def test_data_without_two_classes_is_refused(table, tmp_path):
    with pytest.raises(samestep.InputError, match="label=NAME"):
        task(table(["sex"], [["F"], ["M"]]))
    with pytest.raises(samestep.InputError, match="needs two classes"):
        task(table(["label"], [["F"]] * 4))


def test_each_class_weighs_the_same_in_the_draw(study):
    balanced = task(study)
    targets = np.stack([sample["target"] for sample in balanced.dataset("train")])
    assert targets.sum(0)[0] > 1.5 * targets.sum(0)[1]
    assert balanced.sample_weights() @ targets == pytest.approx([1, 1])
    assert task(study, balance=False).sample_weights() is None


def test_a_scan_is_read_once_and_again_when_its_file_changes(tmp_path, monkeypatch, save_scan):
    def save_pair(seed):
        voxels = np.random.default_rng(seed).random((4, 4, 4))
        nibabel.Nifti1Pair(voxels, np.diag([50, 50, 50, 1])).to_filename(tmp_path / f"{seed}.img")

    save_pair(0), save_pair(1), save_scan(tmp_path / "b.nii")
    read, read_scan = [], preparation.read_scan
    monkeypatch.setattr(
        preparation,
        "read_scan",
        lambda path, *more: read.append(path.name) or read_scan(path, *more),
    )
    inputs = [tmp_path / "0.hdr", tmp_path / "b.nii"]
    before = data.new_scans(inputs, config("."))
    os.replace(tmp_path / "1.img", tmp_path / "0.img")
    after = data.new_scans(inputs, config("."))
    assert sorted(read) == ["0.hdr", "0.hdr", "b.nii"]
    assert [torch.equal(before[i]["volume"], after[i]["volume"]) for i in (0, 1)] == [False, True]


def test_a_scan_far_from_the_grids_size_is_named(tmp_path, save_scan, caplog):
    save_scan(tmp_path / "head.nii")
    nibabel.Nifti1Image(np.ones((9, 9, 9)).cumsum(0), np.eye(4)).to_filename(tmp_path / "mouse.nii")
    data.new_scans([tmp_path], config("."))
    assert "little of them: mouse.nii (9 mm). " in caplog.text


def test_unreadable_scans_are_named_and_too_many_are_refused(tmp_path, write_study, caplog):
    path = write_study(tmp_path)
    (tmp_path / "scans/5-0.nii.gz").write_bytes(b"no scan")
    assert task(path).dataset("train")
    assert "5-0.nii.gz is damaged" in caplog.text
    with pytest.raises(samestep.InputError, match=r"1 of 38 scans.*faults.bad_samples=1"):
        task(path, faults={"bad_samples": 0}).dataset("train")


def test_a_copy_of_a_training_scan_among_the_held_out_is_named(tmp_path, write_study, caplog):
    path = write_study(tmp_path)
    trained, held = (task(path).dataset(split).scans.files[0] for split in ("train", "val"))
    assert "same scan" not in caplog.text
    shutil.copy(trained, held)
    task(path).dataset("val")
    assert "same scan is in two splits" in caplog.text
    assert held.name in caplog.text


def test_phase_images_are_named_and_left_out_unless_they_are_asked_for(bids, save_scan, caplog):
    for part in ("mag", "phase", "real"):
        save_scan(bids / f"sub-3/anat/sub-3_part-{part}_T1w.nii")
    assert listed(bids, label="sex")[-1] == ("sub-3/anat/sub-3_part-mag_T1w.nii", "sub-3", "F")
    assert "Skipped 2 phase, real or imaginary images: sub-3/anat/sub-3_part-phase" in caplog.text
    assert len(data.new_scans([bids], config(bids))) == 6
    (phase,) = listed(bids, label="sex", modality="part-phase_T1w")
    assert "part-phase" in phase[0]


def test_a_bids_tree_names_the_scans_and_tables_that_it_does_not_use(bids, caplog):
    caplog.set_level("INFO")
    for name in ("phenotype/mmse.tsv", "sub-10/sub-10_sessions.tsv", "test_ids.txt", "README.txt"):
        (bids / name).parent.mkdir(exist_ok=True)
        (bids / name).write_text("sub-1\n")
    listed(bids, label="sex")
    assert "not 1 other scans: T2w (1)." in caplog.text
    assert ": phenotype/mmse.tsv, sub-10/sub-10_sessions.tsv, test_ids.txt. Labels" in caplog.text


def test_a_bids_tree_without_participants_does_not_make_each_subject_a_class(tmp_path, save_scan):
    for subject in ("sub-1", "sub-2", "sub-3"):
        save_scan(tmp_path / f"{subject}/anat/{subject}_T1w.nii")
    with pytest.raises(samestep.InputError, match=r"participants\.tsv"):
        task(tmp_path)


@pytest.mark.parametrize(("form", "last"), [("{}", "89+"), ("{}", "unknown"), ("0{}Y", ">89")])
def test_ages_are_a_quantity_whatever_some_cells_say(table, form, last):
    path = table(["label"], [[form.format(age)] for age in range(40, 52)] + [[last]])
    with pytest.raises(samestep.InputError, match=r"regression=true.*plain number in the place of"):
        task(path)
    with pytest.raises(samestep.InputError, match="is not a number"):
        task(path, regression=True)
    assert len(task(path, regression=False).config.classes) == 13


def test_a_blank_subject_is_refused_but_a_run_that_has_begun_keeps_its_split(table, caplog):
    path = table(["subject", "label"], [["s1", "a"], ["", "a"], ["s2", "b"], ["n/a", "b"]])
    with pytest.raises(samestep.InputError, match=r"2 of 4 scans have a blank.*1\.nii, 3\.nii"):
        task(path)
    assert [row[1] for row in listed(path, trained_on="begun")] == ["s1", "1.nii", "s2", "3.nii"]
    assert "have a blank for their subject" in caplog.text


def test_a_path_fills_a_blank_subject_only_if_it_names_people_as_the_column_does(tmp_path):
    names = ["sub-1_a.nii", "sub-1_b.nii", "sub-2_a.nii"]
    for name in names:
        (tmp_path / name).touch()
    path, columns = tmp_path / "labels.csv", ["file", "subject", "label"]
    write_csv(path, columns, zip(names, ["sub-1", "", "sub-2"], "aab", strict=True))
    assert [row[1] for row in listed(path)] == ["sub-1", "sub-1", "sub-2"]
    write_csv(path, columns, zip(names, ["1", "", "2"], "aab", strict=True))
    with pytest.raises(samestep.InputError, match=r"blank for their subject.*sub-1_b\.nii"):
        listed(path)


def test_scans_that_no_fold_tests_are_counted(table, caplog):
    caplog.set_level("INFO")
    rows = [[n, "ab"[n % 2], "train" if n < 18 else "test", n % 3 if n else ""] for n in range(20)]
    task(path := table(["subject", "label", "split", "fold"], rows), fold=1)
    assert "2 test scans stay out of every fold: 18.nii, 19.nii." in caplog.text
    assert "1 scans have no fold, so they are never tested: 0.nii." in caplog.text
    task(path)
    assert "folds are not used" in caplog.text
