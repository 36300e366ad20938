"""`export`: a run's weights as safetensors or for its original program, or its network as ONNX."""

import logging
import os
from pathlib import Path

import torch
from torch import Tensor

from samestep.api.inference import trained
from samestep.api.inputs import inputs_of
from samestep.api.metadata import metadata_of
from samestep.api.onnx_file import write_onnx
from samestep.api.resolution import Request, saved_request
from samestep.configuration.values import absolute
from samestep.engine.stored_weights import find_checkpoint
from samestep.engine.weights import load_checkpoint_weights
from samestep.errors import InputError
from samestep.randomness import borrowing_generators
from samestep.reporting.terminal import messages
from samestep.run.checkpoints import Checkpoint
from samestep.run.folder import RunFolder
from samestep.run.frozen import freezing_in
from samestep.run.outputs import drafting
from samestep.run.tensors import digest_of, write_tensors
from samestep.state_dicts import uncompiled
from samestep.task import Task

log = logging.getLogger(__name__)

_ONNX_IS_WHOLE = "ONNX holds the task's inference network"


def export(
    run: str | os.PathLike[str],
    /,
    out: str | os.PathLike[str],
    *,
    weights: str | int = "best",
    module: str | None = None,
    trained_only: bool = False,
    raw: bool = False,
    layout: str | None = None,
) -> Path:
    """Write `out`: .safetensors with the task's own key names, or .onnx for inference.

    module: export only this submodule, with the key names that it has by itself.
    trained_only: leave out the frozen weights and the buffers that are as they were at step 0.
    raw: with `optimizer.ema`, export the weights themselves instead of their average.
    layout: "original" writes a PyTorch file that the recipe's original program loads.
    """
    path, folder = absolute(Path(out)), RunFolder(absolute(Path(run))).require()
    suffix = path.suffix.lower()
    _check_format(out, suffix, layout)
    if suffix != ".safetensors" and (module is not None or trained_only):
        flag = "--trained-only" if trained_only else "--module"
        whole = "The original needs every tensor" if layout else _ONNX_IS_WHOLE
        raise InputError(f"{flag} goes with .safetensors. {whole}.")
    if path.is_dir():
        raise InputError(f"{out} is a folder. Name a file.")
    if path.is_relative_to(folder.checkpoints):
        raise InputError(f"{out} is inside the run's checkpoints. Name a file elsewhere.")
    with borrowing_generators(), messages(), drafting(path, inputs_of(folder, path)) as draft:
        if layout is not None:
            _to_original(folder, draft.path, weights, raw)
        elif suffix == ".onnx":
            asked = saved_request(folder.path)
            write_onnx(asked, _task_of(asked, weights, raw), draft.path)
        else:
            _to_safetensors(folder, draft.path, weights, module, trained_only, raw)
    return path


def _check_format(out: object, suffix: str, layout: str | None) -> None:
    is_ours = suffix in (".safetensors", ".onnx")
    if layout not in (None, "original"):
        raise InputError(f"There is no layout {layout!r}. Give --layout original, or leave it out.")
    if layout is None and not is_ours:
        raise InputError(
            f"Cannot tell the format of {out}. End its name in .safetensors or .onnx, or add "
            "--layout original."
        )
    if layout is not None and is_ours:
        raise InputError(f"--layout original writes a PyTorch file. Give {out} the ending .pth.")


def _to_original(folder: RunFolder, out: Path, weights: str | int, raw: bool) -> None:
    task = _task_of(saved_request(folder.path), weights, raw)
    parts = find_checkpoint(folder, int(task.step)).verify(["unused"]).read(["unused"])
    checkpoint = task.original_checkpoint(parts.get("unused", {}))
    # The format from before zip files is the one that every version of PyTorch reads.
    with out.open("wb") as file:
        torch.save(checkpoint, file, _use_new_zipfile_serialization=False)


def _task_of(asked: Request, weights: str | int, raw: bool) -> Task:
    task = trained(asked, weights)
    if raw:
        load_checkpoint_weights(task, find_checkpoint(asked.folder, int(task.step)), raw=True)
    return task


def _to_safetensors(
    folder: RunFolder,
    out: Path,
    weights: str | int,
    module: str | None,
    trained_only: bool,
    raw: bool,
) -> None:
    checkpoint = find_checkpoint(folder, weights)
    saved = {k: v.to_dense() for k, v in checkpoint.weights(raw).items() if isinstance(v, Tensor)}
    prefix = "" if module is None else uncompiled(f"{module}.")
    keys = [key for key in saved if uncompiled(key).startswith(prefix)]
    if not keys:
        known = dict.fromkeys(key.partition(".")[0] for key in map(uncompiled, saved) if "." in key)
        raise InputError(
            f"The task has no weights under {prefix[:-1]!r}. Its modules: {', '.join(known)}."
        )
    if trained_only:
        untouched = _untouched(saved, folder, checkpoint)
        if not (keys := [key for key in keys if key not in untouched]):
            raise InputError(
                f"Training has changed nothing under {module!r}. Leave out --trained-only, or "
                "name another module."
            )
    state = {uncompiled(key).removeprefix(prefix): saved[key] for key in keys}
    write_tensors(state, out, {"format": "pt"} | metadata_of(folder, checkpoint.progress))


def _untouched(state: dict[str, Tensor], folder: RunFolder, checkpoint: Checkpoint) -> set[str]:
    if (first := folder.read_record().first_weights) is not None:
        return {key for key in first.keys() & state.keys() if digest_of(state[key]) == first[key]}
    log.warning(
        f"{folder.path} has no record of its first weights. So the parameters that never had a "
        "gradient are left out, even if the task changed them itself, and all buffers are written."
    )
    never_trained = freezing_in(checkpoint.verify(["optimizer"]).read(["optimizer"]))[-2]
    # A tied matrix is listed under only one of its names.
    matrices = {
        digest_of(state[key]) for key in state.keys() & never_trained if state[key].ndim > 1
    }
    return {*never_trained, *(key for key in state if digest_of(state[key]) in matrices)}
