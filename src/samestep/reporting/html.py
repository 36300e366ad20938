"""The report: one HTML file without scripts, which loads nothing from anywhere."""

import math
import os
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data.messages import shorten, some
from samestep.durations import describe_seconds
from samestep.errors import InputError
from samestep.reporting import evaluations, overview, timing
from samestep.reporting.charts import SPEED, Curve, chart
from samestep.reporting.gallery import gallery
from samestep.reporting.markup import Child, Markup, table, tag
from samestep.reporting.overview import Row, setting_text
from samestep.reporting.scores import foremost, sets_in, without_bounds
from samestep.run.files import write_text
from samestep.run.folder import BadSample, RunFolder, Summary
from samestep.run.metrics import read_metrics

MAX_LISTED = 100
MAX_ACCOUNT_CHARACTERS = 200_000
MAX_SAMPLE_BYTES = 20 * 2**20  # Of the page, whatever the number of runs.
COLOURS, DASHES = 8, 4

_POLICY = "default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'"
_LOSSES = ("loss", "mean_loss")


class _Run:
    """All that the report shows of one run."""

    def __init__(self, folder: RunFolder, row: Row, place: int, colour: int, dash: int) -> None:
        self.folder, self.row, self.name = folder, row, row["name"]
        self.style = f"r{place} c{colour % COLOURS} d{dash % DASHES}"
        self.summary = Summary()
        self.settings: dict[str, Any] = {}
        self.choices: dict[str, Any] = {}
        self.imported: str | None = None
        counted = ""
        with suppress(InputError):  # The row holds the error.
            record = folder.read_record()
            self.choices, self.imported = record.choices, record.imported
            self.summary, self.settings = folder.read_summary(), overview.read_settings(folder)
            if record.validation:
                most = (
                    None if row["status"] == "finished" else self.settings.get("evaluate.samples")
                )
                counted = f"{min(record.validation[0], most or math.inf):,} samples"
        best = row["best_step"] or row["step"]
        self.evaluations = evaluations.evaluations_of(folder, row["val"], best, counted)
        self.skipped: list[int] = []
        self.series: dict[tuple[str, str], array[float]] = defaultdict(lambda: array("d"))
        for metrics in read_metrics(folder.metrics):
            step, split = metrics.pop("step"), str(metrics.pop("split"))
            if not 0 <= step < 2**53:
                continue
            if metrics.pop("skipped", False):
                self.skipped.append(step)
            for key, value in metrics.items():
                if type(value) in (int, float) and abs(value) < 1e308:
                    self.series[split, key].extend((step, value))
        self.sets = sets_in([key for split, key in self.series if split == "val"])
        self.main_score = self._in_full(next(iter(row["val"]), ""))

    def _in_full(self, score: str) -> str:
        """`web/loss` for `loss`, which is its copy if `web` is the first set."""
        named = (f"{name}/{score}" for name in self.sets)
        own = self.series.get(("val", score), ())
        return next((name for name in named if self.series.get(("val", name)) == own), score)

    def curve(self, split: str, key: str) -> Curve:
        steps, values = np.array(self.series[split, key]).reshape(-1, 2).T
        return Curve(self.name, self.style, steps, values)

    def is_telling(self, split: str, key: str) -> bool:
        """False for a copy of another curve, and for a minor score that never moves."""
        if split == "train" and key.startswith("lr/"):
            return self.series[split, key] != self.series.get((split, "lr"))
        if (split, key) == ("train", "mean_loss"):
            return self.series[split, key] != self.series.get((split, "loss"))
        if split == "val" and key != self._in_full(key):
            return False
        if split == "val" and key in self.row["val"] and key != self.main_score:
            return len(set(self.series[split, key][1::2])) > 1
        return True

    def marks(self) -> list[tuple[int, str]]:
        restarts = [(start.step, "restart") for start in self.summary.starts[1:]]
        return restarts + [(step, "skipped") for step in self.skipped]


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    rows = overview.describe(folders)
    colours = overview.experiments(rows)
    runs = list(map(_Run, folders, rows, range(len(rows)), colours, overview.repeats(colours)))
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · samestep"),
        tag("style", _style(len(runs))),
    )
    body = tag("body", tag("h1", title), _content(runs), _settings(runs))
    page = f"<!doctype html>\n{tag('html', head, body, lang='en')}\n"
    write_text(out, page.encode(errors="replace").decode())


