import csv
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import sklearn.metrics
import torch
from PIL import Image
from pytest import approx
from torch import nn

import samestep
from samestep.recipes.common.errors import as_input_error
from samestep.recipes.common.labels.one_label import OneLabel
from samestep.recipes.common.pretraining import Pretraining, RandomEncoder
from samestep.recipes.common.results import metrics, outputs, pictures
from samestep.recipes.common.weights.transfer import inherit, load_part, with_new_layers


@pytest.fixture
def blobs():
    """Overlapping classes 0, 1, 3 and 4, as (queries, their labels, gallery, its labels)."""
    torch.manual_seed(0)
    labels = torch.tensor([0, 1, 3, 4]).repeat(100)
    points = (torch.randn(5, 6)[labels] + 1.5 * torch.randn(400, 6)) * torch.arange(1, 7)
    points = torch.cat([points, torch.full((400, 1), 0.3)], 1)  # a dead unit
    return points[:200], labels[:200], points[200:], labels[200:]


def test_classification_scores_equal_scikit_learns():
    torch.manual_seed(0)
    logits, labels = torch.randn(50, 7), torch.randint(5, (50,))
    logits[:, 5] = -9  # class 5 never occurs, and class 6 is only predicted
    predicted = logits.argmax(1)
    assert metrics.accuracy(predicted, labels) == sklearn.metrics.accuracy_score(labels, predicted)
    f1 = sklearn.metrics.f1_score(labels, predicted, average="macro")
    assert metrics.macro_f1(predicted, labels) == approx(f1)
    top = sklearn.metrics.top_k_accuracy_score(labels, logits, k=3, labels=range(7))
    kind = OneLabel(SimpleNamespace(classes=range(7)))
    kind.top = 3, 9
    scores = kind.score(kind.answers({"target": labels}, iter(logits.split(17))))
    assert (scores["top3_accuracy"], scores["top9_accuracy"]) == (approx(top), 1)


def test_embeddings_load_without_pickle_from_the_very_name_given():
    rows = {"path": ["a.wav", "é.wav"], "embedding": torch.eye(2).bfloat16()}
    Pretraining(samestep.Config()).write_predictions(rows, None, Path("out"))
    saved = np.load("out", allow_pickle=False)
    assert saved["paths"].tolist() == ["a.wav", "é.wav"]
    assert saved["embeddings"].dtype == np.float32 and (saved["embeddings"] == np.eye(2)).all()


def test_a_label_file_has_distinct_columns_and_no_formula():
    probabilities = torch.tensor([[0.1, 0.7, 0.2], [0.5, 0.25, 0.25]])
    classes = ["label", "=1+1", "x"]
    outputs.write_labels(Path("out.csv"), ["a,b.wav", "@c"], probabilities, classes, {})
    with open("out.csv", newline="") as file:
        assert list(csv.reader(file)) == [
            ["path", "label", "p_label", "'=1+1", "x"],
            ["a,b.wav", "'=1+1", "0.1", "0.7", "0.2"],
            ["'@c", "label", "0.5", "0.25", "0.25"],
        ]


@pytest.mark.filterwarnings("error::UserWarning")
def test_pictures_take_any_class_name_and_collapsed_embeddings(blobs):
    classes = ["$\\broken{$", "_private", "unused", "猫", "long " * 40]
    points, labels = blobs[0][:20], blobs[1][:20]
    answers = labels.roll(1).numpy(), labels.numpy()
    pictures.draw_confusion_matrix(Path("confusion.png"), *answers, classes)
    maps = {"Spread": points, "Collapsed": torch.zeros(20, 3)}
    pictures.draw_embedding_maps(Path("maps.png"), maps, labels.where(labels != 0, -1), classes)
    for name in ("confusion.png", "maps.png"):
        assert len(Image.open(name).getcolors(2**20)) > 100


