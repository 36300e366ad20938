import nibabel
import numpy as np
import pytest

from samestep.data import write_csv


@pytest.fixture(scope="session")
def save_scan():
    """Writes a small scan that differs with the seed."""

    def save(path, seed=0, shape=(8, 9, 10)):
        path.parent.mkdir(parents=True, exist_ok=True)
        voxels = np.random.default_rng(seed).integers(0, 200, shape, dtype=np.uint8)
        nibabel.Nifti1Image(voxels, np.diag([20.0, 20, 20, 1])).to_filename(path)
        return path

    return save


@pytest.fixture(scope="session")
def write_study(save_scan):
    """Writes a label table: every third subject is a patient, and every fourth has two scans."""

    def write(folder, subjects=30, seed=0):
        rows = []
        for subject in range(subjects):
            for visit in range(1 + (subject % 4 == 0)):
                name = f"scans/{subject}-{visit}.nii.gz"
                save_scan(folder / name, [seed, subject, visit])
                label = "control" if subject % 3 else "patient"
                rows.append([name, f"{subject:03}", label, 20 + 1.5 * subject])
        write_csv(folder / "labels.csv", ["file", "subject", "label", "age"], rows)
        return folder / "labels.csv"

    return write


@pytest.fixture(scope="session")
def study(write_study, tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("study"))


@pytest.fixture(scope="session")
def tiny(study):
    """Settings for a few milliseconds a step, with SAM, mixing, dropout and layer drop all on."""
    model = {"block": 4, "patch": 2, "width": 8, "depth": 2, "heads": 2, "mlp": 12}
    return {
        "data": study,
        "grid_size": 8,
        "model": model | {"layer_drop": 0.25},
        "batch_size": 4,
        "steps": 6,
        "optimizer": {"lr": 1e-3},
        "evaluate": {"every": 3},
        "workers": 0,
    }
