"""Queries, from marked sentences and in queries.jsonl, and the optional dataset.json beside it."""

import json
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, TypeAdapter
from pydantic.dataclasses import dataclass

import samestep
from samestep.data import read_json, read_jsonl, replacing
from samestep.recipes.grounding.settings import Extraction

QUERIES, INFO = "queries.jsonl", "dataset.json"
VERB = "V"
MAX_DISTRACTORS = 3
SPLIT_NAMES = {"training": "train", "valid": "val", "validation": "val", "testing": "test"}
EXAMPLE = "[ARG0: a man] [V: rides] [ARG1: a bike]"

_MARKED = re.compile(r"\[([^\[\]:=]+)(?:=([^\[\]:]+))?:([^\[\]]*)\]")
_WORD = re.compile(r"[^\s.,;:!?\"“”()]+")
_CHECKED = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


def _split_name(text: Any) -> Any:
    name = text.strip().lower() if isinstance(text, str) else None
    return text if name is None else SPLIT_NAMES.get(name, name)


def _corners(box: tuple[float, ...]) -> tuple[float, ...]:
    if len(box) != 4 or box[2] < box[0] or box[3] < box[1]:
        raise ValueError("write x1, y1, x2, y2: the top left corner, then the bottom right one")
    return box


def _inside_clips(name: str) -> str:
    name = name.replace("\\", "/")
    if name.startswith("/") or ".." in name.split("/") or "\0" in name:
        raise ValueError("write the name of a file in clips/, without .npz")
    return name


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Index = Annotated[int, Field(ge=0, le=10**6)]


@dataclass(frozen=True, slots=True, config=_CHECKED)
class Annotation:
    """A role's true box on one frame."""

    frame: Index
    """Which of the clip's F frames."""
    box: Annotated[tuple[float, ...], AfterValidator(_corners)]
    """x1, y1, x2, y2 in source pixels."""


@dataclass(frozen=True, slots=True, config=_CHECKED)
class Role:
    """One semantic role of a sentence, such as ARG0, with its words and boxes."""

    role: Annotated[Name, AfterValidator(str.upper)]
    tokens: Annotated[tuple[Index, ...], Field(min_length=1)]
    lemma: Name
    boxes: tuple[Annotation, ...] = ()


@dataclass(frozen=True, slots=True, config=_CHECKED)
class Query:
    """A sentence about one clip: a line of queries.jsonl."""

    id: Name
    clip: Annotated[Name, AfterValidator(_inside_clips)]
    split: Annotated[Literal["train", "val", "test"], BeforeValidator(_split_name)]
    tokens: tuple[str, ...]
    roles: Annotated[tuple[Role, ...], Field(min_length=1)]
    distractors: Annotated[tuple[Name, ...], Field(max_length=MAX_DISTRACTORS)] | None = None

    def words(self, role: Role) -> list[str]:
        return [self.tokens[i] for i in role.tokens]

    @property
    def verb(self) -> str | None:
        return next((role.lemma for role in self.roles if role.role == VERB), None)

    def to_json(self) -> str:
        return _QUERY.dump_json(self, exclude_none=True).decode()

    @staticmethod
    def from_json(text: str) -> "Query":
        return _QUERY.validate_json(text)


@dataclass(frozen=True, config=_CHECKED)
class DatasetInfo:
    """The contents of dataset.json."""

    extraction: Extraction | None = None
    vocabulary: tuple[str, ...] | None = None
    features_root: Path | None = None
    """The folder of the feature files to which imported clips refer."""
    oracle: bool = False
    """The proposals were chosen by looking at the annotations."""


_QUERY, _INFO = TypeAdapter(Query), TypeAdapter(DatasetInfo)


