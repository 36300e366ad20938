import csv
import json
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from helpers import (
    assert_passes_check,
    assert_resumes_exactly,
    assert_trains_on_two_processes,
    cli,
    last_state,
    records,
)
from sklearn import metrics

import samestep
from samestep.recipes.common import crossval
from samestep.recipes.mri import Mri

SCORES = ["accuracy", "auc", "balanced_accuracy", "f1", "sensitivity", "specificity"]


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def subjects_in(path, split=None):
    return {row["subject"] for row in rows_of(path) if row.get("split") == split}


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    return samestep.train("mri", **tiny, run=tmp_path_factory.mktemp("mri") / "run")


@pytest.mark.slow
def test_a_stopped_run_resumes_bit_for_bit(tiny):
    assert_resumes_exactly("mri", **tiny)


@pytest.mark.slow
def test_it_trains_on_two_processes(tiny):
    assert_trains_on_two_processes("mri", **tiny)


@pytest.mark.slow
def test_it_passes_check_and_its_step_can_be_captured(tiny):
    assert_passes_check("mri", **tiny)


@pytest.mark.slow
def test_mixing_layer_drop_and_sam_do_not_depend_on_the_microbatch(tiny):
    settings = tiny | {"model": tiny["model"] | {"dropout": 0, "embedding_dropout": 0}}
    settings["optimizer"] = {"name": "sgd", "lr": 0.1}
    runs = [samestep.train("mri", **settings, microbatch=n, run=f"by-{n}").run for n in (2, 4)]
    weights = [samestep.load(run, weights="last").state_dict() for run in runs]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-5)


def test_sam_around_adam_with_coupled_decay_reaches_the_known_point():
    class Bowl(samestep.Task):
        visited = []

        def __init__(self, config):
            super().__init__(config)
            self.point = torch.nn.Parameter(torch.tensor([[1.0, -2.0]]))

        def dataset(self, split):
            return torch.zeros(1) if split == "train" else None

        def forward(self, batch):
            self.visited.append(self.point[0].tolist())
            return self.point

        def loss(self, output, batch):
            return 1.5 * output[0, 0] ** 2 + output[0, 1] ** 2

    published = samestep.config("mri", preset="minit").optimizer
    result = samestep.train(
        Bowl,
        optimizer=published.model_dump() | {"lr": 0.5},
        schedule={"name": "constant"},
        batch_size=1,
        steps=3,
        workers=0,
    )
    point = last_state(result.run, "model")["point"]
    assert Bowl.visited[1] == pytest.approx([1.03, -2.04], abs=1e-4)
    assert point[0].tolist() == pytest.approx([-0.337744, -0.535028], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["nit", "minit"])
def test_the_published_sizes_take_a_real_step(preset, write_study, tmp_path):
    data = write_study(tmp_path, subjects=3)
    result = samestep.train("mri", data=data, preset=preset, batch_size=2, steps=1, workers=0)
    (record,) = records(result.run)
    assert result.status == "finished"
    assert record["grad_norm"] > 0
    # A LayerNorm's bias starts at zero, where decay cannot move it.
    assert result.task.net.norm.bias.abs().min() > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "warmup_steps", "peak"), [("nit", 27, 1.313e-4), ("minit", 16, 1.16e-4)]
)
def test_the_published_rate_rises_to_its_peak_and_falls_once(preset, warmup_steps, peak, tiny):
    published = samestep.config("mri", preset=preset)
    settings = {key: getattr(published, key).model_dump() for key in ("optimizer", "schedule")}
    settings["optimizer"]["sam_rho"] = 0
    # Three steps in each of 101 epochs.
    settings |= {"steps": 303, "log": {"every": 1}, "evaluate": {"every": None}}
    rates = [record["lr"] for record in records(samestep.train("mri", **tiny | settings).run)]
    top = int(np.argmax(rates))
    assert [rates[0], rates[top]] == pytest.approx([1e-4, peak], rel=0.015)
    assert top == warmup_steps
    assert rates[top:] == sorted(rates[top:], reverse=True)
    assert rates[-1] < peak / 1000


@pytest.mark.slow
def test_the_demo_generates_a_bids_tree_and_trains_on_it():
    result = samestep.demo("mri", steps=2, grid_size=16, workers=0)
    assert result.task.config.classes == ("healthy", "lesion")
    assert len(subjects_in(result.run / "split.csv", "train")) == 160
    assert "auc" in result.metrics


