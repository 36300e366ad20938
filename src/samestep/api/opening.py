"""Creates a run folder, or checks that the request continues the run in it."""

import logging
import platform
import shlex
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import pydantic
import torch

from samestep.api import definitions, targets
from samestep.api.changes import changed_source, is_more_patient
from samestep.api.resolution import Request, saved_request
from samestep.cluster.sbatch import SETTINGS_FILE
from samestep.configuration import resuming
from samestep.configuration.config_file import saved_config, to_yaml
from samestep.configuration.layers import explained, with_absolute_paths
from samestep.configuration.values import computed_changes
from samestep.data.messages import some
from samestep.derivation import Stream, derive
from samestep.durations import to_steps
from samestep.engine.runtime import note_auto_choices
from samestep.errors import InputError
from samestep.loading.order import steps_per_epoch
from samestep.optim.schedules import total_steps
from samestep.randomness import seed_host
from samestep.reporting.terminal import FILE_ONLY
from samestep.run.files import staging, write_text, writing
from samestep.run.folder import Record, RunFolder, Summary
from samestep.run.lock import Lock
from samestep.settings import Config, flatten

log = logging.getLogger(__name__)

DEMO_DATA = "demo-data"


def make_room(request: Request) -> None:
    """`--fresh`: move the run aside, whole."""
    folder = request.folder
    if not folder.exists():
        return
    if (source := request.config.init_from) and source.is_relative_to(folder.path):
        raise InputError(
            "--fresh would move init_from away. Name another folder with run= instead."
        )
    if Path.cwd().is_relative_to(folder.path):
        raise InputError(
            "--fresh would move the working folder away. Give it from outside the run."
        )
    needed = [path for path in flatten(request.config).values() if isinstance(path, Path)]
    with Lock(folder.path):
        aside = folder.move_aside([*needed, *filter(None, [request.target.file])])
    log.info(f"The earlier run is now {aside}")


def open_run(request: Request) -> tuple[Config, bool]:
    """Returns the settings to train with, and whether the run is finished already."""
    folder = request.folder
    if not (folder.exists() and (folder.has_trained() or request.saved)):
        return _create(request), False
    folder.refuse_if_imported()
    record = folder.read_record()
    if targets.name_of(record.task) != request.target.name:
        raise resuming.refusal(folder.path, [f"task: {record.task} → {request.target.reference}"])

    def length(config: Config) -> int:
        return total_steps(config, steps_per_epoch(record.samples or 0, old.batch_size))

    old, summary = saved_config(folder, request.target.kind.Config), folder.read_summary()
    planned = summary.steps or length(old)  # An extension counts once it has begun to train.
    config = resuming.continued(
        folder.path,
        old,
        request.config,
        record.requested,
        new_is_resolved=request.saved,
        is_long_enough=lambda new: length(new) >= planned,
    )
    goes_on = length(config) > planned or (summary.step < planned and is_more_patient(config, old))
    return config, summary.status == "finished" and not goes_on


def save_settings(request: Request, config: Config) -> None:
    """In such an order that, whichever write fails, the same command still asks for the change."""
    folder, summary = request.folder, request.folder.read_summary()
    record = folder.read_record()
    old = saved_config(folder, request.target.kind.Config) if folder.config.exists() else config
    if record.auto is None:
        _complete(record, old, summary)
        folder.write_record(record)
    if summary.status == "finished":
        folder.write_summary(summary.model_copy(update={"status": "stopped"}))
    remembered = config.replace(run=None, stop_after=None, time_limit=None)
    write_text(folder.config, to_yaml(remembered, request.target.reference, inside=folder.path))
    # The run may have been extended, or its data or source moved.
    record.requested |= computed_changes(old, config)
    record.task = request.target.reference
    folder.write_record(record)


def _complete(record: Record, old: Config, summary: Summary) -> None:
    """Add what samestep 0.1 did not record, before the settings that tell it are replaced."""
    note_auto_choices(record, old)
    if old.checkpoint.keep_every is not None and record.samples:
        per_epoch = steps_per_epoch(record.samples, old.batch_size)
        total = summary.steps or total_steps(old, per_epoch)
        record.keep_every = to_steps(old.checkpoint.keep_every, per_epoch, total)


