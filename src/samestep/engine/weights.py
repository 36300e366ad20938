"""Building a task and giving it weights: its first ones, or those of a checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from samestep._torch import as_if_alone
from samestep.cluster.world import World
from samestep.derivation import Stream, derive
from samestep.engine.names import check_members, check_nothing_is_hidden, explaining_clashes
from samestep.engine.progress import Progress
from samestep.engine.stored_weights import read_weights
from samestep.errors import InputError
from samestep.optim.freezing import Freezing
from samestep.randomness import seed_host
from samestep.run.checkpoints import Checkpoint
from samestep.run.trees import put_together, take_apart
from samestep.settings import Config
from samestep.state_dicts import load_own
from samestep.task import Task, has_original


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