def test_a_run_reports_subject_level_scores_with_intervals_and_a_confusion_matrix(trained):
    found = samestep.evaluate(trained.run, split="train")
    rows = rows_of(trained.run / "predictions" / "train.csv")
    subjects = sorted({row["subject"] for row in rows})
    scans = [[row for row in rows if row["subject"] == subject] for subject in subjects]
    truth = [own[0]["true_label"] == "patient" for own in scans]
    chance = np.array([np.mean([float(row["patient"]) for row in own]) for own in scans])
    assert len(subjects) < len(rows)
    assert found["auc"] == pytest.approx(metrics.roc_auc_score(truth, chance))
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, chance > 0.5))
    assert all(found[f"{name}_low"] <= found[name] <= found[f"{name}_high"] for name in SCORES)
    matrix = rows_of(trained.run / "predictions" / "train-confusion.csv")
    counts = [[int(row[f"predicted {name}"]) for name in ("control", "patient")] for row in matrix]
    assert counts == metrics.confusion_matrix(truth, chance > 0.5).tolist()
    assert {"confusion.png", "attention.png"} <= {path.name for path in trained.run.rglob("*.png")}


def test_the_split_is_saved_and_is_the_one_that_is_scored(trained):
    saved = trained.run / "split.csv"
    train, val, test = (subjects_in(saved, split) for split in ("train", "val", "test"))
    assert (len(train), len(val), len(test), len(train | val | test)) == (24, 3, 3, 30)
    assert subjects_in(trained.run / "predictions" / "val.csv") == val


def test_another_split_seed_does_not_bring_training_subjects_into_the_test(trained, tmp_path):
    run = shutil.copytree(trained.run, tmp_path / "copy")
    samestep.evaluate(run, split="test", split_seed=1)
    (scored,) = run.glob("predictions/*/test.csv")
    assert subjects_in(scored) == subjects_in(run / "split.csv", "test")


def test_a_grown_and_renamed_study_never_tests_on_a_training_subject(
    trained, write_study, tmp_path
):
    data = write_study(tmp_path, subjects=33)
    renamed = min(subjects_in(trained.run / "split.csv", "train"))
    data.write_text(data.read_text().replace(f",{renamed},", ",someone,"))
    run = shutil.copytree(trained.run, tmp_path / "copy")
    samestep.evaluate(run, split="test", data=data)
    (scored,) = run.glob("predictions/*/test.csv")
    assert subjects_in(scored) == subjects_in(run / "split.csv", "test") | {"030", "031", "032"}


def test_another_study_is_scored_whole_with_a_warning_about_shared_names(
    trained, write_study, tmp_path, capfd, caplog
):
    data = write_study(tmp_path, subjects=9, seed=1)
    run = shutil.copytree(trained.run, tmp_path / "copy")
    samestep.evaluate(run, split="test", data=data)
    (scored,) = run.glob("predictions/*/test.csv")
    assert len(subjects_in(scored)) == 9
    assert "If those are the same people" in caplog.text + capfd.readouterr().err


def test_a_resume_on_a_study_that_has_grown_is_refused(tiny, write_study, tmp_path):
    settings = tiny | {"data": write_study(tmp_path / "data"), "run": "run"}
    samestep.train("mri", **settings, stop_after=2)
    write_study(tmp_path / "data", subjects=31)
    with pytest.raises(samestep.InputError, match="data"):
        samestep.train("mri", **settings)


def test_predict_writes_a_csv_and_maps_on_each_scans_own_voxels(trained, tmp_path, save_scan):
    source = nibabel.load(save_scan(tmp_path / "new/a/t1.nii.gz"))
    (tmp_path / "new/b").mkdir()
    source.as_reoriented([[2, -1], [0, 1], [1, -1]]).to_filename(tmp_path / "new/b/t1.nii")
    np.save(tmp_path / "new/c.npy", source.get_fdata())
    samestep.predict(trained.run, [tmp_path / "new"], out="plain.csv")
    assert list(rows_of("plain.csv")[0]) == ["path", "label", "control", "patient"]
    assert not (tmp_path / "plain-attention").exists()

    samestep.predict(trained.run, [tmp_path / "new"], out="out.csv", attention=True)
    rows = rows_of("out.csv")
    maps = [nibabel.load(row["attention"]) for row in rows]
    for row, image in zip(rows[:2], maps, strict=False):
        assert image.shape == nibabel.load(row["path"]).shape
        np.testing.assert_allclose(image.affine, nibabel.load(row["path"]).affine)
    upright = [nibabel.as_closest_canonical(image).get_fdata() for image in maps]
    np.testing.assert_allclose(upright[0], upright[1], atol=1e-3)
    assert upright[0].std() > 0.01
    assert maps[2].shape == source.shape
    assert len(list(tmp_path.glob("out-attention/*.png"))) == 3


