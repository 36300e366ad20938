import argparse
import collections
import enum
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from tasks import Plain
from torch import nn
from torch.utils.data import DataLoader

import samestep
from samestep.run.foreign import read_file

FORMATS = [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}]


def assert_starts_from(path, weights):
    result = samestep.train(Plain, "optimizer.lr=0", seed=1, steps=1, init_from=path)
    torch.testing.assert_close(result.task.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.slow
def test_init_from_reads_a_lightning_checkpoint_with_paths_among_its_hyperparameters():
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def __init__(self, root, options, scale):
            super().__init__()
            self.save_hyperparameters()
            self.net = Plain(Plain.Config()).net

        def training_step(self, batch):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module = Module(Path("data"), argparse.Namespace(out=Path("/out")), np.float64(1))
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False)
    trainer.fit(module, DataLoader(torch.ones(2, 6)))
    path = trainer.checkpoint_callback.best_model_path
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    assert_starts_from(path, module.state_dict())


@pytest.mark.parametrize("options", FORMATS)
def test_objects_beside_the_weights_need_not_be_installed(options, monkeypatch):
    library = types.ModuleType("uninstalled")
    for name, base in {"Settings": dict, "Items": list, "Node": object}.items():
        setattr(library, name, type(name, (base,), {"__module__": "uninstalled"}))
    library.Mode = enum.Enum("Mode", "FAST", module="uninstalled")
    node = library.Node()
    node.parent, node.content = node, collections.defaultdict(list, {library.Mode.FAST: {1}})
    others = [library.Settings(a=node), library.Items([1]), library.Items([1, 2]), np.ones(2)]
    others += [nn.Linear(2, 2), argparse.Namespace(root=Path("data/x")), b"bytes"]
    weights = Plain(Plain.Config()).state_dict()
    with monkeypatch.context() as installed:
        installed.setitem(sys.modules, "uninstalled", library)
        torch.save({"state_dict": weights, "others": others}, "a.ckpt", **options)
    assert_starts_from("a.ckpt", weights)
    arguments = read_file(Path("a.ckpt"))["others"][-2]
    assert arguments.name == "argparse.Namespace"
    assert Path(*arguments.state["root"].arguments) == Path("data/x")


def test_tensors_keep_their_types_and_views_beside_such_objects():
    whole = torch.arange(12.0).view(3, 4)
    tensors = [whole.t(), whole[1:, ::2], whole.bfloat16(), whole.to(torch.uint16), whole > 3]
    torch.save([[*tensors, nn.Parameter(whole)], Path("x")], "a.pt")
    torch.testing.assert_close(read_file(Path("a.pt"))[0], [*tensors, whole], rtol=0, atol=0)


@pytest.mark.parametrize("options", FORMATS)
@pytest.mark.parametrize(
    "call", [(open, ("made", "w")), (os.mkdir, ("made",)), (exec, ("open('made', 'w').close()",))]
)
def test_a_pickle_that_would_make_a_file_does_not(call, options):
    class Making:
        def __reduce__(self):
            return call

    weights = Plain(Plain.Config()).state_dict()
    torch.save({"state_dict": weights, "hyper_parameters": Making()}, "beside.ckpt", **options)
    assert_starts_from("beside.ckpt", weights)
    torch.save({"state_dict": {**weights, "net.0.bias": Making()}}, "inside.ckpt", **options)
    with pytest.raises(samestep.InputError, match=f"holds more than tensors.*{call[0].__name__}"):
        samestep.train(Plain, init_from="inside.ckpt")
    assert not Path("made").exists()
    torch.load("beside.ckpt", weights_only=False)
    assert Path("made").exists()


def test_torchscript_is_never_loaded(monkeypatch):
    if not hasattr(torch.jit, "script"):
        pytest.skip("this PyTorch has no TorchScript")
    torch.jit.save(torch.jit.script(nn.Linear(2, 2)), "a.pt")
    monkeypatch.setattr(torch.jit, "load", lambda *_, **__: pytest.fail("it was loaded"))
    with pytest.raises(samestep.InputError, match="holds more than tensors"):
        samestep.train(Plain, init_from="a.pt")
