"""Files that samestep 0.1 read wrongly: neither its cache nor its runs may pass for ours.

All other files keep their cache entries, and data without such a file keeps its fingerprint.
"""

import logging
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import samestep
from samestep.data import fingerprint, read_json
from samestep.recipes.common.errors import some_of
from samestep.recipes.common.splits.record import has_begun, record_of, unsaved_training_set

log = logging.getLogger(__name__)

Corrections = Mapping[str, Sequence[str]]
"""For each thing that is done differently now, the names of the files that it is done to."""

Companions = Callable[[Path], Iterable[Path]]

MISTAGGED = "odd colour or EXIF tags no longer make a video unreadable"
"""A correction whose files are not known: it is given as a reason if a run of 0.1 has more data."""

# What 0.1 said of pictures with odd EXIF tags, and of videos with a reserved colour matrix.
_WRONGLY_REFUSED = re.compile(r"it is damaged \(|not a video: operation not supported")


def with_new_keys(paths: Container[Path], companions: Companions = lambda path: ()) -> Companions:
    """For `prepare`: each of `paths` is also its own companion, which gives it another key."""
    return lambda path: [*companions(path), *([path] if path in paths else [])]


def mark(dataset: Any, corrections: Corrections) -> None:
    """Change the dataset's fingerprint, if some of its files now give other samples."""
    if made := [list(names) for names in corrections.values() if names]:
        dataset.fingerprint = fingerprint(dataset.fingerprint, made)


def check_continuation(task: samestep.Task, training: Any, corrections: Corrections) -> None:
    """Refuse to resume on other samples, with the reasons that the engine cannot know."""
    run = task.config.run
    if run is None or task.step or not has_begun(run):
        return
    summary = read_json(run / "summary.json") if (run / "summary.json").exists() else {}
    if summary.get("status") == "finished":
        return
    record = record_of(run)
    if record["fingerprint"] == training.fingerprint:
        _name_recovered(training, summary.get("bad_samples", ()))
        return
    reasons = [f"\n  {what}: {some_of(names)}" for what, names in corrections.items() if names]
    if MISTAGGED in corrections and unsaved_training_set(run) and len(training) > record["samples"]:
        reasons.append(f"\n  {MISTAGGED}")
    if reasons:
        raise samestep.InputError(
            f"The training data of {run} has changed. Either a file or a label is not as it was, "
            f"or the run began with samestep 0.1, since which{''.join(reasons)}\n"
            "Continue it with the data and the release that it began with, or name another folder "
            f"with run=, adding init_from={run} to start from these weights."
        )


def _name_recovered(training: Any, replaced: Iterable[Mapping[str, Any]]) -> None:
    recovered = []
    for sample in replaced:
        if _WRONGLY_REFUSED.search(sample["cause"]):
            with suppress(samestep.InputError):
                training.for_evaluation()[sample["index"]]
                recovered.append(sample["source"])
    if recovered:
        log.warning(
            "This run has replaced samples that can be read now, and trains on them from here: %s.",
            some_of(recovered),
        )
