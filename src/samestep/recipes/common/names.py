"""Settings that list names, such as `classes`, and that may name a file of them instead."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

import samestep
from samestep.data import read_json, read_lines
from samestep.recipes.common.errors import some_of

_FILE_ENDINGS = (".txt", ".json", ".csv", ".tsv")
_NUMBERED_LINE = re.compile(r'"?(\d+)"?[\s,;]+"?(.+?)"?')
_HEADER = re.compile(r"(class|label|name|word)(e?s)?([ _]names?)?", re.IGNORECASE)


def read_names(path: Path) -> list[str]:
    """A folder's subfolders, sorted; a JSON list or table of numbers; or a name on each line."""
    if path.is_dir():
        names = sorted(entry.name for entry in path.glob("[!.]*/"))
    else:
        names = _of_json(path) if path.suffix.lower() == ".json" else _of_lines(path)
    if not names:
        raise samestep.InputError(f"{path} holds no names. List them, one on each line")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise samestep.InputError(f"{path} has {some_of(repeated)} twice. List each name once")
    return names


def _of_json(path: Path) -> list[str]:
    content = read_json(path)
    content = content.get("ix_to_word", content) if isinstance(content, dict) else content
    if isinstance(content, list) and all(isinstance(name, str) for name in content):
        return content
    pairs = [(str(k), str(v)) for k, v in content.items()] if isinstance(content, dict) else []
    for numbered in (pairs, [pair[::-1] for pair in pairs]):
        if numbered and all(number.isdecimal() for number, _ in numbered):
            return _in_order(numbered, path)
    raise samestep.InputError(f"{path} should hold a list of names, or names with their numbers")


def _of_lines(path: Path) -> list[str]:
    """Numbered lines, as in UCF101's classInd.txt, may have a title and a header above them."""
    lines = read_lines(path)
    rows = [line.rstrip(",;") for line in lines if line.strip(",;")]
    matches = [_NUMBERED_LINE.fullmatch(row) for row in rows]
    numbered = [(match[1], match[2]) for match in matches if match]
    if len(numbered) > 1 and all(matches[-len(numbered) :]) and len(rows) - len(numbered) <= 2:
        return _in_order(numbered, path)
    if path.suffix.lower() not in (".csv", ".tsv"):
        return lines  # A vocabulary may hold a comma, or the word "name".
    cells = [row.removeprefix('"').removesuffix('"') for row in rows]
    return cells[1:] if cells and _HEADER.fullmatch(cells[0]) else cells


def _in_order(numbered: list[Any], path: Path) -> list[str]:
    numbers, names = zip(*sorted((int(number), name) for number, name in numbered), strict=True)
    if numbers[0] > 1 or numbers != tuple(range(numbers[0], numbers[0] + len(numbers))):
        raise samestep.InputError(
            f"the numbers in {path} skip or repeat some. Count from 0 or 1, or leave them out"
        )
    return list(names)


def _spelled_out(value: Any) -> Any:
    """No run has just one class or word, so one item is a path, or names between commas."""
    value = [value] if isinstance(value, str | Path) else value
    if not (isinstance(value, list | tuple) and len(value) == 1):
        return value
    text = str(value[0])
    path = Path(text).expanduser()
    if text.lower().endswith(_FILE_ENDINGS) or "/" in text or path.exists():
        return read_names(path)
    return [name.strip() for name in text.split(",")]


Names = Annotated[
    tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(_spelled_out)
]
