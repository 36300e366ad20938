"""Writing that a crash cannot leave half done."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samestep.errors import InputError, RunError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failed write by its path and cause."""
    try:
        yield
    except (NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        raise InputError(
            f"Cannot write {path}: a file stands where a folder is needed, or the reverse. Name "
            "another path."
        ) from error
    except OSError as error:
        raise RunError(
            f"Cannot write {path}: {error.strerror or error}. Make room or mend the permissions, "
            "then give the same command again; what was saved before is intact."
        ) from error


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which then takes the place of `path` in one move."""
    staged = path.with_name(f".{path.name}.partial")  # Beside it: a rename cannot cross mounts.
    with writing(path):
        try:
            yield staged
            sync(staged)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def unused_name(path: Path) -> Path:
    """`path`, or the first of `path-2`, `path-3`, … that does not exist."""
    number, candidate = 1, path
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
