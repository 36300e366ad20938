import csv

import nibabel
import numpy as np
import pytest

import samestep
from samestep.recipes.mri.demo import write_scans

pytestmark = pytest.mark.full


def test_the_small_preset_tells_sex_from_real_scans(real_data):
    data = real_data / "mri" / "labels.csv"
    result = samestep.train("mri", data=data, label="sex", preset="small")
    print(result.metrics)
    assert result.metrics["auc"] >= 0.90


def test_the_demos_attention_maps_point_at_the_lesions_of_new_scans(tmp_path):
    result = samestep.demo("mri")
    write_scans(tmp_path / "new", subjects=40, seed=1)
    with open("new/participants.tsv") as file:
        lesions = [row for row in csv.DictReader(file, delimiter="\t") if row["label"] == "lesion"]
    paths = [tmp_path / "new" / row["participant_id"] for row in lesions]
    samestep.predict(result.run, paths, out="new.csv", attention=True)

    beyond_edge, enrichment = [], []
    for row in lesions:
        image = nibabel.load(f"new-attention/{row['participant_id']}_T1w.nii.gz")
        points = nibabel.affines.apply_affine(image.affine, np.indices(image.shape).T)
        centre = [float(row[axis]) for axis in "xyz"]
        outside = np.linalg.norm(points - centre, axis=-1).T - float(row["radius"])
        attention = image.get_fdata()
        beyond_edge.append(outside.flat[attention.argmax()])
        enrichment.append(attention[outside < 0].mean() / attention[outside > 0].mean())
    print(result.metrics, "mm beyond the edge:", np.round(beyond_edge), np.round(enrichment, 1))
    assert result.metrics["auc"] >= 0.95
    # A patch is 28 mm wide, so one that holds part of the lesion has its centre about this near.
    assert max(beyond_edge) < 14
    assert min(enrichment) > 3
