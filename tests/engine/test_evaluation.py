from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import records, summary
from tasks import Masked, Plain, Points
from torch.utils.data import default_collate

import samestep


def whole(dataset):
    return default_collate([dataset[i] for i in range(len(dataset))])


@pytest.mark.parametrize("kind", [Plain, Masked])
@pytest.mark.parametrize(
    "settings", [{}, {"microbatch": 1, "workers": 2}, {"evaluate": {"batch_size": 50}}]
)
def test_each_sample_counts_once(kind, settings):
    result = samestep.train(kind, **settings)
    batch = whole(result.task.dataset("val"))
    logits = result.task(batch).detach()
    assert result.metrics["count"] == 21
    assert result.metrics["loss"] == pytest.approx(result.task.loss(logits, batch)["loss"].item())
    assert result.metrics["accuracy"] == pytest.approx(
        (logits.argmax(1) == batch["label"]).sum() / 21
    )
    with np.load(result.run / "predictions/val.npz") as saved:
        assert saved["index"].tolist() == saved["indices"].tolist() == list(range(21))
        np.testing.assert_allclose(saved["logits"], logits, atol=1e-6)


def test_a_limit_on_samples_holds_while_training_but_not_at_the_end():
    result = samestep.train(Plain, evaluate={"every": 6, "samples": 5})
    assert [record["count"] for record in records(result.run, "val")] == [5, 5]
    assert summary(result.run)["val"]["count"] == 21


def test_evaluate_takes_other_weights_splits_and_settings_without_overwriting():
    result = samestep.train(Plain, run="a", checkpoint={"every": 6})
    own = Path("a/predictions/val.npz").read_bytes()
    assert samestep.evaluate("a", weights=6)["loss"] != result.metrics["loss"]
    assert samestep.evaluate("a", val_samples=9)["count"] == 9
    assert samestep.evaluate("a", split="train")["count"] == 64
    assert Path("a/predictions/val.npz").read_bytes() == own
    assert len(list(Path("a/predictions").rglob("*.npz"))) == 4
    for wrong, message in (
        ({"split": "test"}, "no 'test' split"),
        ({"weights": 5}, "steps: 6, 12"),
    ):
        with pytest.raises(samestep.InputError, match=message):
            samestep.evaluate("a", **wrong)


def test_unlabelled_data_is_scored_without_a_loss(capsys):
    class Unlabelled(Plain):
        def loss(self, output, batch):
            return super().loss(output, batch if self.training else {})

    metrics = samestep.train(Unlabelled).metrics
    assert "loss" not in metrics and metrics["count"] == 21
    assert capsys.readouterr().err.count("No loss is reported") == 1


def test_rows_may_be_text_or_differ_in_shape():
    class Ragged(Plain):
        def predict(self, batch):
            indices = batch["index"].tolist()
            return {
                "name": [f"n{i}" for i in indices],
                "boxes": [torch.ones(i, 4) for i in indices],
            }

        def score(self, rows):
            return {"boxes": sum(map(len, rows["boxes"])), "undefined": float("nan")}

    result = samestep.train(Ragged)
    assert result.metrics["boxes"] == 210 and "undefined" not in result.metrics
    with np.load(result.run / "predictions/val.npz") as saved:
        assert saved["name"][20] == "n20" and saved["boxes/20"].shape == (20, 4)


def test_predict_writes_the_readable_files_and_names_the_rest(toy):
    class Reading(Plain):
        def predict_dataset(self, inputs):
            return Points(len(inputs), 1)

    samestep.train(Reading, run="a")
    assert samestep.predict("a", [".", ".", "."])["index"].tolist() == [0, 1, 2]
    toy(UNREADABLE_VAL=[1])
    with pytest.raises(samestep.InputError, match=r"(?s)rest are written.*gone.*val/1.dat"):
        samestep.predict("a", [".", ".", "gone", "."], out="out/rows.npz")
    with np.load("out/rows.npz") as saved:
        assert saved["indices"].tolist() == [0, 2]
