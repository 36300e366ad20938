"""The linear baseline, covariates, sites, and the network for small studies."""

import csv
import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from helpers import assert_passes_check, assert_resumes_exactly
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import samestep
from samestep import InputError
from samestep.data import write_csv
from samestep.recipes.mri import baseline

CNN = {"preset": "small-study", "grid_size": 12, "model": {"width": 16, "depth": 2}, "steps": 60}
CNN |= {"workers": 0, "evaluate": {"every": None}}
CAUTION = "Site alone can do about as well"


def read(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    """Each site has its own glow. `tied` is mostly the site. So is `lesion`, but it shows."""
    folder, rng, rows = tmp_path_factory.mktemp("hospitals"), np.random.default_rng(0), []
    for n in range(150):
        site = n % 3
        tied, lesion = ((site == 0) != (rng.random() < 0.12) for _ in range(2))
        voxels = rng.normal(50, 5, (12, 12, 12))
        voxels[:, :, 4 * site : 4 * site + 4] += 15
        voxels[4:8, 8:11, 2:5] += 60 * lesion
        nibabel.Nifti1Image(voxels, np.diag([18.0, 18, 18, 1])).to_filename(folder / f"{n}.nii")
        split, age = (
            "train" if n < 90 else "val" if n < 120 else "test",
            30 + 15 * site + rng.normal(),
        )
        rows.append(
            [f"{n}.nii", n, int(tied), int(lesion), ["A", "b/2", "C"][site], round(age, 1), split]
        )
    write_csv(folder / "t.csv", ["file", "subject", "tied", "lesion", "Site", "age", "split"], rows)
    return folder / "t.csv"


@pytest.fixture(scope="module")
def tied(hospitals, tmp_path_factory):
    return samestep.train(
        "mri", **CNN, data=hospitals, label="tied", run=tmp_path_factory.mktemp("r")
    )


@pytest.mark.slow
def test_a_site_effect_draws_the_warning_unasked_and_the_report_keeps_it(tied, caplog):
    scores = samestep.evaluate(tied.run, split="test")
    assert scores["auc"] > 0.7 and CAUTION in caplog.text
    assert (tied.run / "report.html").read_text().count(CAUTION) == 2
    rows = read(tied.run / "predictions/test.csv")
    truth, given = (np.array([float(row[name]) for row in rows]) for name in ("true_label", "1"))
    sites = np.array([row["Site"] for row in rows])
    assert scores["covariates_auc"] == pytest.approx(roc_auc_score(truth, sites == "A"), abs=0.1)
    pairs = (sites == sites[:, None]) & (truth[:, None] > truth)
    assert scores["within_site_auc"] == pytest.approx((given[:, None] > given)[pairs].mean())
    assert scores["accuracy/b∕2"] == ((given > 0.5) == truth)[sites == "b/2"].mean()
    assert all(float(row["age"]) > 20 for row in rows)


@pytest.mark.slow
def test_a_lesion_draws_none_although_it_is_tied_to_the_site_and_its_map_points_at_it(
    hospitals, caplog
):
    result = samestep.train("mri", **CNN, data=hospitals, label="lesion")
    assert result.metrics["auc"] == 1 > result.metrics["covariates_auc"] > 0.7
    assert "alone can do" not in caplog.text + (result.run / "report.html").read_text()
    scan = next(row["file"] for row in read(hospitals) if row["lesion"] == "1")
    samestep.predict(result.run, hospitals.with_name(scan), out="a.csv", attention=True)
    heat = nibabel.load(read("a.csv")[0]["attention"]).get_fdata()
    assert heat[4:8, 8:11, 2:5].max() == heat.max()


@pytest.mark.slow
def test_covariates_can_be_named_later_and_the_site_is_still_checked(tied, caplog):
    scores = samestep.evaluate(tied.run, "covariates=[AGE]")
    assert scores["covariates_auc"] > 0.7 and scores["site_auc"] == tied.metrics["covariates_auc"]
    assert "age alone" in caplog.text
    assert not any("covariates" in name for name in samestep.evaluate(tied.run, "covariates=[]"))
    for name, message in (("sex", "no column 'sex'"), ("tied", "which is the label")):
        with pytest.raises(InputError, match=message):
            samestep.evaluate(tied.run, covariates=name)


@pytest.mark.slow
def test_a_quantity_that_the_site_tells_is_warned_of(hospitals, caplog):
    result = samestep.train("mri", **CNN, data=hospitals, label="age", regression=True)
    assert result.metrics["covariates_mae"] < 1.2 and "mae/C" in result.metrics
    assert CAUTION in caplog.text


@pytest.mark.slow
def test_folds_leave_each_site_out(hospitals, command):
    words = (
        f"data={hospitals} label=lesion folds=site preset=small-study grid_size=12 steps=1 run=f"
    )
    status, table, said = command("mri", "cross-validate", *words.split(), "workers=0")
    rows, scores = read("f/predictions.csv"), {row["score"]: row for row in read("f/scores.csv")}
    assert status == 0 and "testing on b/2" in said and "baseline_auc" in table
    assert {(row["Site"], row["fold"]) for row in rows} == {("A", "0"), ("b/2", "1"), ("C", "2")}
    expected = roc_auc_score(*([float(row[name]) for row in rows] for name in ("true_label", "1")))
    assert float(scores["auc"]["pooled"]) == pytest.approx(expected)
    assert float(scores["auc"]["low"]) < expected < float(scores["auc"]["high"])
    assert "no column 'ward'" in command("mri", "cross-validate", *words.split(), "folds=ward")[2]


@pytest.mark.parametrize("label", ["tied", "Site", "age"])
def test_the_baseline_is_scikit_learns_on_the_training_voxels(hospitals, label):
    settings = CNN | {"steps": 1, "regression": label == "age"}
    result = samestep.train("mri", **settings, data=hospitals, label=label)
    train, val = (result.task.dataset(split) for split in ("train", "val"))
    known, new = (np.stack([s["volume"].double().flatten() for s in each]) for each in (train, val))
    model = RidgeCV(np.logspace(-2, 6, 17)) if label == "age" else LogisticRegression()
    truth = [each.scans.numbers() if label == "age" else each.targets for each in (train, val)]
    said = make_pipeline(StandardScaler(), model).fit(known, truth[0]).predict(new)
    if label == "age":
        assert result.metrics["baseline_mae"] == pytest.approx(
            abs(said - truth[1]).mean(), rel=1e-4
        )
    else:
        assert result.metrics["baseline_accuracy"] == (said == truth[1]).mean()


@pytest.mark.slow
def test_the_baseline_goes_with_the_run_to_other_data_or_is_fitted_again(tied, hospitals):
    rows = [
        [hospitals.with_name(r["file"]), r["tied"]] for r in read(hospitals) if r["split"] == "test"
    ]
    write_csv("other.csv", ["file", "tied"], rows)
    run = shutil.copytree(tied.run, Path("run"))
    own = samestep.evaluate(run, split="test")["baseline_auc"]
    other = samestep.evaluate(run, data="other.csv", covariates="site")
    assert other["baseline_auc"] == own and "covariates_auc" not in other
    (run / baseline.FILE).unlink()
    assert samestep.evaluate(run, split="test")["baseline_auc"] == pytest.approx(own)


@pytest.mark.slow
def test_the_cnn_resumes_exactly_sees_no_blurred_scan_and_exports(hospitals, tied):
    settings = CNN | {"data": hospitals, "label": "tied", "steps": 4}
    assert_resumes_exactly("mri", **settings)
    assert_passes_check("mri", **settings)
    task = samestep.load(tied.run)
    task.config = task.config.replace(augment={"intensity": 0})
    volumes = torch.randint(2, (2, 12, 12, 12)).float()
    changed = task.augment({"volume": volumes, "target": None}, samestep.Rng(torch.arange(2)))[
        "volume"
    ]
    assert changed.unique().tolist() == [0, 1] and not torch.equal(changed, volumes)
    assert samestep.export(tied.run, "cnn.onnx").exists()
    with pytest.raises(InputError, match=r"model\.name=cnn"):
        samestep.export(tied.run, "cnn.pt", layout="original")
