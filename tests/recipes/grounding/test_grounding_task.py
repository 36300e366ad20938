"""The recipe on the engine."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_passes_check, assert_resumes_exactly, assert_trains_on_two_processes

import samestep
from samestep.recipes.grounding import Grounding
from samestep.recipes.grounding.metrics import SCORES

TINY = {
    "network": {"embedding": 8, "lstm": 8, "encoder": 8, "head": 8, "roles": 4, "words": 5},
    "batch_size": 4,
    "workers": 0,
}
ONCE = {"evaluate": {"every": None, "batch_size": 8}}


@pytest.fixture(scope="module")
def trained(relations, tmp_path_factory):
    run = tmp_path_factory.mktemp("grounding") / "run"
    return samestep.train("grounding", data=relations, run=run, steps=3, **TINY, **ONCE)


def read(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["svsq", "sep", "temp", "spat"])
@pytest.mark.parametrize("model", ["imggrnd", "vidgrnd", "vognet"])
def test_each_model_takes_a_step_in_each_setting(relations, model, setting):
    settings = {"data": relations, "model": model, "setting": setting, **TINY, **ONCE}
    result = samestep.train("grounding", steps=1, **settings)
    assert result.status == "finished"
    assert all(0 <= result.metrics[name] <= 1 for name in (*SCORES, "accuracy/ARG1"))

    task, samples = result.task, result.task.dataset("train")
    batch = task.collate([samples[i] for i in range(8)])
    loss = task.loss(task(batch), batch)["loss"]
    assert all(g.isfinite().all() for g in torch.autograd.grad(loss, list(task.parameters())))


@pytest.mark.slow
def test_the_original_preset_never_trains_the_verb_head(relations):
    settings = {"data": relations, "setting": "sep", "preset": "original", **TINY, **ONCE}
    nets = [samestep.train("grounding", steps=steps, **settings).task.net for steps in (1, 3)]
    assert torch.equal(nets[0].verb[0].weight, nets[1].verb[0].weight)
    assert not torch.equal(nets[0].head[0].weight, nets[1].head[0].weight)
    assert len(samestep.config("grounding", preset="original").keep_faults) == 5


@pytest.mark.slow
def test_it_resumes_bit_for_bit(relations):
    assert_resumes_exactly("grounding", data=relations, **TINY)


@pytest.mark.slow
def test_it_trains_on_two_processes(relations):
    assert_trains_on_two_processes("grounding", data=relations, setting="sep", **TINY)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [{"setting": "sep"}, {"setting": "spat", "preset": "original"}]
)
def test_it_passes_the_checks_and_can_be_captured(relations, settings):
    assert_passes_check("grounding", data=relations, **TINY, **settings)


def test_it_trains_in_bf16(relations):
    result = samestep.train("grounding", data=relations, steps=2, precision="bf16", **TINY, **ONCE)
    assert result.status == "finished" and np.isfinite(result.metrics["loss"])


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["sep", "spat"])
def test_a_captured_run_resumes_bit_for_bit(relations, setting):
    captured = {"device": "cuda", "cuda_graph": True, "deterministic": True, "compile": False}
    assert_resumes_exactly("grounding", data=relations, setting=setting, **captured, **TINY)


def test_a_model_that_knows_the_answers_scores_one_and_writes_them_in_source_pixels(small_folder):
    config = Grounding.resolve(Grounding.Config(data=small_folder.path, **TINY), None)
    for setting in ("svsq", "temp", "spat"):
        task = Grounding(config.replace(setting=setting))
        samples = task.dataset("train").for_evaluation()
        batch = task.collate([samples[i] for i in range(3)])
        is_target = torch.arange(batch["real"].shape[1]) == batch["target"][:, None]
        right = is_target[:, None, :, None, None] & batch["positive"][:, :, None]
        # Padding scores highest of all, and must not be chosen.
        logits = torch.where(right, 5.0, -5.0).where(batch["valid"][:, None], 9.0)
        task.forward = lambda batch, logits=logits: {"logits": logits}
        rows = task.predict(batch)
        assert set(task.score(rows).values()) == {1}

    task.write_predictions(rows, torch.utils.data.Subset(samples, range(3)), Path("out.jsonl"))
    hit = {"clip": "b", "frame": 1, "time": 1.5, "box": [100, 50, 200, 150], "score": 0.9933}
    assert read("out.jsonl")[1] == {
        "id": "qb",
        "clip": "b",
        "sentence": "then a man waves",
        "roles": [
            {"role": "ARG0", "words": "a man", "boxes": [hit]},
            {"role": "V", "words": "waves", "boxes": []},
        ],
    }


def test_val_and_test_are_scored_apart_and_drawn_for_the_report(trained):
    run = Path(trained.run)
    assert samestep.evaluate(run, split="val") == pytest.approx(trained.metrics)
    assert samestep.evaluate(run, split="test", threshold=1)["accuracy"] == 0
    ids = [record["id"] for record in read(run / "predictions/test.jsonl")]
    assert ids == [f"test-{i:04}" for i in range(5)]
    assert [len(list(run.glob(f"pictures/{own}boxes-*.png"))) for own in ("", "test/")] == [4, 4]


def test_predict_reads_a_data_folder_but_not_videos_whose_features_it_cannot_make(
    trained, relations, small_folder
):
    samestep.predict(trained.run, [relations], out="found.jsonl", threshold=0)
    found = read("found.jsonl")
    assert len(found) == 36
    assert {hit["clip"] for hit in found[3]["roles"][0]["boxes"]} == {found[3]["clip"]}
    with pytest.raises(samestep.InputError, match=r"widths \(16, 16\), but this data has \(5, 6\)"):
        samestep.predict(trained.run, [small_folder.path], out="other.jsonl")
    Path("a.mp4").touch()
    with pytest.raises(samestep.InputError, match="cannot read raw videos"):
        samestep.predict(trained.run, ["a.mp4"], out="other.jsonl", sentence="[V: runs]")


def test_init_from_keeps_known_words_and_adds_new_ones_and_a_verb_head(trained, relations):
    settings = {"vocabulary": ["zebra", "cup"], "setting": "sep", "optimizer": {"lr": 0}, **ONCE}
    task = samestep.train(
        "grounding", data=relations, init_from=trained.run, steps=1, workers=0, **settings
    ).task
    source = samestep.load(trained.run)
    assert task.config.vocabulary == (*source.config.vocabulary, "zebra")
    old, new = (t.net.language.embedding.weight for t in (source, task))
    assert torch.equal(new[:-2], old[:-1]) and new[-2].any() and not new[-1].any()
    assert torch.equal(task.net.head[0].weight, source.net.head[0].weight)


def test_the_queries_clips_and_lists_that_training_does_not_use_are_named(small_folder, caplog):
    caplog.set_level("INFO")
    small_folder.queries[1]["roles"][0]["boxes"] = []
    small_folder.write()
    small_folder.write_clip("d")
    (small_folder.path / "val.jsonl").touch()
    Grounding.resolve(Grounding.Config(data=small_folder.path), None)
    assert "serve only as distractors: qb." in caplog.text
    assert "Skipped 1 clips that no query" in caplog.text and "names: d.npz." in caplog.text
    assert ": val.jsonl. All queries go into queries.jsonl" in caplog.text


def test_three_clips_without_validation_train(small_folder):
    result = samestep.train("grounding", data=small_folder.path, steps=2, **TINY)
    assert (result.status, result.task.config.batch_size) == ("finished", 3)


@pytest.mark.slow
def test_the_onnx_network_gives_the_scores_of_predict(trained):
    import onnxruntime

    samestep.export(trained.run, out="grounding.onnx")
    task = samestep.load(trained.run).eval()
    samples = task.predict_dataset([task.config.data])
    batch = task.collate([samples[i] for i in range(3)])
    batch["valid"][1, 0, :, 2] = False
    batch["words"][2, 3] = 1
    inputs = {key: batch[key].numpy() for key in ("words", "spans")}
    inputs |= {key: batch[key][:, 0].numpy() for key in ("features", "scene", "boxes", "valid")}
    (scores,) = onnxruntime.InferenceSession("grounding.onnx").run(None, inputs)
    with torch.no_grad():
        np.testing.assert_allclose(scores.max(-1), task.predict(batch)["score"][:, :, 0], atol=1e-5)


def test_a_training_clip_that_has_since_moved_to_val_is_not_scored(small_folder):
    small_folder.queries[2]["split"] = "val"
    small_folder.write()
    run = samestep.train("grounding", data=small_folder.path, setting="svsq", steps=1, **TINY).run
    small_folder.write_clip("d")
    small_folder.queries[0]["split"] = "val"
    small_folder.queries.append(small_folder.query("d") | {"split": "val"})
    small_folder.write()
    samestep.evaluate(run)
    assert [row["id"] for row in read(run / "predictions" / "val.jsonl")] == ["qc", "qd"]


def test_the_account_of_the_data_counts_queries_and_clips(trained):
    account = (trained.run / "data-account.txt").read_text()
    assert f" val {len(trained.task.dataset('val')):,}" in account.splitlines()[0]
    assert "Groups: " in account and "queries.jsonl: the boxes and the splits" in account
