"""`replay`: any step's batch, and the cause of a step that was skipped."""

import logging
import os
from dataclasses import dataclass, field
from typing import Any

from samestep.api.resolution import layers_of, saved_request
from samestep.data import progress
from samestep.data.order import source_of
from samestep.engine import choices as choosing
from samestep.engine.diagnosis import Diagnosis, diagnose
from samestep.engine.stepper import dataset_of, identity_of, order_of
from samestep.engine.weights import build, give_first_weights
from samestep.engine.workbench import Workbench, choices_alone
from samestep.errors import InputError
from samestep.optim.schedules import total_steps
from samestep.reporting.terminal import messages
from samestep.run.checkpoints import Checkpoint, DamagedCheckpoint, checkpoint_path, saved_steps
from samestep.run.folder import RunFolder
from samestep.run.metrics import read_metrics

log = logging.getLogger(__name__)

_STAGES = {
    "data": "The batch itself holds non-finite values",
    "forward": "The forward pass goes non-finite",
    "loss": "The model's outputs are finite, but the loss is not",
    "backward": "The loss is finite, but its gradient is not",
}


@dataclass
class Replay:
    step: int
    indices: list[int]
    """The samples of the global batch, as indices of the training set."""
    sources: list[str | None]
    """Their files, where the dataset tells."""
    batch: Any = field(repr=False)
    """The global batch as `forward` got it, after `augment`."""
    culprits: list[int] = field(default_factory=list)
    """For a skipped step: the indices of the samples that went non-finite."""
    layer: str | None = None
    """For a skipped step: the first module that did."""
    diagnosis: str | None = None


def replay(run: str | os.PathLike[str], /, step: int, *words: str, **settings: Any) -> Replay:
    """Rebuild a step's batch. If the step was skipped, train up to it again and find out why.

    The run folder is not changed. Settings hold for this call: `data=` finds data that has moved.
    """
    with messages():
        asked = saved_request(run, layers_of(words, settings))
        folder, record = asked.folder, asked.folder.read_record()
        task = build(asked.target.kind, asked.config)
        dataset = dataset_of(task, "train")
        if record.samples is not None and identity_of(dataset) != (
            record.samples,
            record.fingerprint,
        ):
            raise InputError(
                f"The training data is not what {folder.path} trained on. Name that with data=."
            )
        order = order_of(task, dataset)
        if not 1 <= step <= (total := total_steps(asked.config, order.steps_per_epoch)):
            raise InputError(f"There is no step {step}. This run has steps 1 to {total}.")
        choices = choices_alone(task, record.choices)
        with choosing.applied(choices):
            skipped = any(
                r["step"] == step and r.get("skipped") for r in read_metrics(folder.metrics)
            )
            start = _nearest_checkpoint(folder, step)
            if skipped and start is None:
                give_first_weights(task)
            bench = Workbench(task, dataset, order, choices)
            if start is not None:
                bench.state.load_state_dict(start.read())
            found = None
            if skipped:
                done = start.progress["step"] if start else 0
                for number in progress(range(done + 1, step), f"Training from step {done}"):
                    bench.take(number)
                found = diagnose(bench, step)
            bench.divide(None)
            indices = bench.read(step).indices
            result = Replay(
                step, indices, [source_of(dataset, i) for i in indices], bench.augmented(step)[0]
            )
        if found is not None:
            result.culprits, result.layer = [indices[row] for row in found.rows], found.layer
            result.diagnosis = _describe(found, result)
        return result


def _nearest_checkpoint(folder: RunFolder, step: int) -> Checkpoint | None:
    for earlier in reversed([s for s in saved_steps(folder.checkpoints) if s < step]):
        try:
            return Checkpoint(checkpoint_path(folder.checkpoints, earlier)).verify()
        except DamagedCheckpoint as error:
            log.warning(str(error))
    return None


def _describe(found: Diagnosis, result: Replay) -> str:
    if found.stage is None:
        return (
            f"Step {result.step} was skipped, but is finite when taken again here. The run used "
            "other hardware or several processes, or its kernels are not repeatable."
        )
    text = f"Step {result.step} was skipped. {_STAGES[found.stage]}."
    if found.layer is not None:
        text += f" The first layer affected is {found.layer}."
    if len(found.rows) == len(result.indices) > 1:
        return f"{text} Every sample is affected, so look at the weights and the rate."
    named = [
        f"{result.indices[r]}{f' ({result.sources[r]})' if result.sources[r] else ''}"
        for r in found.rows
    ]
    return f"{text} It starts with sample {', '.join(named)}." if named else text
