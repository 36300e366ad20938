"""Reads and writes a run's small files, with errors that name the path and the cause."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep.atomic import replacing
from samestep.errors import InputError, RunError

_guards: list[tuple[Path, Callable[[], None]]] = []


@contextmanager
def guarded(folder: Path, check: Callable[[], None]) -> Iterator[None]:
    """Within the block, `check` may forbid each write of this process to `folder`."""
    _guards.append(guard := (folder, check))
    try:
        yield
    finally:
        _guards.remove(guard)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Ask the guard of the folder, if it has one. Report a failed write by its path and cause."""
    for folder, check in tuple(_guards):
        if path.parts[: len(folder.parts)] == folder.parts:
            check()
    try:
        yield
    except (NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        raise InputError(
            f"Cannot write {path}: a file stands where a folder is needed, or the reverse. Name "
            "another path."
        ) from error
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Make room or fix the permissions, "
            "then give the same command again; what was saved before is intact."
        ) from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yield `folder`, new and empty, to be filled and then renamed. Otherwise it is removed."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with writing(path), replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}).") from error


def unused_name(path: Path) -> Path:
    """`path`, or the first of `path-2`, `path-3`, … that does not exist."""
    number, candidate = 1, path
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
