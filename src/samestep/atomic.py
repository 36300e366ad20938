"""Writing a file whole or not at all."""

import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PARTIAL = ".partial-"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a hidden path with the same suffix, which becomes `path` if the block succeeds.

    Missing folders are made, and the file is on the disk before it takes its name.
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside `path`, because a rename cannot cross mounts.
    temporary = path.with_name(partial_name() + path.suffix)
    try:
        yield temporary
        sync(temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def partial_name() -> str:
    """A hidden name that no other writer has, for a file or a folder that is not whole yet."""
    return f"{_PARTIAL}{uuid.uuid4().hex}"


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left. Only for the folder's one writer."""
    for path in folder.glob(f"{_PARTIAL}{'[0-9a-f]' * 32}*"):
        shutil.rmtree(path, ignore_errors=True)
        with suppress(OSError):
            path.unlink()


def sync(path: Path) -> None:
    """Put a file, or a folder's list of names, on the disk."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
