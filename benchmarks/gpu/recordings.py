"""A whole training on real recordings, with the settings that samestep chooses on a GPU."""

import json
import logging
import time
from pathlib import Path
from statistics import fmean

import samestep
from benchmarks import internals
from benchmarks.figures import NOT_MEASURED
from benchmarks.gpu.part import Part
from benchmarks.processes import Failed, apart
from samestep.recipes import audio

log = logging.getLogger(__name__)

_NAME = "`audio preset=small` on recordings"
_SIMULATED_STEPS = 50


def run(part: Part, recordings: Path | None) -> None:
    if recordings is None and not part.plan.quick:
        if all(row.name != _NAME for row in part.results.read()):
            part.add(_NAME, f"{NOT_MEASURED} (it needs --recordings)")
        return
    folder = part.folder / "recordings"
    try:
        text, failed = apart(
            folder, _train, recordings, part.plan.quick, seconds=part.budget.share()
        )
    except Failed as failure:
        log.warning("%s: %s", _NAME, failure.details)
        part.add_failure(_NAME, failure)
    else:
        part.add(_NAME, text, failed=failed)
    part.keep_output(_NAME, folder)


def _train(folder: Path, recordings: Path | None, simulated: bool) -> tuple[str, bool]:
    """The result in words, and whether it is a failure."""
    settings = {"preset": "small", "device": "cuda", "processes": 1, "run": folder / "run"}
    if simulated:
        settings |= {"steps": _SIMULATED_STEPS, "log": {"every": 1}, "evaluate": {"every": None}}
    if recordings is None:
        (recordings := folder / "generated").mkdir()
        audio.Pretrain.write_demo_data(recordings)
    started = time.monotonic()
    result = samestep.train(audio.Pretrain, data=recordings, **settings)
    took = "" if simulated else f" in {time.monotonic() - started:.0f} s"
    records = map(json.loads, (result.run / "metrics.jsonl").read_text().splitlines())
    losses = [record["loss"] for record in records if record["split"] == "train"]
    first, last = fmean(losses[:5]), fmean(losses[-5:])
    scores, chosen = result.metrics, internals.settings_chosen(result.run)
    faults = {
        "the step is not a CUDA graph": "cuda_graph" not in chosen,
        "the loss did not fall": not last < first,
        "there are no labels to score it with": "knn_accuracy" not in scores,
    }
    facts = [f"{result.step} steps on `{recordings.name}`{took}", f"loss {first:.3g} to {last:.3g}"]
    if "knn_accuracy" in scores:
        trained, random = scores["knn_accuracy"], scores["random_knn_accuracy"]
        facts.insert(0, f"`knn_accuracy` {trained:.3f}, a random encoder's {random:.3f}")
    found = [f"failed ({fault})" for fault, present in faults.items() if present]
    return "; ".join([*found, *facts, chosen]), bool(found)
