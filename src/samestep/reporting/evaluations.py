"""An evaluation in the report: its scores, what they rest on, its pictures and its mistakes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from samestep.data.messages import shorten
from samestep.data.tables import read_table
from samestep.errors import InputError
from samestep.reporting.gallery import data_address, shown_small
from samestep.reporting.markup import Child, Markup, tag
from samestep.reporting.overview import number, setting_text
from samestep.reporting.scores import foremost, without_bounds
from samestep.run.folder import RunFolder
from samestep.run.samples import Picture, read_sample
from samestep.run.scores import SavedScores, read_scores

MAX_PICTURE_BYTES = 20 * 2**20
MAX_MISTAKES = 20

_SPLITS = {"val": "Validation", "test": "Test", "train": "Training"}


@dataclass
class Shown:
    """One evaluation."""

    title: str
    scores: Mapping[str, float]
    pictures: Path | None
    is_own: bool = True
    """Of the run's best weights and its own settings."""


def evaluations_of(
    folder: RunFolder, val: Mapping[str, float], step: int, counted: str
) -> list[Shown]:
    """Validation first. val: the scores of the best `step`. counted: on what, if not saved."""
    saved = dict(read_scores(folder))
    if (own := saved.get(first := Path("val.json"))) and own.step == step:
        scores = {name: own.scores[name] for name in (*val, *own.scores) if name in own.scores}
        shown = [Shown(_title(saved.pop(first)), scores, folder.pictures)]
    else:
        shown = [Shown(" · ".join(filter(None, [_SPLITS["val"], counted])), val, folder.pictures)]
    for path, one in saved.items():
        pictures = None if path == first else folder.pictures_of(one.split, path.parent.name)
        is_own = not path.parent.name and one.step == step
        shown.append(Shown(_title(one), one.scores, pictures, is_own))
    return shown


def _title(saved: SavedScores) -> str:
    changed = (f"{key}={shorten(setting_text(v), 200)}" for key, v in saved.settings.items())
    split = _SPLITS.get(saved.split, saved.split)
    return " · ".join([split, saved.scored_on, f"step {saved.step:,}", *changed])


def cards(shown: Shown) -> Iterator[Child]:
    scores = shown.scores

    def card(name: str) -> Markup:
        low, high = scores.get(f"{name}_low"), scores.get(f"{name}_high")
        interval = None if low is None or high is None else f"{number(low)} to {number(high)}"
        note = interval and tag("small", interval)
        return tag("div", tag("dt", name), tag("dd", number(scores[name]), note))

    yield tag("p", shown.title, class_="split")
    with suppress(ValueError):
        if shown.pictures and (caution := read_sample(shown.pictures / "caution.txt")):
            yield tag("p", str(caution), class_="caution")
    names = without_bounds(scores)
    yield tag("dl", map(card, first := foremost(names)), class_="scores")
    if rest := [name for name in names if name not in first]:
        listed = tag("dl", map(card, rest), class_="settings")
        yield tag("details", tag("summary", f"{len(rest):,} more"), listed)


def pictures(folder: Path) -> Iterator[Markup]:
    room = MAX_PICTURE_BYTES
    for path in sorted(folder.glob("[!.]*.png")):
        try:
            png = cast(Picture, read_sample(path, room)).png
        except ValueError as cause:
            yield tag("p", f"Left out: {path.name} ({cause}).", class_="note")
        else:
            room -= len(png)
            picture = tag("img", src=data_address("image/png", png), alt=path.stem)
            yield tag("figure", tag("figcaption", tag("b", path.stem)), picture, class_="picture")


def mistakes(folder: Path, room: int) -> Iterator[Markup]:
    """Each row of mistakes.csv, under the picture or sound that its column `shown` names."""
    try:
        table = read_table(folder / "mistakes.csv", ["shown"])
        files, columns = table["shown"], {name: table[name] for name in table.columns}
    except InputError:
        return
    figures = []
    for row, name in enumerate(files[:MAX_MISTAKES]):
        cells = {key: own[row] for key, own in columns.items() if key != "shown" and own[row]}
        file = cells.pop("path", "")
        facts = (
            tag("div", tag("span", key), " ", shorten(cell, 200)) for key, cell in cells.items()
        )
        caption = tag("figcaption", tag("b", Path(file).name, title=file), facts)
        shown = None
        with suppress(ValueError):
            if (folder / name).resolve().is_relative_to(folder.resolve()):
                shown = shown_small(Path(file).name, read_sample(folder / name, room * 3 // 4))
                room -= len(shown)
        figures.append(tag("figure", shown, caption))
    if figures:
        yield tag("div", figures, class_="samples mistakes")
