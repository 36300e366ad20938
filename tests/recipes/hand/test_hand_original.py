"""The original's decoder and pixels, and an imported model's joints."""

import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
from helpers import cli, records
from torch import nn

import samestep
from samestep import InputError
from samestep.recipes.hand import Hand
from samestep.recipes.hand.mano import read_regressor

SMALL = {"backbone": "test_resnet", "image_size": 64, "drop_path": 0}


def epsilons(task):
    return {m.eps for m in task.net.decoder.modules() if isinstance(m, nn.LayerNorm)}


def test_new_runs_have_the_published_epsilon_and_released_presets_and_stored_runs_theirs(tiny):
    def resolved(preset, source=None):
        config = samestep.config("hand", preset=preset, data=tiny["data"], **SMALL)
        return epsilons(Hand(Hand.resolve(config, source)))

    assert [resolved(name) for name in (None, "published")] == [{1e-5}] * 2
    assert [resolved(name) for name in ("small", "demo", "original")] == [{1e-6}] * 3

    settings = tiny | SMALL | {"preset": None, "pretrained": False, "steps": 2}
    run = samestep.train("hand", **settings, stop_after=1).run
    assert epsilons(samestep.load(run)) == {1e-5}
    for name, line in (("config.yaml", r"\nnorm_eps: .*"), ("run.json", r'\n *"norm_eps": .*')):
        (run / name).write_text(re.sub(line, "", (run / name).read_text()))  # As 0.1 wrote it.
    resumed = samestep.train("hand", **settings)
    assert (resumed.run, epsilons(resumed.task)) == (run, {1e-6})
    assert resolved(None, samestep.config(run)) == {1e-6}


def test_the_weighted_terms_in_the_log_add_up_to_the_loss(tiny):
    (record,) = records(samestep.train("hand", **tiny | {"steps": 1, "decoder_depth": 2}).run)
    weighted = [record[f"loss_{name}_weighted"] for name in ("uv", "joints", "vertices")]
    plain = [record["loss_uv"], 10 * record["loss_joints"], 10 * record["loss_vertices"]]
    assert weighted == pytest.approx(plain) and sum(weighted) == pytest.approx(record["loss"])


def import_small(**settings):
    torch.manual_seed(0)
    task = Hand(Hand.Config(data=".", pixels="original", norm_eps=1e-5, **SMALL | settings)).eval()
    torch.save(checkpoint := task.original_checkpoint({}), "epoch_200")
    samestep.import_run("hand", "epoch_200", **SMALL, workers=0, out="run")
    return task, checkpoint["state_dict"]


def test_a_deeper_decoder_equals_pytorchs_layers_and_the_gain_goes_into_the_weights():
    task, state = import_small(decoder_depth=[1, 3, 2], head_gain=0.25)
    imported, images = samestep.load("run"), 255 * torch.rand(2, 3, 64, 64)
    assert (imported.config.decoder_depth, imported.config.head_gain) == ((1, 3, 2), 1)
    for name in ("uv", "vertices"):
        torch.testing.assert_close(imported.net(images)[name], task.net(images)[name])

    names = {"token_mixer": "self_attn", "mlp.fc": "linear"}
    stage, tokens = imported.net.decoder.stages[1], 0.01 * torch.randn(2, 84, 256)
    x = stage.narrow(tokens + stage.embedding)
    for number in range(3):
        layer = nn.TransformerEncoderLayer(
            128, 4, 512, 0, "gelu", batch_first=True, norm_first=True
        )
        prefix = f"mesh_head.encoder_2.{number}."
        own = {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}
        layer.load_state_dict(
            {re.sub("|".join(names), lambda m: names[m[0]], k): v for k, v in own.items()}
        )
        x = layer(x)
    torch.testing.assert_close(stage(tokens), stage.grow(x.mT).mT)


def write_mano(sparse=True, protocol=2):
    weights = np.random.default_rng(0).dirichlet(np.ones(778), 16)
    weights = np.where(weights > 0.004, weights, 0)
    weights /= weights.sum(1, keepdims=True)
    regressor = scipy.sparse.csc_matrix(weights) if sparse else weights
    model = {"J_regressor": regressor, "f": np.array([[0, 1, 777]], np.uint32)}
    Path("MANO_RIGHT.pkl").write_bytes(pickle.dumps(model, protocol))
    return weights


@pytest.mark.parametrize(("sparse", "protocol"), [(True, 0), (True, 2), (False, 4)])
def test_manos_joints_come_in_freihands_order(sparse, protocol):
    weights = write_mano(sparse, protocol)
    found = read_regressor(Path("MANO_RIGHT.pkl"), 778)
    assert found[[4, 8, 12, 16, 20]].argmax(1).tolist() == [744, 320, 443, 555, 672]
    np.testing.assert_array_equal(found[[0, 1, 5, 9, 13, 17]], weights[[0, 13, 1, 4, 10, 7]])
    with pytest.raises(InputError, match="the model has 40"):
        read_regressor(Path("MANO_RIGHT.pkl"), 40)


def test_an_imported_model_predicts_a_mesh_and_with_mano_its_joints(hands, caplog):
    import_small()
    photo = hands / "evaluation/rgb/00000000.jpg"
    plain = samestep.predict("run", photo, out="plain")
    written = json.loads(Path("plain/00000000.json").read_text())
    assert written["joints"] is None and len(written["pixels"]) == 21 and "mano=" in caplog.text

    weights = torch.from_numpy(write_mano()).float()
    rows = samestep.predict("run", photo, "mano=MANO_RIGHT.pkl", out="rooted")
    torch.testing.assert_close(
        rows["vertices"], plain["vertices"] - weights[4] @ plain["vertices"][0]
    )
    torch.testing.assert_close(rows["joints"][0, 0], weights[0] @ rows["vertices"][0])
    assert "f 1 2 778" in Path("rooted/00000000.obj").read_text()
    for attempt in (
        lambda: samestep.evaluate("run", data=hands),
        lambda: samestep.export("run", "a.onnx"),
    ):
        with pytest.raises(InputError, match="mano=MANO_RIGHT"):
            attempt()


def test_meshes_give_an_imported_model_its_joints(tiny):
    trained = samestep.train("hand", **tiny | {"pixels": "original", "norm_eps": 1e-5})
    file = samestep.export(trained.run, "hand.pth", layout="original")
    samestep.import_run("hand", file, **SMALL, out="bare")
    assert samestep.evaluate("bare", data=tiny["data"]) == pytest.approx(trained.metrics, rel=1e-3)
    samestep.import_run("hand", file, **SMALL, data=tiny["data"], out="fitted")
    tuned = samestep.train("hand", **tiny | {"init_from": "bare", "steps": 1}).task
    for task in (samestep.load("fitted"), tuned):
        assert torch.equal(task.net.regressor, trained.task.net.regressor)
    assert (tuned.config.pixels, epsilons(tuned)) == ("original", {1e-5})


@pytest.mark.slow
def test_fastvit_trains_on_a_cpu(tiny):
    """Its first layer ends the process if it gets channels-last pictures there."""
    settings = tiny | {"backbone": "fastvit_t8", "batch_size": 2, "steps": 1, "device": "cpu"}
    done = cli(
        "train",
        "hand",
        *(
            f"{key}={json.dumps(value, default=str)}".replace('"', "")
            for key, value in settings.items()
        ),
    )
    assert done.returncode == 0, done.stderr
