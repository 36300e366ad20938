"""The original's options: channels, skipped layers, arrays as they are, and augmented scans."""

import csv
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from helpers import assert_passes_check, assert_resumes_exactly
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

import samestep
from samestep import InputError
from samestep.recipes.common import crossval
from samestep.recipes.mri import Mri, augment, grid
from samestep.recipes.mri.scans import read_scan
from samestep.recipes.mri.settings import Augment

CHANGES = {"mirror": True, "rotation": 10, "zoom": 0.1, "shift_mm": 10, "intensity": 0.1}


def as_the_original(state, array, skipped):
    """MINiT with 2 heads, blocks of 4 and patches of 2, on a stored (8, 8, 8, channels) array."""

    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state.get(f"{name}.bias"))

    def norm(name, x):
        return F.layer_norm(x, x.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"])

    volume = array.permute(2, 0, 1, 3).reshape(2, 2, 2, 2, 2, 2, 2, 2, 2, -1)
    patches = torch.einsum("abcdefghiz->adgbehcfiz", volume).reshape(8, 8, -1)
    x = torch.cat(
        [state["vit.cls_token"].expand(8, 1, -1), linear("vit.to_patch_embedding.1", patches)], 1
    )
    x = x + state["vit.pos_embedding"] + state["block_embeddings"]
    for layer in sorted({0, 1, 2} - set(skipped)):
        at = f"vit.transformer.layers.{layer}"
        qkv = linear(f"{at}.0.fn.fn.to_qkv", norm(f"{at}.0.fn.norm", x))
        mixed = F.scaled_dot_product_attention(*qkv.view(8, 9, 3, 2, -1).permute(2, 0, 3, 1, 4))
        x = x + linear(f"{at}.0.fn.fn.to_out.0", mixed.transpose(1, 2).flatten(2))
        hidden = F.gelu(linear(f"{at}.1.fn.fn.net.0", norm(f"{at}.1.fn.norm", x)))
        x = x + linear(f"{at}.1.fn.fn.net.3", hidden)
    return linear("linear", linear("vit.mlp_head.1", norm("vit.mlp_head.0", x[:, 0])).flatten())


@pytest.fixture
def imported():
    """Two channels and three classes. Returns the file's tensors."""
    torch.manual_seed(0)
    model = {"block": 4, "patch": 2, "width": 8, "depth": 3, "heads": 2, "mlp": 6}
    config = Mri.Config(data=".", grid_size=8, channels=2, model=model, classes=list("abc"))
    torch.save(checkpoint := Mri(config).original_checkpoint({}), "minit.pt")
    samestep.import_run("mri", "minit.pt", "model.heads=2", "classes=c,a,b", "workers=0", out="run")
    return checkpoint["model_state_dict"]


@pytest.mark.parametrize("skipped", [None, [], [2], [0, 2]])
def test_stored_arrays_get_the_originals_answer_with_any_skipped_layers(imported, skipped):
    array = torch.rand(8, 8, 8, 2)
    as_bytes = (255 * array).byte()
    for name, stored in {"a": array.double(), "b": array.movedim(3, 0), "c": as_bytes}.items():
        np.save(f"{name}.npy", stored.numpy())
    words = [] if skipped is None else [f"model.skip_layers={skipped}"]
    found = samestep.predict("run", ["a.npy", "b.npy", "c.npy"], *words)["answer"]
    skipped = [1] if skipped is None else skipped
    expected = [as_the_original(imported, a, skipped) for a in (array, array, as_bytes / 255)]
    torch.testing.assert_close(found, torch.stack(expected).softmax(1))


def test_a_skipped_layer_trains_and_has_no_part_in_attention_maps(imported):
    task, volumes = samestep.load("run"), torch.randn(2, 8, 8, 8, 2)
    before = task._attention(volumes)
    torch.nn.init.normal_(task.net.layers[1].attention.qkv.weight)
    assert torch.equal(task._attention(volumes), before)
    task.train().net(volumes).sum().backward()
    assert task.net.layers[1].attention.qkv.weight.grad.any()
    with pytest.raises(InputError, match="some, not all, of the layers 0 to 5"):
        samestep.config("mri", "model.skip_layers=6")


def write_channels(count=12):
    """The class shows in the second channel alone."""
    rng, rows = np.random.default_rng(0), [["file", "label"]]
    for number in range(count):
        voxels = rng.uniform(0, 1, (10, 10, 10, 2)).astype(np.float32)
        voxels[:, :, 5:, 1] += 3 * (number % 2)
        voxels[:, :, :5, 1] += 3 * (1 - number % 2)
        nibabel.Nifti1Image(voxels, np.diag([22.4] * 3 + [1])).to_filename(f"{number}.nii.gz")
        rows.append([f"{number}.nii.gz", "ab"[number % 2]])
    with open("labels.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "labels.csv"


def test_an_imported_run_scores_all_of_other_data_and_is_fine_tuned(imported, caplog):
    samestep.evaluate("run", data=write_channels(), attention=True)
    (table,) = Path("run/predictions").rglob("val.csv")
    assert len(table.read_text().splitlines()) == 13 and "not known what they were" in caplog.text
    np.save("large.npy", np.ones((9, 9, 9, 2)))
    with pytest.raises(InputError, match=r"\(9, 9, 9, 2\).*prepare_arrays=true"):
        samestep.predict("run", "large.npy")
    tuned = samestep.train(
        "mri", data="labels.csv", init_from="run", steps=1, workers=0
    ).task.config
    assert (tuned.channels, tuned.prepare_arrays, tuned.model.skip_layers) == (2, False, ())


def test_a_second_channel_is_prepared_on_the_first_ones_grid_and_learnt_from(tiny):
    settings = tiny | {"data": write_channels(24), "steps": 40, "optimizer": {"lr": 1e-2}}
    scan = read_scan(Path("0.nii.gz"), channels=2)
    volume, affine = grid.to_grid(scan, 8, 224)
    first, alone = grid.to_grid(type(scan)(scan.voxels, scan.affine), 8, 224)
    assert np.array_equal(volume[..., 0], first) and np.array_equal(affine, alone)
    assert (volume[..., 1].mean(), volume[..., 1].std()) == pytest.approx((0, 1), abs=1e-5)
    result = samestep.train("mri", **settings | {"channels": 2, "evaluate": {"every": None}})
    assert samestep.evaluate(result.run, split="train")["accuracy"] == 1
    for channels, message in ((1, "give channels=2"), (3, r"has 2 volume\(s\).*fslmerge")):
        with pytest.raises(InputError, match=message):
            read_scan(Path("0.nii.gz"), channels=channels)


def test_resampling_equals_scipys():
    volumes, angles = torch.randn(2, 9, 9, 9, 2), torch.tensor([[0.1, -0.3, 0.2], [1.0, 0.5, -2]])
    matrices, shifts = augment.rotation(angles) / 1.1, torch.tensor([[0.1, 0, -0.2], [0, 0.3, 0]])
    found = augment.resample(volumes, matrices, shifts)
    for row in range(2):
        matrix = Rotation.from_euler("xyz", angles[row].numpy()).as_matrix() / 1.1
        offset = 4 - matrix @ np.full(3, 4) + 4.5 * shifts[row].numpy()
        expected = ndimage.affine_transform(
            volumes[row, ..., 1], matrix, offset, order=1, mode="nearest"
        )
        np.testing.assert_allclose(found[row, ..., 1], expected, atol=1e-5)


def test_each_change_stays_within_its_setting():
    def changed(volume, **settings):
        rng = samestep.Rng(torch.arange(64))
        return augment.change(volume.expand(64, -1, -1, -1), rng, Augment(**settings), span_mm=160)

    spot = torch.zeros(16, 16, 16)
    spot[11, 7, 8] = 1
    places = torch.cartesian_prod(*[torch.arange(16.0)] * 3)

    def centres(**settings):
        weights = changed(spot, **settings).flatten(1)
        return weights @ places / weights.sum(1, keepdim=True)

    assert {tuple(c) for c in centres(mirror=True).tolist()} == {(11, 7, 8), (4, 7, 8)}
    assert 1.5 < (centres(shift_mm=20) - torch.tensor([11, 7, 8])).abs().max() <= 2
    radii = [
        (centres(**one) - 7.5).norm(dim=1) / 12.75**0.5 for one in ({"rotation": 30}, {"zoom": 0.3})
    ]
    assert (radii[0] - 1).abs().max() < 0.1 and 0.2 < (radii[1] - 1).abs().max() < 0.36
    levels = changed(spot, intensity=0.1)
    offsets, gains = levels[:, 0, 0, 0], levels[:, 11, 7, 8] - levels[:, 0, 0, 0]
    assert all(0.08 < each.abs().max() <= 0.1 for each in (offsets, gains - 1))


def test_augmented_training_resumes_exactly_and_can_be_captured(tiny):
    settings = tiny | {"augment": CHANGES}
    assert_resumes_exactly("mri", **settings)
    assert_passes_check("mri", **settings)
    plain, changed = (samestep.train("mri", **each).metrics["loss"] for each in (tiny, settings))
    assert plain != changed


@pytest.mark.parametrize(
    ("words", "name"),
    [
        ([], "8a6296c6"),
        (["preset=small", "label=sex"], "66e24fd1"),
        (["preset=nit", "regression=true", "schedule.name=step"], "35e8bbfa"),
    ],
)
def test_cross_validation_finds_the_folder_of_the_first_release(words, name):
    def folder(*more):
        return crossval._default_folder(
            "mri", samestep.config("mri", "data=/study", *words, *more)
        ).name

    assert folder() == f"mri-folds-{name}"
    later = ["channels=2", "augment.mirror=true", "optimizer.passes=2", "model.skip_layers=1"]
    assert len({folder(), *map(folder, later)}) == 5