@pytest.mark.slow
def test_a_confusion_matrix_of_many_classes_is_drawn_in_little_memory():
    labels = np.arange(20_000)
    pictures.draw_confusion_matrix(Path("first.png"), labels[:2], labels[:2], ["a", "b"])
    tracemalloc.start()
    pictures.draw_confusion_matrix(Path("many.png"), labels, labels, list(map(str, labels)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6  # the counts alone would be 3,200 MB
    dark = np.asarray(Image.open("many.png").convert("RGB"))
    rows, columns = np.nonzero((dark[..., 2] > 90) & (dark[..., 0] < 60))
    assert np.corrcoef(rows, columns)[0, 1] > 0.99


def test_the_random_encoder_follows_its_seed_alone_and_embeds_a_sample_once():
    calls = []

    class Task(Pretraining):
        def embed(self, batch, encoder):
            calls.append(batch)
            return encoder(torch.tensor(batch["path"])[:, None])

    def embed(baseline, values):
        return baseline.embed({"path": values}, Task(samestep.Config()))

    first, same, other = (RandomEncoder(seed, lambda n: nn.Linear(1, n), 3) for seed in (1, 1, 2))
    state = torch.get_rng_state()
    rows = embed(first, [1.0, 2.0])
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(embed(first, [2.0]), rows[1:]) and len(calls) == 1
    torch.rand(1)
    assert torch.equal(embed(same, [1.0, 2.0]), rows)
    assert not torch.equal(embed(other, [1.0, 2.0]), rows)


@pytest.mark.parametrize("prefix", ["encoder.", ""])
def test_an_encoder_loads_from_a_whole_task_or_from_its_own_export(prefix):
    source, target = nn.Linear(2, 3), nn.Linear(2, 3)
    rest = {"head.weight": torch.zeros(1)} if prefix else {}
    load_part(target, source.state_dict(prefix=prefix) | rest, "encoder.")
    assert torch.equal(target.weight, source.weight)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (nn.Linear(2, 4), r"weight is \(4, 2\), not \(3, 2\)"),
        (nn.Linear(2, 3, bias=False), "bias is missing"),
    ],
)
def test_weights_of_another_shape_are_refused_by_name(source, message):
    with pytest.raises(samestep.InputError, match=message):
        load_part(nn.Linear(2, 3), source.state_dict(prefix="encoder."), "encoder.")


def test_new_layers_keep_their_own_weights_whatever_the_source_has_there():
    source = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 4), nn.Linear(4, 4))
    target = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5))
    own = target[1].weight.clone()
    load_part(target, with_new_layers(target, source.state_dict(), "1.", "2."))
    assert torch.equal(target[0].weight, source[0].weight) and torch.equal(target[1].weight, own)


@pytest.mark.parametrize(
    ("raised", "kind", "message"),
    [
        (ValueError("it is\nempty."), samestep.InputError, "a.npz is bad (it is empty). Fix it."),
        (KeyError("hw"), samestep.InputError, "a.npz is bad (KeyError: 'hw'). Fix it."),
        (EOFError(), samestep.InputError, "a.npz is bad (EOFError). Fix it."),
        (samestep.InputError("Already clear."), samestep.InputError, "Already clear."),
        (MemoryError("not the file's fault"), MemoryError, "not the file's fault"),
    ],
)
def test_a_librarys_error_is_reported_with_its_cause_and_a_fix(raised, kind, message):
    with pytest.raises(kind) as caught, as_input_error("a.npz is bad", "Fix it.", MemoryError):
        raise raised
    assert str(caught.value) == message


def test_settings_are_inherited_only_from_a_run_that_has_them():
    class Config(samestep.Config):
        width: int = 1

    assert inherit(Config(seed=3), Config(width=2), ["width"]) == Config(seed=3, width=2)
    with pytest.raises(samestep.InputError, match="another recipe"):
        inherit(Config(), samestep.Config(), ["width"])


def test_output_names_are_as_short_as_they_can_be():
    names = {
        "a/x.jpg": "a/x.jpg",
        "b/x.jpg": "b/x.jpg",
        "a/y.jpg": "y.jpg",
        "a/Y.png": "Y.png",
        "b/z.1.png": "z.1",
    }
    found = outputs.output_names(Path("photos", name) for name in names)
    assert found == list(names.values())