def _style(count: int) -> Markup:
    sheet = files("samestep.reporting").joinpath("report.css").read_text("utf-8")
    picked = ",".join(f"body:has(.r{n}:hover) .curve.r{n}" for n in range(count))
    return Markup(f"{sheet}{picked} {{ opacity: 1; }}")


def _content(runs: list[_Run]) -> Child:
    room = MAX_SAMPLE_BYTES // max(1, sum(os.path.isdir(run.folder.samples) for run in runs))
    if len(runs) == 1:
        return _status(runs[0]), _scores(runs[0]), _curves(runs), _story(runs[0], "h2", room)
    details = [
        tag("details", tag("summary", r.name), _status(r), _scores(r), _story(r, "h3", room))
        for r in runs
    ]
    return _comparison(runs), _curves(runs), tag("h2", "Each run"), details


def _status(run: _Run) -> Child:
    row = run.row
    facts = []
    if row["task"]:
        planned = f" of {row['steps']:,}" if row["steps"] else ""
        facts += [row["task"], f"step {row['step']:,}{planned}"]
    if origin := row["origin"]:
        facts.append(f"branched from {origin['run']} at step {origin['step']:,}")
    if run.imported:
        facts.append(f"imported from {run.imported}")
    elif row["best_step"] is not None and run.settings.get("evaluate.best") != "last":
        facts.append(f"best at step {row['best_step']:,}")
    if seconds := sum(run.summary.seconds.values()):
        facts.append(describe_seconds(seconds, decimals=1))
    return (
        tag("p", _badge(row["status"]), " ", " · ".join(facts), class_="status"),
        tag("pre", row["error"], class_="error") if row["error"] else None,
    )


def _badge(status: str) -> Markup:
    return tag("span", status, class_=f"badge {status}")


def _scores(run: _Run) -> Iterator[Child]:
    if not run.evaluations[0].scores:
        yield tag("p", "There are no validation scores.", class_="note")
    yield (evaluations.cards(shown) for shown in run.evaluations if shown.scores)


def _comparison(runs: list[_Run]) -> Iterator[Markup]:
    by_name = {run.name: run for run in runs}

    def line(row: Row | None, cells: list[str]) -> list[Child]:
        if row is None:
            return [cell and tag("b", cell) for cell in cells]
        return [_key(by_name[row["name"]]), _badge(row["status"]), *cells[2:]]

    for one in overview.compare([run.row for run in runs]):
        yield tag("h2", one.task)
        yield table(one.header, (line(*pair) for pair in one.lines))
        yield tag("p", "Validation scores. Each run below has its sample count.", class_="note")
        if one.more_scores:
            yield tag("p", f"Under each run below: {some(one.more_scores)}.", class_="note")


def _key(run: _Run) -> Markup:
    """A run's name with a piece of its line. Pointing at it picks out its curves."""
    sample = tag("svg", tag("polyline", points="0,5 26,5"), width=26, height=10)
    return tag("span", sample, run.name, class_=f"key {run.style}")


def _curves(runs: list[_Run]) -> Iterator[Markup]:
    found = dict.fromkeys(pair for run in runs for pair in run.series if run.is_telling(*pair))
    train = [key for split, key in found if split == "train" and key not in ("epoch", *SPEED)]
    scores = set(without_bounds(k for run in runs for s, k in run.series if s == "val"))
    val = [key for split, key in found if split == "val" and key in scores]
    first = [run.main_score for run in runs if run.main_score][:1]
    sections = [
        ("Validation", "val", sorted(val, key=lambda key: key not in first)),
        ("Training", "train", sorted(train, key=lambda key: key.rpartition("/")[2] not in _LOSSES)),
        ("Speed", "train", [key for key in SPEED if ("train", key) in found]),
    ]
    marks = runs[0].marks() if len(runs) == 1 else []
    for heading, split, keys in sections:
        if keys:
            yield tag("h2", heading)
            if len(runs) > 1:
                yield tag("p", map(_key, runs), class_="legend")
            shown = foremost(keys)
            charts = (
                chart(key, [r.curve(split, key) for r in runs if (split, key) in r.series], marks)
                for key in shown
            )
            yield tag("div", charts, class_="charts")
            if rest := [key for key in keys if key not in shown]:
                yield tag("p", f"Not drawn, but in metrics.jsonl: {some(rest)}.", class_="note")
    if found:
        note = " Grey dashes mark restarts, and red lines skipped steps." if marks else ""
        yield tag("p", f"The horizontal axis is the step.{note}", class_="note")


