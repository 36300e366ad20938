"""Building a task and giving it weights: its first ones, or those of a checkpoint."""

import logging
from pathlib import Path

import torch
from torch import Tensor

from samestep._torch import as_if_alone
from samestep.cluster.world import World
from samestep.engine.names import check_members, check_nothing_is_hidden, explaining_clashes
from samestep.engine.progress import Progress
from samestep.errors import InputError
from samestep.optim.freezing import Freezing
from samestep.randomness import Stream, derive, seed_host
from samestep.run.checkpoints import Checkpoint, DamagedCheckpoint, is_incomplete
from samestep.run.folder import RunFolder
from samestep.run.foreign import read_state_dict
from samestep.run.steps import saved_steps, step_path
from samestep.run.trees import put_together, take_apart
from samestep.settings import Config
from samestep.state_dicts import load_own
from samestep.task import Task, has_original

log = logging.getLogger(__name__)


def build(kind: type[Task], config: Config) -> Task:
    seed_host(derive(config.seed, Stream.BUILD))
    torch.manual_seed(config.seed)  # As a plain script would, so that it gets the same weights.
    with explaining_clashes(kind):
        task = kind(config)
    check_members(task)
    return task


def give_first_weights(task: Task) -> None:
    check_nothing_is_hidden(task)
    seed_host(derive(task.config.seed, Stream.INITIALIZE))
    with as_if_alone():
        task.initialize()
        if task.config.init_from is not None:
            _take_weights_of(task, task.config.init_from)


def share_first_weights(task: Task, world: World, device: torch.device) -> None:
    """Give every rank the state of rank 0, which alone has called `give_first_weights`."""
    if world.size == 1:
        return
    own: dict[str, Tensor] = {}
    tree, freezing = take_apart(task.state_dict(), own), Freezing(task)
    kinds = {name: (tensor.shape, tensor.dtype) for name, tensor in own.items()}
    tree, kinds, frozen = world.from_main(lambda: (tree, kinds, freezing.frozen))
    shared = {}
    for name, (shape, dtype) in kinds.items():
        flat = torch.empty(shape.numel(), dtype=dtype, device=device)
        if world.is_main:
            flat.copy_(own[name].flatten())
        world.broadcast(flat.view(torch.uint8))
        shared[name] = None if world.is_main else flat.view(shape).cpu()
    if not world.is_main:
        load_own(task, put_together(tree, shared), device)  # type: ignore[arg-type]
        freezing.freeze_only(frozen)


def _take_weights_of(task: Task, path: Path) -> None:
    state = read_weights(path)
    try:
        task.load_weights(state)
    except (RuntimeError, KeyError, InputError) as error:
        message = str(error)
        if not isinstance(error, InputError):
            message = (
                f"The weights in init_from={path} do not fit {type(task).__name__}: {error}\nGive "
                "the same model settings, or override load_weights to take a part of them."
            )
        if has_original(type(task)) and path.is_file():
            message += (
                " For an export or the original program's file, `samestep import` makes a run."
            )
        raise InputError(message) from error


def load_checkpoint_weights(task: Task, checkpoint: Checkpoint, raw: bool = False) -> None:
    weights = checkpoint.weights(raw, in_pieces=True)
    try:
        load_own(task, weights, task.step.device)
    except RuntimeError as error:
        raise misfit(checkpoint, error) from error
    set_clock(task, Progress.model_validate(checkpoint.progress))


def set_clock(task: Task, progress: Progress) -> None:
    task.step.fill_(progress.step)
    task.progress.fill_(progress.step / progress.steps)


def misfit(checkpoint: Checkpoint, error: Exception) -> InputError:
    return InputError(
        f"{checkpoint.path} does not fit the model: {error}\nThe model's code or settings must be "
        "as they were; the run's code/ folder and config.yaml hold both."
    )


def find_checkpoint(folder: RunFolder, weights: str | int) -> Checkpoint:
    """`weights` is "best", "last" or a step."""
    steps = saved_steps(folder.checkpoints)
    if not steps:
        raise InputError(
            f"{folder.path} has no checkpoint yet. `samestep train {folder.path}` trains it."
        )
    if weights in ("best", "last"):
        newest = _newest_readable(folder, steps, weights_too=weights == "last")
        best = Progress.model_validate(newest.progress).best_step
        if weights == "last":
            return newest
        # A validation made up for after a resume is in the summary before any checkpoint has it.
        if (summary := folder.read_summary()).status == "finished" and summary.best_step in steps:
            best = summary.best_step or best
        weights = best
    if not str(weights).isdecimal() or int(weights) not in steps:
        raise InputError(
            f"{folder.path} has no weights {weights!r}. Choose best, last, or one of the saved "
            f"steps: {', '.join(map(str, steps))}."
        )
    try:
        return Checkpoint(step_path(folder.checkpoints, int(weights))).verify(["model", "ema"])
    except DamagedCheckpoint as error:
        raise DamagedCheckpoint(
            f"{error} Choose other weights; the saved steps are {steps}."
        ) from None


def _newest_readable(folder: RunFolder, steps: list[int], weights_too: bool) -> Checkpoint:
    for step in reversed(steps):
        try:
            checkpoint = Checkpoint(step_path(folder.checkpoints, step))
            return checkpoint.verify(["model", "ema"] if weights_too else [])
        except DamagedCheckpoint as error:
            if step == steps[0]:
                raise
            log.warning(f"{error} Trying the one before.")
    raise AssertionError("there is at least one step")


def read_weights(path: Path) -> dict[str, Tensor]:
    """From a run folder (its best), a checkpoint, safetensors, or a PyTorch file."""
    if (path / "manifest.json").is_file():
        return Checkpoint(path).weights()
    if path.is_dir():
        return find_checkpoint(RunFolder(path).require(), "best").weights()
    if not path.is_file():
        raise InputError(f"init_from={path} does not exist. Name a run, a checkpoint or a file.")
    if (path.parent / "manifest.json").is_file() and path.parent.name.startswith("step-"):
        checkpoint = Checkpoint(path.parent).verify([part := path.name.partition(".")[0]])
        if part == "model" and is_incomplete(path):
            return checkpoint.weights(raw=True)
    if path.suffix.lower() == ".safetensors" and is_incomplete(path):
        raise InputError(
            f"init_from={path} lacks the frozen weights or the other shards that are stored beside "
            "it. Name the checkpoint in its run, or a file from `samestep export`."
        )
    return read_state_dict(path)
