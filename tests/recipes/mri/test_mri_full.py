import csv

import nibabel
import numpy as np
import pytest
from helpers import scores_after

import samestep
from samestep.data import write_csv
from samestep.recipes.common.crossval import cross_validate
from samestep.recipes.mri import Mri
from samestep.recipes.mri.demo import write_scans

pytestmark = [pytest.mark.full, pytest.mark.cold]


def test_the_small_preset_tells_sex_from_real_scans(real_data):
    data = real_data / "mri" / "labels.csv"
    assert scores_after("train", "mri", f"data={data}", "label=sex", "preset=small")["auc"] >= 0.90


def test_the_demos_attention_maps_point_at_the_lesions_of_new_scans(tmp_path):
    scores = scores_after("demo", "mri")
    write_scans(tmp_path / "new", subjects=40, seed=1)
    with open("new/participants.tsv") as file:
        lesions = [row for row in csv.DictReader(file, delimiter="\t") if row["label"] == "lesion"]
    paths = [tmp_path / "new" / row["participant_id"] for row in lesions]
    samestep.predict("run", paths, out="new.csv", attention=True)

    beyond_edge, enrichment = [], []
    for row in lesions:
        image = nibabel.load(f"new-attention/{row['participant_id']}_T1w.nii.gz")
        points = nibabel.affines.apply_affine(image.affine, np.indices(image.shape).T)
        centre = [float(row[axis]) for axis in "xyz"]
        outside = np.linalg.norm(points - centre, axis=-1).T - float(row["radius"])
        attention = image.get_fdata()
        beyond_edge.append(outside.flat[attention.argmax()])
        enrichment.append(attention[outside < 0].mean() / attention[outside > 0].mean())
    print("  mm beyond the edge:", np.round(beyond_edge), np.round(enrichment, 1))
    assert scores["auc"] >= 0.95
    # A patch is 28 mm wide, so one that holds part of the lesion has its centre about this near.
    assert max(beyond_edge) < 14
    assert min(enrichment) > 3


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("label", ["age", "sex"])
def test_the_preset_for_small_studies_earns_its_keep(real_data, label):
    settings = {"data": real_data / "mri/labels.csv", "label": label, "regression": label == "age"}
    pooled = cross_validate("mri", Mri, preset="small-study", **settings).pooled
    print(pooled)
    if label == "age":
        assert pooled["mae"] <= 0.9 * pooled["baseline_mae"]
    else:
        assert pooled["auc"] >= pooled["baseline_auc"] - 0.01


@pytest.mark.parametrize("cause", ["site", "lesion"])
def test_on_real_scans_a_planted_site_effect_draws_the_warning_and_a_lesion_does_not(
    real_data, cause, caplog
):
    """Four in five patients come from one hospital, whose scanner is brighter at the front."""
    rng, rows = np.random.default_rng(0), []
    for number, path in enumerate(sorted((real_data / "mri/volumes").iterdir())):
        image, site = nibabel.load(path), number % 2
        voxels, is_ill = image.get_fdata(), site != (rng.random() < 0.2)
        voxels *= 1 + site * np.linspace(-0.2, 0.2, 64)[:, None]
        if is_ill and cause == "lesion":
            centre = np.add([22, 40, 40], rng.uniform(-2, 2, 3))
            voxels[np.linalg.norm(np.indices(voxels.shape).T - centre, axis=-1).T < 4] = 100
        nibabel.Nifti1Image(voxels.astype(np.float32), image.affine).to_filename(f"{number}.nii")
        rows.append([f"{number}.nii", int(is_ill), site, "train" if number < 100 else "val"])
    write_csv("labels.csv", ["file", "label", "site", "split"], rows)
    print(samestep.train("mri", data="labels.csv", preset="small-study").metrics)
    assert ("site alone can do" in caplog.text) == (cause == "site")
