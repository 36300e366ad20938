import json
from pathlib import Path

import pytest
import torch
from helpers import last_state
from safetensors.torch import load_file
from tasks import Plain
from torch import nn

import samestep


class Mixed(Plain):
    """Every way in which a tensor can change, or stay as it is."""

    def layers(self, width):
        names = ["base", "tied", "thawed", "refrozen", "follower"]
        net = nn.Sequential()
        for name in names:
            net.add_module(name, nn.Linear(6, 6, bias=False).requires_grad_(name == "refrozen"))
        net.tied.weight = net.base.weight
        net.add_module("norm", nn.BatchNorm1d(6, affine=False))
        net.add_module("head", nn.Linear(6, 5, bias=False))
        net.register_buffer("constant", torch.ones(3))
        return net

    def after_step(self, output):
        self.net.follower.weight.data.mul_(0.99)
        self.net.thawed.requires_grad_(bool(self.step >= 2))
        self.net.refrozen.requires_grad_(bool(self.step < 2))


def exported(run="a", **options):
    return load_file(samestep.export(run, "out.safetensors", **options))


def test_trained_only_writes_exactly_what_differs_from_the_first_weights(toy):
    torch.manual_seed(0)
    first = Mixed(Mixed.Config()).state_dict()
    samestep.train(Mixed, run="a", stop_after=3)
    toy(INIT=5)
    last = samestep.train(Mixed, run="a").task.state_dict()
    changed = {key: value for key, value in last.items() if not torch.equal(value, first[key])}
    assert last.keys() - changed.keys() == {"net.base.weight", "net.tied.weight", "net.constant"}
    torch.testing.assert_close(exported(trained_only=True), changed, rtol=0, atol=0)
    assert exported(trained_only=True, module="net.head").keys() == {"weight"}
    with pytest.raises(samestep.InputError, match=r"changed nothing under 'net\.base'"):
        exported(trained_only=True, module="net.base")
    with pytest.raises(samestep.InputError, match=r"--trained-only goes with \.safetensors"):
        samestep.export("a", "a.onnx", trained_only=True)


def test_a_run_without_a_record_of_its_first_weights_goes_by_gradients_and_says_so(capsys):
    samestep.train(Mixed, run="a")
    record = json.loads(Path("a/run.json").read_text())
    del record["first_weights"]
    Path("a/run.json").write_text(json.dumps(record))
    layers = {key.split(".")[1] for key in exported(trained_only=True)}
    assert layers == {"thawed", "refrozen", "norm", "head", "constant"}
    assert "no record of its first weights" in capsys.readouterr().err


def test_raw_exports_the_weights_instead_of_their_average():
    samestep.train(Plain, run="a", optimizer={"ema": 0.9})
    torch.testing.assert_close(exported(raw=True), last_state("a", "model"), rtol=0, atol=0)
    torch.testing.assert_close(exported(), last_state("a", "ema"), rtol=0, atol=0)


@pytest.mark.slow
def test_raw_holds_for_onnx_too():
    runtime = pytest.importorskip("onnxruntime")

    class Exported(Plain):
        def inference_network(self):
            return samestep.InferenceNetwork(self.net, {"x": torch.ones(2, 6)}, ["y"])

    task, x = samestep.train(Exported, run="a", optimizer={"ema": 0.9}).task, torch.ones(3, 6)
    task.load_state_dict(last_state("a", "model"))
    session = runtime.InferenceSession(samestep.export("a", "a.onnx", raw=True))
    torch.testing.assert_close(torch.tensor(session.run(None, {"x": x.numpy()})[0]), task.net(x))
