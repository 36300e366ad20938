"""Says what has changed since a run was trained, so that its results are not taken for new ones."""

import logging
import math
from collections.abc import Iterator

from samestep.api import definitions
from samestep.api.resolution import Request
from samestep.configuration.config_file import saved_config
from samestep.data.messages import some
from samestep.engine.identity import note_training_data, validation_identity
from samestep.engine.weights import build
from samestep.loading.splits import dataset_of
from samestep.run import snapshot
from samestep.settings import Config

log = logging.getLogger(__name__)


def changed_source(request: Request) -> list[str]:
    """Files, a notebook's classes and functions, and variables that the task reads."""
    target, folder = request.target, request.folder
    names = definitions.changed(target, folder.read_record().definitions)
    if target.file is None or not folder.code.exists() or target.file.is_relative_to(folder.code):
        return names
    return snapshot.changed(target.file, target.root, folder.code) + names


def describe_finished(request: Request, config: Config, with_data: bool) -> None:
    """`config` is what the run would now be trained with."""
    changes = list(_changed_choice(request, config))
    if source := changed_source(request):
        changes.append(f"the source: {some(source, 8)}")
    if with_data:
        changes += _changed_data(request, config)
    path = request.folder.path
    if changes:
        log.warning(
            f"{path} is finished, and these are its old results. What has changed since it began:"
            + "".join(f"\n  {change}" for change in changes)
            + "\nTo train anew, name another folder with run=, or give --fresh."
        )
    else:
        log.info(f"{path} is finished. A longer steps= extends it, and --fresh starts again.")


def is_more_patient(new: Config, old: Config) -> bool:
    return (new.evaluate.patience or math.inf) > (old.evaluate.patience or math.inf)


def _changed_choice(request: Request, config: Config) -> Iterator[str]:
    """The settings by which the best weights were chosen."""
    old = saved_config(request.folder, type(config))
    names = ["best", "every", "samples"] + ["patience"] * is_more_patient(old, config)
    for name in names:
        if (was := getattr(old.evaluate, name)) != (now := getattr(config.evaluate, name)):
            yield f"evaluate.{name}: {was} → {now}"


def _changed_data(request: Request, config: Config) -> Iterator[str]:
    record = request.folder.read_record()
    try:
        task = build(request.target.kind, config)
        if note_training_data(record, dataset_of(task, "train")):
            yield "the training data"
        if record.validation not in (None, validation_identity(dataset_of(task, "val"))):
            yield "the validation data"
    except Exception as error:  # A finished run does not need its data.
        log.info(f"Whether the data has changed is not known: {error}")
