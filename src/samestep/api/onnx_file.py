"""Writes a task's inference network as ONNX, and checks it against PyTorch."""

import json
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch

from samestep.api.metadata import without_paths
from samestep.api.resolution import Request
from samestep.configuration.values import computed
from samestep.errors import RunError, require
from samestep.nested import tensors_in
from samestep.task import InferenceNetwork, Task

log = logging.getLogger(__name__)

_TOLERANCE = 1e-3  # Of an output's largest value.


def write_onnx(asked: Request, task: Task, out: Path) -> None:
    for library in ("onnx", "onnxscript", "onnxruntime"):
        require(library, "onnx")
    network = task.inference_network()
    network.module.eval()
    batch = torch.export.Dim.DYNAMIC
    with warnings.catch_warnings(action="ignore"):
        program: Any = torch.onnx.export(
            network.module,
            tuple(network.inputs.values()),
            input_names=list(network.inputs),
            output_names=list(network.outputs),
            dynamic_shapes=tuple({0: batch} for _ in network.inputs),
            dynamo=True,
            verbose=False,
        )
    program.model.metadata_props.update(
        task=asked.target.name,
        step=str(int(task.step)),
        preprocessing=network.preprocessing,
        settings=json.dumps(without_paths(computed(asked.config))),
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # Stack traces, with this machine's paths.
    program.save(out)  # Weights too large for one file of this format go beside it.
    _compare_with_onnxruntime(network, out)
    for beside in set(out.parent.iterdir()) - {out}:
        log.info(f"The weights are in {beside.name}, which must stay beside {out.name}.")


def _compare_with_onnxruntime(network: InferenceNetwork, path: Path) -> None:
    with torch.no_grad():
        expected = tensors_in(network.module(*network.inputs.values()))
    runtime = require("onnxruntime", "onnx")
    session = runtime.InferenceSession(path, providers=["CPUExecutionProvider"])
    feed = {entry.name: network.inputs[entry.name].numpy() for entry in session.get_inputs()}
    for name, want, got in zip(network.outputs, expected, session.run(None, feed), strict=True):
        want_array = want.double().numpy()
        scale = np.abs(want_array[np.isfinite(want_array)]).max(initial=1e-6)
        if not np.allclose(got, want_array, rtol=0, atol=_TOLERANCE * scale, equal_nan=True):
            raise RunError(
                f"The exported network's {name!r} is up to {np.abs(got - want_array).max():.3g} "
                "off PyTorch's, so it was not written. Look for Python control flow or randomness "
                "in it."
            )
    log.info("onnxruntime gives the same outputs as PyTorch.")
