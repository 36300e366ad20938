"""scores/: what each evaluation found, and on what. Does not import torch."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pydantic

from samestep.errors import InputError
from samestep.run.files import read_json, write_json, writing
from samestep.run.folder import RunFolder


class SavedScores(pydantic.BaseModel):
    split: str
    step: int
    """Of the weights."""
    settings: dict[str, Any] = {}
    """Those that differ from the run's, such as `data`."""
    samples: int
    scored_on: str
    """The same in words, for each named set."""
    scores: dict[str, float]


def save_scores(folder: RunFolder, variant: str, saved: SavedScores) -> None:
    """variant: the subfolder, for other weights or settings than the run's own."""
    with writing(path := folder.scores / variant / f"{saved.split}.json"):
        path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, saved.model_dump())


def read_scores(folder: RunFolder) -> Iterator[tuple[Path, SavedScores]]:
    """Each one's path inside scores/, the run's own first."""
    for path in (*sorted(folder.scores.glob("*.json")), *sorted(folder.scores.glob("*/*.json"))):
        if saved := read_saved(path):
            yield path.relative_to(folder.scores), saved


def read_saved(path: Path) -> SavedScores | None:
    """None for a file that is missing or damaged."""
    with suppress(InputError, pydantic.ValidationError):
        return SavedScores.model_validate(read_json(path))
    return None