def _story(run: _Run, level: str, sample_bytes: int) -> Iterator[Child]:
    sections = {
        "Samples": list(gallery(run.folder.samples, sample_bytes)),
        "Data": list(_account(run)),
        **dict(_pictures(run, sample_bytes)),
        "Where the time went": list(_time(run)),
        "Starts": list(_starts(run)),
        "Skipped steps and samples": list(_faults(run)),
    }
    return ((tag(level, heading), parts) for heading, parts in sections.items() if parts)


def _pictures(run: _Run, room: int) -> Iterator[tuple[str, list[Markup]]]:
    for shown in run.evaluations:
        if shown.is_own and shown.pictures:
            is_val = shown.pictures == run.folder.pictures
            of = "" if is_val else f" of the {shown.pictures.name} split"
            yield f"Pictures{of}", list(evaluations.pictures(shown.pictures))
            yield f"The worst mistakes{of}", list(evaluations.mistakes(shown.pictures, room // 2))


def _account(run: _Run) -> Iterator[Markup]:
    with suppress(OSError), run.folder.account.open(encoding="utf-8", errors="replace") as file:
        yield tag("pre", file.read(MAX_ACCOUNT_CHARACTERS), class_="account")


def _time(run: _Run) -> Iterator[Markup]:
    seconds = {phase: run.summary.seconds.get(phase, 0.0) for phase in timing.PHASES}
    if not 0 < (total := sum(seconds.values())) < math.inf:
        return
    slowest, advice = timing.bottleneck(run.summary, run.settings | run.choices)
    yield tag(
        "p",
        tag("b", f"The bottleneck: {timing.PHASES[slowest]}. "),
        (tag("code", part) if at % 2 else part for at, part in enumerate(advice.split("`"))),
    )

    def line(phase: str) -> list[Child]:
        share = seconds[phase] / total
        style = "bar slowest" if phase == slowest else "bar"
        bar = tag("div", class_=style, style=f"width: {share:.1%}")
        time = describe_seconds(seconds[phase], decimals=1)
        return [timing.PHASES[phase], time, f"{share:.0%}", bar]

    yield table(["phase", "time", "share", ""], map(line, seconds), style="times")


def _starts(run: _Run) -> Iterator[Markup]:
    if starts := run.summary.starts:
        restarts = "once" if len(starts) == 2 else f"{len(starts) - 1} times"
        yield tag("p", f"Restarted {restarts}." if len(starts) > 1 else "One start, no restart.")
        lines: Iterator[list[Child]] = (
            [start.time, f"{start.step:,}", start.hardware, start.processes, start.workers]
            for start in starts[-MAX_LISTED:]
        )
        yield table(["time", "from step", "hardware", "processes", "workers"], lines)


def _faults(run: _Run) -> Iterator[Markup]:
    summary = run.summary
    if count := max(summary.skipped_steps, len(run.skipped)):
        yield tag("p", f"Steps skipped for a non-finite loss or gradient: {count:,}.")
    if run.skipped:
        command = f"samestep replay {shlex.quote(run.row['run'])} --step {run.skipped[0]}"
        steps = some(run.skipped, MAX_LISTED)
        yield tag("p", f"At step {steps}. To find the cause: ", tag("code", command))
    yield from _listed("Unreadable training samples that were replaced", summary.bad_samples)
    yield from _listed("Unreadable validation samples that were left out", summary.left_out)
    if not (count or summary.bad_samples or summary.left_out) and run.row["task"]:
        yield tag("p", "None.")


def _listed(heading: str, samples: list[BadSample]) -> Iterator[Markup]:
    if samples:
        rest = " summary.json lists them all." if len(samples) > MAX_LISTED else ""
        yield tag("p", f"{heading}: {len(samples):,}.{rest}")
        lines = ([s.index, s.source, shorten(s.cause, 500)] for s in samples[:MAX_LISTED])
        yield table(["index", "source", "cause"], lines, style="faults")


def _settings(runs: list[_Run]) -> Iterator[Markup]:
    def text(run: _Run, key: str) -> str:
        return shorten(setting_text(run.settings.get(key, "")), 1000)

    if not (runs := [run for run in runs if run.settings]):
        return
    yield tag("h2", "Settings")
    varied = overview.differing([run.settings for run in runs])
    if columns := [key for key in varied if key != "run"]:
        lines = ([run.name, *(text(run, key) for key in columns)] for run in runs)
        yield table(["run", *columns], lines)
        yield tag("p", "The same in every run:")
    shared = (
        tag("div", tag("dt", key), tag("dd", text(runs[0], key)))
        for key in runs[0].settings
        if key not in varied
    )
    yield tag("dl", shared, class_="settings")
