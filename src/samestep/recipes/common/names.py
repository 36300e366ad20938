"""Settings that list names, such as `classes`, and that may name a file of them instead."""

import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

import samestep
from samestep.data import read_json, read_lines, read_table
from samestep.recipes.common.errors import some_of

_FILE_ENDINGS = (".txt", ".json", ".csv", ".tsv")
_NUMBERED_LINE = re.compile(r'"?(\d+)"?[\s,;]+"?(.+?)"?')
_NAME_COLUMNS = ("name", "names", "class_name", "display_name", "class", "classes", "label", "word")
_NUMBER_COLUMNS = ("index", "id", "number", "class_id", "label_id")


def read_names(path: Path) -> list[str]:
    """A folder's subfolders, sorted; JSON; a table's column; or a name on each line."""
    if path.is_dir():
        names = sorted(entry.name for entry in path.glob("[!.]*/"))
    else:
        readers = {".json": _of_json, ".csv": _of_table, ".tsv": _of_table}
        names = readers.get(path.suffix.lower(), _of_lines)(path)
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


def _of_table(path: Path) -> list[str]:
    table = read_table(path, expect=_NAME_COLUMNS)
    if not (column := table.find(*_NAME_COLUMNS)):
        if len(table.columns) == 1:
            return [*table.columns, *table[table.columns[0]]]
        if table.columns[0].isdecimal() and len(table.columns) == 2:
            return _of_lines(path)
        raise samestep.InputError(f"{path} has no column 'name'. Give the names that header")
    if "" in (names := table[column]):
        raise samestep.InputError(f"{table.source(names.index(''))} has no name. Fill it in")
    numbers = table.find(*_NUMBER_COLUMNS)
    return _in_order(zip(table.numbers(numbers), names, strict=True), path) if numbers else names


def _of_lines(path: Path) -> list[str]:
    """Numbered lines, as in UCF101's classInd.txt, may have a title and a header above them."""
    lines = read_lines(path)
    rows = [line.rstrip(",;") for line in lines if line.strip(",;")]
    matches = [_NUMBERED_LINE.fullmatch(row) for row in rows]
    numbered = [(match[1], match[2]) for match in matches if match]
    if len(numbered) > 1 and all(matches[-len(numbered) :]) and len(rows) - len(numbered) <= 2:
        return _in_order(numbered, path)
    return lines


def _in_order(numbered: Iterable[tuple[Any, str]], path: Path) -> list[str]:
    pairs = sorted((float(number), name) for number, name in numbered)
    if not any(all(n == i for i, (n, _) in enumerate(pairs, first)) for first in (0, 1)):
        raise samestep.InputError(
            f"the numbers in {path} skip or repeat some. Count from 0 or 1, or leave them out"
        )
    return [name for _, name in pairs]


def _only_item(value: Any) -> str | None:
    items = [value] if isinstance(value, str | Path) else value
    return str(items[0]) if isinstance(items, list | tuple) and len(items) == 1 else None


def _between_commas(value: Any) -> Any:
    text = _only_item(value)
    return value if text is None else [name.strip() for name in text.split(",")]


def _spelled_out(value: Any) -> Any:
    """One item is a path, or names between commas."""
    if (text := _only_item(value)) is not None:
        path = Path(text).expanduser()
        if text.lower().endswith(_FILE_ENDINGS) or "/" in text or path.exists():
            return read_names(path)
    return _between_commas(value)


Names = Annotated[
    tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(_spelled_out)
]
ColumnNames = Annotated[tuple[str, ...], BeforeValidator(_between_commas)]
