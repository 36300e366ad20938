"""`load`, `evaluate` and `predict`: using a trained run."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from samestep.api.inputs import inputs_of
from samestep.api.resolution import Request, layers_of, saved_request
from samestep.api.targets import allowed_during_import
from samestep.cluster.rendezvous import join
from samestep.configuration.values import absolute, computed_changes, map_paths, plain
from samestep.data.messages import progress
from samestep.data.sampling.views import source_of
from samestep.durations import to_seconds
from samestep.engine.evaluation.evaluator import Evaluation
from samestep.engine.evaluation.predictions import write_pictures, write_predictions
from samestep.engine.evaluation.sets import Evaluations, Evaluators
from samestep.engine.runtime import needs_plain_layout, set_memory_format, single_process_runtime
from samestep.engine.stored_weights import find_checkpoint
from samestep.engine.weights import build, load_checkpoint_weights
from samestep.errors import InputError, RunError
from samestep.loading.splits import Sets, check_dataset, sets_of
from samestep.randomness import borrowing_generators
from samestep.reporting.html import write_report
from samestep.reporting.terminal import messages, shortened
from samestep.run.scores import save_scores
from samestep.settings import Config, flatten
from samestep.task import Task, overrides

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]

SPLITS = ("val", "test", "train")


def load(run: PathLike, /, weights: str | int = "best", *, task: type[Task] | None = None) -> Any:
    """The trained task, on the CPU and in eval mode.

    weights: "best", "last" or a step. With `optimizer.ema`, they are the averaged ones.
    task: its class, where that cannot be imported (it was defined in a notebook).
    """
    with borrowing_generators(), messages(), allowed_during_import():
        return trained(saved_request(run, task=task), weights)


def trained(asked: Request, weights: str | int) -> Task:
    checkpoint = find_checkpoint(asked.folder, weights)
    task = build(asked.target.kind, asked.config)
    load_checkpoint_weights(task, checkpoint)
    task.train(False)
    return task


def evaluate(
    run: PathLike, /, *words: str, split: str = "val", weights: str | int = "best", **settings: Any
) -> dict[str, float]:
    """Score a run's weights on a split, and write its scores/, predictions/ and pictures/.

    Settings hold for this call alone; `data=` names other data.
    """
    if split not in SPLITS:
        raise InputError(f"There is no split {split!r}. Choose one of {', '.join(SPLITS)}.")
    with borrowing_generators(), messages():
        asked = saved_request(run, layers_of(words, settings))
        if asked.missing and asked.folder.read_record().imported:
            name = asked.missing[0]
            raise InputError(f"{run} was imported without {name}. To score it, add {name}=…")
        task = trained(asked, weights)
        if not (sets := sets_of(task, split)):
            raise InputError(
                f"This data has no {split!r} split. Choose another with --split, or other data "
                "with data=."
            )
        results, folder = _run(asked, task, sets, scored=True), asked.folder
        saved = results.to_save(split, int(task.step))
        own_settings = saved_request(folder.path, task=asked.target.kind)
        saved.settings = _changes(own_settings.config, asked.config)
        variant = _variant(asked, own_settings, weights)
        for own, evaluation in results.by_folder().items():
            out = folder.predictions / variant / own / task.prediction_name(split)
            try:
                if write_predictions(task, evaluation, out):
                    log.info(f"Wrote the predictions to {out}")
            except RunError as error:  # Someone else's run, say. The scores are still worth having.
                log.warning(str(error))
            if split != "train":
                _draw(task, evaluation, folder.pictures_of(split, variant) / own)
        try:
            save_scores(folder, variant, saved)
            if folder.report.exists():
                write_report([folder], folder.report)
        except RunError as error:
            log.warning(str(error))
        return results.defined_scores


def _changes(own: Config, asked: Config) -> dict[str, Any]:
    """Those that may change a score: of what is computed, or of the task's, such as a threshold."""
    was, of_engine = flatten(own), flatten(Config())
    of_task = {key: now for key, now in flatten(asked).items() if key not in of_engine}
    changed = {key: plain(now) for key, now in of_task.items() if now != was.get(key)}
    return changed | computed_changes(own, asked)