def refuse_other_peoples_files(folder: RunFolder) -> None:
    if folder.record.exists():
        return
    ours = [folder.config, folder.metrics, folder.checkpoints, folder.summary, folder.report]
    ours += [folder.predictions, folder.pictures]
    if not (folder.path / SETTINGS_FILE).exists():  # `submit` takes the snapshot ahead of the job.
        ours.append(folder.code)
    if taken := [path.name for path in ours if path.exists()]:
        raise InputError(
            f"{folder.path} holds files that a run would overwrite: {', '.join(taken)}. Name "
            "another folder with run=."
        )


def _create(request: Request) -> Config:
    folder, target = request.folder, request.target
    refuse_other_peoples_files(folder)
    if folder.has_trained():
        raise InputError(
            f"{folder.config} is missing. Put it back, or name another folder with run=."
        )
    _write_demo_data(request)
    defined = definitions.digests(target)
    config = resolved(request)
    requested = resuming.requested(request.config, config)
    folder.write_record(Record(task=target.reference, requested=requested, definitions=defined))
    target.copy_source(folder.code)
    folder.write_summary(Summary())
    folder.config.unlink(missing_ok=True)
    save_settings(request, config)
    return config


def _write_demo_data(request: Request) -> None:
    data = request.folder.path / DEMO_DATA
    if getattr(request.config, "data", None) != data or data.exists():
        return
    log.info("Generating the demo's data.")
    with writing(data), staging(data.with_name(f".{DEMO_DATA}.partial")) as staged:
        seed_host(derive(Stream.DEMO))
        request.target.kind.write_demo_data(staged)
        staged.rename(data)


def resolved(request: Request) -> Config:
    """The settings after the task has looked at its data."""
    kind = request.target.kind
    source = _source(request.config.init_from)
    seed_host(derive(request.config.seed, Stream.DATASET))
    try:
        config = kind.resolve(request.config, source)
    except pydantic.ValidationError as error:
        raise explained(error, kind.Config) from error
    if not isinstance(config, kind.Config):
        raise InputError(f"{kind.__name__}.resolve must return the config: config.replace(...).")
    return with_absolute_paths(kind.Config, config)


def _source(init_from: Path | None) -> Config | None:
    if init_from is None:
        return None
    if not init_from.exists():
        raise InputError(
            f"init_from={init_from} does not exist. Name a run, a checkpoint or a file."
        )
    inside = [p.parent for p in init_from.parents[:2] if p.name == "checkpoints"]
    for path in (init_from, *inside):
        if RunFolder(path).exists():
            try:
                return saved_request(path).config
            except InputError as error:
                log.warning(f"Only the weights of {path} are used, not its settings. {error}")
    return None


def describe_start(request: Request) -> None:
    target, code = request.target, request.folder.code
    versions = f"samestep {version('samestep')}, torch {torch.__version__}"
    for line in (
        shlex.join(sys.argv),
        f"{versions}, Python {platform.python_version()}",
        f"{platform.platform()}, host {platform.node()}",
        f"git: {_git_state(target.file)}",
    ):
        log.info(line, extra=FILE_ONLY)
    if target.file is not None and target.file.is_relative_to(code):
        log.info(f"Running the snapshot in {code}")
    elif (request.saved or request.folder.has_trained()) and (changed := changed_source(request)):
        log.warning(
            f"The source has changed since the run began: {some(changed, 8)}. The new source is "
            + (f"used; {code} has the old." if code.exists() else "used.")
        )


def _git_state(file: Path | None) -> str:
    command = ["git", "--no-optional-locks", "status", "--porcelain=2", "--branch", "-uno"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        folder = file.parent if file else None
        lines = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace", timeout=10
        ).stdout.splitlines()
        edits = sum(not line.startswith("#") for line in lines)
        return f"{lines[0].split()[-1]} on {lines[1].split()[-1]}, {edits} file(s) modified"
    return "none"