def read_queries(path: Path) -> tuple[list[Query], list[int]]:
    """The checked queries, and the line of each."""
    queries: dict[str, Query] = {}
    lines: dict[str, int] = {}
    for line, record in read_jsonl(path):
        query = as_query(record, f"{path}, line {line}")
        if query.id in queries:
            raise samestep.InputError(
                f"{path}, line {line}, field id: {query.id!r} is also the id on line "
                f"{lines[query.id]}. Give each query its own."
            )
        queries[query.id], lines[query.id] = query, line
    if not queries:
        raise samestep.InputError(f"{path} holds no queries. Write one JSON object a line.")
    for query in queries.values():
        for other in query.distractors or ():
            if other not in queries or queries[other].clip == query.clip:
                raise samestep.InputError(
                    f"{path}, line {lines[query.id]}, field distractors: {other!r} is not the id "
                    "of a query on another clip. Name one that is, or leave the field out."
                )
    return list(queries.values()), list(lines.values())


def parse_sentence(sentence: str, where: str) -> dict[str, Any]:
    """A query's "tokens", in lower case, and its "roles", without boxes, from a marked sentence.

    `[V=ride: rides]` gives a lemma. Else it is a verb's first word, or another role's last.
    """
    tokens: list[str] = []
    roles: list[dict[str, Any]] = []
    *pieces, rest = _MARKED.split(sentence)
    if not pieces or any(bracket in text for text in [*pieces[::4], rest] for bracket in "[]"):
        raise samestep.InputError(
            f"{where}: {sentence[:200]!r} is not a sentence with marked roles. Write {EXAMPLE!r}."
        )
    for i in range(0, len(pieces), 4):
        before, label, lemma, text = pieces[i : i + 4]
        tokens += _WORD.findall(before.lower())
        label, words = label.strip().upper(), _WORD.findall(text.lower())
        if not label or not words:
            raise samestep.InputError(
                f"{where}: a role in {sentence[:200]!r} lacks its label or its words. "
                f"Write {EXAMPLE!r}."
            )
        places = list(range(len(tokens), len(tokens) + len(words)))
        lemma = (lemma or "").strip().lower() or words[0 if label == VERB else -1]
        roles.append({"role": label, "tokens": places, "lemma": lemma, "boxes": []})
        tokens += words
    return {"tokens": tokens + _WORD.findall(rest.lower()), "roles": roles}


def as_query(record: Any, where: str) -> Query:
    """Check a JSON value. Errors start with `where`."""
    query = _checked(_QUERY, record, where)
    for i, role in enumerate(query.roles):
        if max(role.tokens) >= len(query.tokens):
            raise samestep.InputError(
                f"{where}, field roles[{i}].tokens: there is no token {max(role.tokens)} in a "
                f"sentence of {len(query.tokens)}. Count from 0."
            )
    return query


def read_info(folder: Path) -> DatasetInfo:
    path = folder / INFO
    info = _checked(_INFO, read_json(path) if path.exists() else {}, str(path))
    return replace(info, features_root=info.features_root and folder / info.features_root)


def _checked(adapter: TypeAdapter, value: Any, where: str) -> Any:
    if not isinstance(value, dict):
        raise samestep.InputError(f'{where} is not a JSON object. Write {{"name": value, …}}.')
    try:
        return adapter.validate_python(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        field = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])
        cause = {
            "missing": "it is missing. Add it",
            "unexpected_keyword_argument": "the format has no such field. Check its spelling",
            "dataclass_type": "write a JSON object",
        }.get(first["type"])
        if cause is None:
            wanted = first["msg"].removeprefix("Value error, ")
            wanted = wanted.replace("Tuple", "The list").replace("tuple", "list")
            cause = f"found {str(first['input'])[:80]!r}. {wanted[0].upper()}{wanted[1:]}"
        raise samestep.InputError(f"{where}, field {field.lstrip('.')}: {cause}.") from None


def write_queries(folder: Path, queries: Iterable[Query], **info: Any) -> None:
    """`info` goes into dataset.json. queries.jsonl appears last, so a folder with it is whole."""
    with replacing(folder / QUERIES) as partial, partial.open("wb") as file:
        file.writelines(f"{query.to_json()}\n".encode() for query in queries)
        fields = _INFO.dump_python(DatasetInfo(**info), mode="json")
        if given := {name: value for name, value in fields.items() if value}:
            with replacing(folder / INFO) as second:
                second.write_text(json.dumps(given, indent=1) + "\n")
