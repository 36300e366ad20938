"""Text, lists, JSON and JSONL, in the encodings in which people save them."""

import io
import json
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any

import chardet
import numpy as np

from samestep.data.messages import shorten
from samestep.data.strings import StrPath, encode
from samestep.errors import InputError

MAX_BYTES = 256 * 2**20
MAX_LINES = 5_000_000
MAX_NESTING = 100

_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_CTRL_Z = "\x1a"  # Some Windows programs still end a file with it.
# A byte-order mark, an accent or a dash of UTF-8, as Windows-1252 shows it.
_MISREAD_UTF_8 = re.compile("ï»¿|[ÂÃ][\xa0-\xbf]|â€")
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"')
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def read_text(path: StrPath, limit: int = MAX_BYTES) -> str:
    """A UTF-8, UTF-16, UTF-32 or Windows-1252 file of at most `limit` bytes, with `\\n` ends."""
    return decode(read_bytes(path, limit), path)


def read_lines(path: StrPath, limit: int = MAX_BYTES) -> list[str]:
    """The entries of a list such as a split file: stripped, without blank lines, `\\` as `/`."""
    text = read_text(path, limit).replace("\\", "/")
    return [line.strip() for line in lines_of(text, path) if line.strip()]


def read_json(path: StrPath, limit: int = MAX_BYTES) -> Any:
    """The value in a JSON file. A key that appears twice in one object is refused."""
    return _parse(read_text(path, limit), path, None)


def read_jsonl(path: StrPath, limit: int = MAX_BYTES) -> Iterator[tuple[int, Any]]:
    """Yield `(line number, value)` for each line that is not blank. Lines count from 1."""
    for number, line in enumerate(lines_of(read_text(path, limit), path), 1):
        if line := line.strip().removeprefix("\ufeff"):
            yield number, _parse(line, path, number)


def read_bytes(path: StrPath, limit: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            what = "a folder" if stat.S_ISDIR(status.st_mode) else "a device or a pipe"
            raise InputError(f"{path} is {what}, but a file is needed.")
        if status.st_size > limit:
            raise InputError(
                f"{path} holds {status.st_size:,} bytes, more than the limit of {limit:,} for "
                "this kind of file. Check that it is the right file."
            )
        with open(path, "rb") as file:
            return file.read(status.st_size)
    except FileNotFoundError as error:
        raise InputError(f"{path} does not exist. Check the path.") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error


def to_text(data: bytes) -> str | None:
    """`data` as text, or None if it is binary, or in none of the encodings of `read_text`."""
    # chardet would take Ctrl-Z, or the Escape of a colour code, for a sign of binary data.
    sample = data.translate(bytes.maketrans(b"\x1a\x1b", b"  "))
    found = chardet.detect(sample, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    try:
        return found["encoding"] and data.decode(found["encoding"]).lstrip("\ufeff")
    except UnicodeDecodeError:
        return None


def decode(data: bytes, path: StrPath) -> str:
    text = to_text(data)
    if text is None or "\0" in text:
        raise InputError(
            f"{path} holds binary data, or text that is damaged or in an unknown encoding. Check "
            "that it is the right file, and save it again as UTF-8."
        )
    is_windows_1252 = len(text) == len(data) and not text.isascii()
    if is_windows_1252 and _MISREAD_UTF_8.search(text):
        raise InputError(f"{path} is damaged or mixes encodings. Save it again as UTF-8.")
    return text.rstrip(_CTRL_Z).replace("\r\n", "\n").replace("\r", "\n")


def lines_of(text: str, path: StrPath) -> Iterator[str]:
    """The lines of `text` with their ends, one at a time."""
    if (count := text.count("\n")) > MAX_LINES:
        raise InputError(
            f"{path} has {count:,} lines, more than the limit of {MAX_LINES:,}. "
            "Check that it is the right file, or use a part of it."
        )
    # In blocks, because StringIO takes four bytes for each character.
    blocks = re.finditer(r"(?s).{1,65536}[^\n]*\n?", text)
    return chain.from_iterable(io.StringIO(block[0]) for block in blocks)


def _parse(text: str, path: StrPath, line: int | None) -> Any:
    where = f"{path}, line {line}" if line else str(path)
    too_deep = f"{where}: the JSON is nested more than {MAX_NESTING} levels deep, the limit."
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        rule = " Each line must hold one whole JSON value." if line else ""
        raise InputError(
            f"{path}, line {line or error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg.removesuffix(' at')}).{rule}"
        ) from error
    except RecursionError:
        raise InputError(too_deep) from None
    except ValueError as error:
        raise InputError(f"{where}: {error}") from error
    if text.count("[") + text.count("{") > MAX_NESTING and _nesting(text) > MAX_NESTING:
        raise InputError(too_deep)
    return value


def _nesting(valid_json: str) -> int:
    brackets = _JSON_STRING.sub(b"", encode(valid_json)).translate(None, _NOT_BRACKETS)
    opens = np.isin(np.frombuffer(brackets, np.uint8), list(b"[{")).view(np.int8)
    return int(np.cumsum(2 * opens - 1, dtype=np.int32).max(initial=0))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        raise ValueError(f"the key {shorten(key)!r} stands twice in one object. Keep one.")
    return result


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)