@pytest.mark.parametrize("codes", [(1, 4), (1, 0), (0, 0)])
def test_a_map_has_both_forms_of_its_scan(trained, save_scan, codes):
    source = nibabel.Nifti1Image(nibabel.load(save_scan(Path("first.nii"))).get_fdata(), None)
    turned = nibabel.affines.from_matvec(20 * nibabel.eulerangles.euler2mat(0.3), [5, 6, 7])
    source.set_qform(turned, codes[0])
    source.set_sform(np.diag([-20, 20, 20, 1]), codes[1])
    source.to_filename("a.nii")
    samestep.predict(trained.run, ["a.nii"], out="out.csv", attention=True)
    written, original = nibabel.load("out-attention/a.nii.gz"), nibabel.load("a.nii")
    np.testing.assert_array_equal(written.affine, original.affine)
    np.testing.assert_equal(written.get_qform(coded=True), original.get_qform(coded=True))
    np.testing.assert_equal(written.get_sform(coded=True), original.get_sform(coded=True))


@pytest.mark.slow
def test_predict_names_what_it_refuses_and_writes_the_rest(trained, real_data):
    done = cli("predict", trained.run, real_data / "odd" / "mri", "--out", "odd.csv", "workers=0")
    assert done.returncode == 2
    assert len(rows_of("odd.csv")) == 8
    assert "functional.nii is a time series" in done.stderr
    assert "001.dcm is DICOM" in done.stderr
    assert "Traceback" not in done.stderr


def test_age_trains_as_a_regression_in_years_from_a_classifiers_weights(trained, tiny):
    result = samestep.train(
        "mri", data=tiny["data"], label="age", regression=True, init_from=trained.run, steps=2
    )
    rows = rows_of(result.run / "predictions" / "val.csv")
    errors = {}
    for row in rows:
        errors.setdefault(row["subject"], []).append(float(row["label"]) - float(row["true_label"]))
    expected = np.mean([abs(np.mean(own)) for own in errors.values()])
    assert result.metrics["mae"] == pytest.approx(expected, abs=1e-3)
    assert all(10 < float(row["label"]) < 75 for row in rows)
    weights = (samestep.load(run).net.positions for run in (trained.run, result.run))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_onnx_gives_the_probabilities_of_predict(trained):
    onnxruntime = pytest.importorskip("onnxruntime")
    samestep.export(trained.run, out="mri.onnx")
    volumes = torch.randn(3, 8, 8, 8)
    (found,) = onnxruntime.InferenceSession("mri.onnx").run(None, {"volume": volumes.numpy()})
    with torch.no_grad():
        expected = samestep.load(trained.run).predict({"volume": volumes})["answer"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_cross_validation_continues_after_a_stop_and_prints_mean_and_deviation(tiny, tmp_path):
    settings = tiny | {"folds": 3, "steps": 2}
    straight = crossval.cross_validate("mri", Mri, **settings, run="straight")
    assert crossval.cross_validate("mri", Mri, **settings, stop_after=1) is None
    words = [f"{k}={json.dumps(v) if isinstance(v, dict) else v}" for k, v in settings.items()]
    assert cli("mri", "cross-validate", *words, "stop_after=1").returncode == 75
    done = cli("mri", "cross-validate", *words)
    assert done.returncode == 0, done.stderr

    printed = {name: values for name, *values in map(str.split, done.stdout.splitlines())}
    for name in ("loss", *SCORES):
        values = [fold[name] for fold in straight.folds]
        expected = [*values, np.mean(values), np.std(values, ddof=1)]
        assert list(map(float, printed[name][:5])) == pytest.approx(expected, abs=6e-4)
    (folder,) = (tmp_path / "runs").iterdir()
    assert rows_of(folder / "scores.csv") == rows_of("straight/scores.csv")
    paths = [row["path"] for row in rows_of(folder / "predictions.csv")]
    assert len(paths) == len(set(paths)) == 38
    totals = [sum(map(int, list(row.values())[1:])) for row in rows_of(folder / "confusion.csv")]
    assert totals == [20, 10]


def test_cross_validation_refuses_data_that_changed_between_folds(tiny, write_study, tmp_path):
    settings = tiny | {"data": write_study(tmp_path / "data"), "folds": 2, "steps": 1, "run": "cv"}
    samestep.train("mri", **settings | {"fold": 0, "run": "cv/fold-0"})
    write_study(tmp_path / "data", subjects=31)
    with pytest.raises(samestep.InputError, match="changed"):
        crossval.cross_validate("mri", Mri, **settings)


def test_the_account_of_the_data_counts_scans_and_subjects(trained):
    account = (trained.run / "data-account.txt").read_text()
    assert f"scans: train {len(trained.task.dataset('train'))}, val " in account
    assert f": train {len(subjects_in(trained.run / 'split.csv', 'train'))}, val " in account
    assert "Classes: 2: " in account and "label from" in account
