"""Where a run's time went, and which setting would save the most."""

from collections.abc import Mapping
from typing import Any

from samestep.run.folder import Summary

PHASES = {
    "step": "training steps",
    "data": "waiting for data",
    "evaluate": "validation",
    "checkpoint": "saving checkpoints",
    "setup": "setting up",
}
# Steps are the work itself, so any other phase is worth a look well before it is the largest.
NOTABLE_SHARE = 0.25


def bottleneck(summary: Summary, settings: Mapping[str, Any]) -> tuple[str, str]:
    """The phase to shorten first, and how. Text between backticks is a setting.

    In `settings`, each `auto` has been replaced by what it chose.
    """
    seconds = {phase: summary.seconds.get(phase, 0.0) for phase in PHASES}
    # Setting up does not grow with the run's length, so it counts only when it is the largest.
    setup = ["setup"] if seconds["setup"] >= seconds["step"] else []
    phase = max(["data", "evaluate", "checkpoint", *setup], key=seconds.__getitem__)
    if seconds[phase] < min(NOTABLE_SHARE * sum(seconds.values()), seconds["step"]):
        phase = "step"
    return phase, _advice(phase, summary, settings)


def _advice(phase: str, summary: Summary, settings: Mapping[str, Any]) -> str:
    def now(key: str) -> str:
        return f"`{key}` (now {settings[key]})" if settings.get(key) is not None else f"`{key}`"

    is_compiled = settings.get("compile") is True
    if phase == "data":
        workers = summary.starts[-1].workers if summary.starts else 0
        otherwise = summary.if_slow or (
            "If not, decode each file once into the prepared cache, or move work from the dataset "
            "into the task's `augment`."
        )
        more = f"`workers={max(2, 2 * workers)}` (it ran with {workers})"
        return f"If there are idle cores, try {more}. {otherwise}"
    if phase == "evaluate":
        return (
            f"Validate less often with {now('evaluate.every')}, or on fewer samples with "
            f"{now('evaluate.samples')}."
        )
    if phase == "checkpoint":
        return f"Save less often with {now('checkpoint.every')}, or put `run` on a faster disk."
    if phase == "setup":
        way = "`compile=false` starts sooner" if is_compiled else "no setting is at fault"
        return f"It is paid once for each start, however many `steps` follow; {way}."
    ways = ["more `processes`"] if is_compiled else ["`compile=true`", "more `processes`"]
    if settings.get("precision") not in ("bf16", "fp16"):
        ways.insert(0, "a GPU (`device=cuda`) with `precision=bf16`")
    return f"That is where the time should go. For shorter steps, try {', or '.join(ways)}."