def _variant(asked: Request, own: Request, weights: str | int) -> str:
    """Other weights or settings get a subfolder, so that they never overwrite the run's own."""
    parts = [] if weights == "best" else [f"weights-{weights}"]
    if asked.digest != own.digest:
        parts.append(f"settings-{asked.digest}")
    return "-".join(parts)


def _draw(task: Task, evaluation: Evaluation, folder: Path) -> None:
    try:
        write_pictures(task, evaluation.rows, evaluation.samples, folder)
    except Exception as error:  # Other data may lack the labels, and the scores are worth having.
        log.warning(f"No pictures, as write_pictures raised {type(error).__name__}: {error}")


def predict(
    run: PathLike,
    inputs: PathLike | Iterable[PathLike],
    /,
    *words: str,
    out: PathLike | None = None,
    weights: str | int = "best",
    **settings: Any,
) -> dict[str, Any]:
    """Run a trained model on files or folders, write the result to `out`, and return its rows.

    `out` is written whole or not at all, and never over an input or the run's data.
    If some files cannot be read, the rest are written, and an `InputError` then names them.
    """
    paths = [Path(p) for p in ([inputs] if isinstance(inputs, str | os.PathLike) else inputs)]
    missing = [f"{path}: there is no such file or folder" for path in paths if not path.exists()]
    if len(missing) == len(paths):
        raise InputError(
            "Nothing to predict. " + ("; ".join(missing) or "Name a file or a folder") + "."
        )
    with borrowing_generators(), messages():
        asked = saved_request(run, layers_of(words, settings))
        if out is not None:
            out = absolute(Path(out))
            protected = inputs_of(asked.folder, out, paths, map_paths(asked.config, Path))
        task = trained(asked, weights)
        if not overrides(task, "predict"):
            raise InputError(f"{type(task).__name__} needs a method predict(self, batch) for this.")
        dataset = task.predict_dataset([path for path in paths if path.exists()])
        check_dataset(dataset, "predict")
        evaluation = _run(asked, task, {"": dataset}, scored=False)[""]
        written = False
        if out is not None:
            protected.add(_files_of(dataset))
            if written := write_predictions(task, evaluation, out, protected):
                told, count = getattr(dataset, "scored_on", None), len(evaluation.samples)
                what = f"the predictions for {told}" if told else f"{count} prediction(s)"
                log.info(f"Wrote {what} to {shortened(out)}")
    if unread := [*missing, *map(str, evaluation.unreadable)]:
        rest = " The rest are written." if written else ""
        raise InputError(
            f"{len(unread)} input(s) could not be read.{rest}\n  " + "\n  ".join(unread)
        )
    return evaluation.rows


def _files_of(dataset: Any) -> Iterator[Path]:
    sources = (source_of(dataset, index) for index in range(len(dataset)))
    return (Path(source) for source in sources if source and os.path.isfile(source))


def _run(asked: Request, task: Task, sets: Sets, scored: bool) -> Evaluations:
    """With the choices of the training run, so that its scores come out again."""
    runtime = single_process_runtime(task, asked.folder.read_record().choices)
    runtime = replace(runtime, passes=None)  # On a smaller device, it may halve their size.
    timeout = to_seconds(task.config.faults.timeout)
    options = {"scored": scored, "counted": partial(progress, description="Batches")}
    with runtime.applied(), join(None, runtime.device, asked.folder.path, timeout) as world:
        task.to(runtime.device)
        while True:
            set_memory_format(task, runtime.channels_last)
            try:
                with closing(Evaluators.of(task, sets, runtime, world, **options)) as each:
                    results = each.run()
            except RuntimeError as error:
                if not (runtime.channels_last and needs_plain_layout(error)):
                    raise
                runtime = replace(runtime, channels_last=False)
            else:
                assert results is not None  # Nothing interrupts it.
                return results
