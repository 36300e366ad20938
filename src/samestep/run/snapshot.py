"""code/: a copy of the task's source, with the local modules that it imports."""

import ast
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from samestep.run.files import staging, unused_name, writing


def source_files(entry: Path, root: Path) -> list[Path]:
    """`entry`, and every module or whole package under `root` that it reaches by import.

    Installed libraries are left out: beside an installed task, only its own package is taken.
    """
    installed = root.name in ("site-packages", "dist-packages")
    found: set[Path] = set()
    waiting = [root / entry.relative_to(root).parts[0]]
    while waiting:
        for file in set(_python_files(waiting.pop())) - found:
            found.add(file)
            if not installed and root / "samestep" not in file.parents:
                for name in _imported_names(file):
                    waiting += [root / f"{name}.py", root / name]
    return sorted(found)


def _python_files(path: Path) -> Iterator[Path]:
    if path.suffix == ".py" and path.is_file():
        yield path
    for folder, subfolders, names in os.walk(path):
        subfolders[:] = [] if "run.json" in names else filter(str.isidentifier, subfolders)
        yield from (Path(folder, name) for name in names if name.endswith(".py"))


def _imported_names(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # A stray file in a package, which the task cannot have imported.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def take_snapshot(entry: Path, root: Path, code: Path) -> None:
    """Copy the source into `code`. An earlier, different copy is kept as `code.old`."""
    if entry.is_relative_to(code) or (code.exists() and not changed(entry, root, code)):
        return
    with writing(code), staging(code.with_name(".code.partial")) as staged:
        for file in source_files(entry, root):
            copy = staged / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        if code.exists():
            code.rename(unused_name(code.with_name("code.old")))
        staged.rename(code)


def changed(entry: Path, root: Path, code: Path) -> list[str]:
    """The source files that differ from their copies, or have none."""
    return [
        name.as_posix()
        for name in (file.relative_to(root) for file in source_files(entry, root))
        if not (code / name).is_file() or (code / name).read_bytes() != (root / name).read_bytes()
    ]
