import os
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from helpers import records, start, summary
from tasks import Accumulating, Masked, Plain, Points
from torch.utils.data import default_collate

import samestep


def whole(dataset):
    return default_collate([dataset[i] for i in range(len(dataset))])


@pytest.mark.slow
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


def task_with(base=Plain, **members):
    return type("Task", (base,), members | {"__qualname__": "test.<locals>.Task"})


def test_predict_gets_the_batch_as_it_was_before_the_loss():
    class InPlace(Plain):
        def forward(self, batch):
            batch["x"] /= 255
            return self.net(batch.pop("x"))

        def predict(self, batch):
            return {"loss": F.cross_entropy(self(batch), batch["label"], reduction="none")}

        def score(self, rows):
            return {"again": rows["loss"].mean()}

    metrics = samestep.train(InPlace).metrics
    assert metrics["again"] == pytest.approx(metrics["loss"])


@pytest.mark.parametrize(
    ("name", "indices"), [("file", "indices"), ("allow_pickle", "indices"), ("indices", "_indices")]
)
def test_an_entry_may_have_any_name(name, indices):
    kind = task_with(
        predict=lambda self, batch: {name: [Path("a")] * len(batch["x"])},
        score=samestep.Task.score,
    )
    with np.load(samestep.train(kind).run / "predictions/val.npz") as saved:
        assert saved[name].tolist() == ["a"] * 21 and saved[indices].tolist() == list(range(21))


@pytest.mark.parametrize("resets", [True, False])
def test_the_rehearsal_does_not_count_into_the_first_validation(resets):
    members = {} if resets else {"score": lambda self, rows: {"seen": self.seen}}
    run = samestep.train(task_with(Accumulating, **members), "evaluate.every=6").run
    assert records(run, "val")[0]["seen"] == 21


def misspelt(self, *arguments):
    return undefined_name  # noqa: F821


def misspelt_in_validation(self, output, batch):
    return Plain.loss(self, output, batch) if self.training else misspelt(self)


@pytest.mark.parametrize(
    ("members", "words", "error", "message"),
    [
        ({}, ["evaluate.best=max:acuracy"], samestep.InputError, "scores are loss, size, accuracy"),
        ({"score": lambda self, rows: {"a": rows["logit"]}}, [], KeyError, "logit"),
        ({"score": lambda self, rows: {"a": rows["logits"]}}, [], samestep.InputError, "numbers"),
        ({"write_predictions": misspelt}, [], NameError, "undefined_name"),
        ({"write_pictures": misspelt}, [], NameError, "undefined_name"),
        ({"loss": misspelt_in_validation}, [], NameError, "undefined_name"),
    ],
    ids=["criterion", "row", "score", "predictions", "pictures", "loss"],
)
def test_a_mistake_in_validating_shows_before_the_first_step(members, words, error, message):
    with pytest.raises(error, match=message):
        samestep.train(task_with(**members), *words, run="a")
    assert records("a") == []


@pytest.mark.parametrize(
    ("score", "warns"),
    [
        (lambda self, rows: {"last": rows["index"].tolist().index(20)}, False),
        (lambda self, rows: {"last": 20 / (int(self.step) // 12)}, True),
    ],
    ids=["all samples", "trained weights"],
)
def test_a_score_that_needs_more_than_a_rehearsal_has_still_trains(capsys, score, warns):
    assert samestep.train(task_with(score=score)).metrics["last"] == 20
    assert ("validation fails with ZeroDivisionError" in capsys.readouterr().err) == warns


@pytest.mark.parametrize("settings", [{}, {"whole_batch_loss": True}])
def test_a_task_that_takes_gradients_itself_validates(settings):
    class Slope(Plain):
        def forward(self, batch):
            x = batch["x"].requires_grad_()
            return torch.autograd.grad(self.net(x).sum(), x, create_graph=True)[0]

        def loss(self, output, batch):
            return (output - 1).square().mean()

        def predict(self, batch):
            return {"slope": self(batch)}

        def score(self, rows):
            return {"again": (rows["slope"] - 1).square().mean()}

    result = samestep.train(task_with(Slope, **settings), microbatch=4)
    batch = whole(result.task.dataset("val"))
    expected = result.task.loss(result.task(batch), batch).item()
    assert result.metrics == pytest.approx({"loss": expected, "again": expected})


KEEPING = """
import resource
import samestep, tasks

class Keeping(tasks.Plain):
    kept = []

    def predict(self, batch):
        self.kept.append(batch)
        return {"x": batch["x"].numpy(), "rows": list(batch["mask"].numpy())}

    def score(self, rows):
        return {"count": len(rows["x"])}

resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
settings = "val_samples=400", "evaluate.batch_size=1", "workers=1", "steps=1"
assert samestep.train(Keeping, *settings).metrics["count"] == 400
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs forked workers")
def test_an_evaluation_keeps_no_file_open_for_a_batch_that_predict_keeps():
    Path("keeping.py").write_text(KEEPING)
    job = start("keeping.py", command=[sys.executable])
    assert job.wait() == 0, job.output()


class Witnessed:
    """Each sample says which process read it, and what `seen` gave there."""

    def __init__(self, dataset, seen):
        self.dataset, self.seen = dataset, seen

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index] | {"reader": os.getpid(), "seen": float(self.seen())}


def witnessing(make_seen):
    class Task(Plain):
        def dataset(self, split):
            dataset = super().dataset(split)
            return dataset if split == "train" else Witnessed(dataset, make_seen(self))

        def predict(self, batch):
            return {key: batch[key] for key in ("reader", "seen")}

        def score(self, rows):
            return {"reader": rows["reader"].sum(), "seen": rows["seen"].mean()}

    return Task


@pytest.mark.slow
def test_validation_keeps_its_workers_until_the_run_ends():
    before = set(psutil.Process().children())
    samestep.train(witnessing(lambda task: int), "evaluate.every=3", run="a", workers=2)
    (readers,) = {record["reader"] for record in records("a", "val")}
    assert len(records("a", "val")) == 4 and readers != 21 * os.getpid()
    assert set(psutil.Process().children()) <= before


def changed_by_a_hook(task, held, change):
    task.register_forward_hook(lambda module, *_: change(held) if module.training else None)
    return held


def a_number(task):
    held = changed_by_a_hook(task, SimpleNamespace(n=0), lambda x: setattr(x, "n", int(task.step)))
    return lambda: held.n


def an_array(task):
    return changed_by_a_hook(task, np.zeros(2), lambda x: x.fill(int(task.step))).sum


def a_weight(task):
    weight = next(task.parameters())
    return lambda: weight.detach().sum()


@pytest.mark.slow
@pytest.mark.parametrize("seen", [lambda task: task.step.item, a_number, an_array, a_weight])
def test_validation_data_that_follows_the_training_is_read_afresh(seen):
    found = []
    for workers in (0, 1):
        run = samestep.train(
            witnessing(seen), "evaluate.every=4", workers=workers, run=f"{workers}"
        )
        found.append([record["seen"] for record in records(run.run, "val")])
    assert found[0] == found[1] and len(set(found[0])) == 3
