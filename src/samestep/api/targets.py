"""Finds a task's class from its name, and names a class so that another process can find it."""

import difflib
import importlib
import importlib.util
import os
import re
import sys
from dataclasses import dataclass
from functools import cache, reduce
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from samestep.cluster.slurm import SUBMITTED_VARIABLE
from samestep.errors import InputError, missing_extra
from samestep.settings import Config
from samestep.task import Task

_files: dict[Path, tuple[bytes, ModuleType]] = {}
_executing: list[Path] = []


class _ReachedTheScript(BaseException):
    """The exception that ends the import of a file whose top level goes on to call samestep."""


@dataclass(frozen=True)
class Target:
    """A task's class, with the name by which another process finds it."""

    kind: type[Task]
    reference: str
    """A recipe's name, `module:Class` or `/path/file.py:Class`."""
    file: Path | None

    @property
    def name(self) -> str:
        return name_of(self.reference)

    @property
    def is_recipe(self) -> bool:
        return ":" not in self.reference

    @property
    def importable(self) -> bool:
        return self.file is not None and "<locals>" not in self.reference

    @property
    def root(self) -> Path:
        """The folder from which `file` is imported."""
        assert self.file is not None
        return _root(self.file)


def name_of(reference: str) -> str:
    if ":" not in reference:
        return reference
    words = reference.rpartition(":")[2].rpartition(".")[2]
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "-", words).lower()


@cache
def recipes() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="samestep.tasks")}


def refuse_during_import() -> None:
    """A script need not guard its call of `samestep.train` for its task to be importable."""
    if _executing:
        raise _ReachedTheScript


def of_class(given: Any) -> Target:
    kind = _check(given, repr(given))
    file = _file_of(kind)
    for name, entry in recipes().items():
        if getattr(sys.modules.get(entry.module), entry.attr, None) == kind:
            return Target(kind, name, file)
    installed = file is None or _root(file).name in ("site-packages", "dist-packages")
    return Target(kind, f"{kind.__module__ if installed else file}:{kind.__qualname__}", file)


def find(reference: str, snapshot: Path | None = None, base: Path = Path()) -> Target:
    """`snapshot` is a run's code/, used when the source is gone, and always in a submitted job."""
    place, colon, qualname = reference.rpartition(":")
    if not colon:
        kind = _recipe(reference)
        return Target(kind, reference, _file_of(kind))
    if place.endswith(".py"):
        path = Path(os.path.abspath(base / Path(place).expanduser()))
        reference, module = f"{path}:{qualname}", _import_file(_source_or_copy(path, snapshot))
    else:
        module = _import_module(place, snapshot)
    if "<locals>" in qualname or module.__name__ == "__main__":
        raise InputError(
            f"{reference} was defined in a function or a notebook, so it cannot be imported. Move "
            "the class to the top level of a file, or pass it: samestep.load(run, task=TheClass)."
        )
    try:
        found = reduce(getattr, qualname.split("."), module)
    except AttributeError:
        tasks = [n for n, v in vars(module).items() if isinstance(v, type) and issubclass(v, Task)]
        raise InputError(
            f"{place} has no {qualname!r}. Its tasks: {', '.join(tasks) or 'none'}."
        ) from None
    file = getattr(module, "__file__", None)
    return Target(_check(found, reference), reference, Path(file).absolute() if file else None)


def _check(kind: Any, name: str) -> type[Task]:
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise InputError(
            f"{name} is not a task. Give a subclass of samestep.Task, not an instance."
        )
    if not (isinstance(kind.Config, type) and issubclass(kind.Config, Config)):
        raise InputError(f"{kind.__name__}.Config must be a subclass of samestep.Config.")
    return kind


def _recipe(name: str) -> type[Task]:
    if name not in recipes():
        close = difflib.get_close_matches(name, recipes(), 1)
        hint = f"Did you mean {close[0]}?" if close else f"The recipes are {', '.join(recipes())}."
        if name.endswith(".py"):
            hint = f"Name the class too, as in {name}:MyTask."
        raise InputError(
            f"{name!r} is not a recipe, file.py:Class, module:Class, a YAML file or a run folder. "
            f"{hint}"
        )
    try:
        return _check(recipes()[name].load(), name)
    except ModuleNotFoundError as error:
        if not recipes()[name].module.startswith("samestep."):
            raise
        raise missing_extra(error.name or name, name.partition(".")[0]) from error


def _file_of(kind: type) -> Path | None:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return Path(file).absolute() if file and file.endswith(".py") and Path(file).is_file() else None


def _root(file: Path) -> Path:
    root = file.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    return root


def _source_or_copy(path: Path, snapshot: Path | None) -> Path:
    if snapshot is not None and (SUBMITTED_VARIABLE in os.environ or not path.is_file()):
        for start in range(1, len(path.parts)):
            if (copy := snapshot.joinpath(*path.parts[start:])).is_file():
                return copy
    if not path.is_file():
        raise InputError(f"{path} does not exist. Check the task's file name.")
    return path


def _import_file(path: Path) -> ModuleType:
    """Under its own name where that is free, so that spawned workers can import it too."""
    source = path.read_bytes()
    if path in _files and _files[path][0] == source:
        return _files[path][1]
    root = _root(path)
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    loaded = sys.modules.get(name)
    if loaded and path not in _files and getattr(loaded, "__file__", None) == str(path):
        return loaded
    ours = any(module is loaded for _, module in _files.values())
    if (loaded is not None and not ours) or name in sys.stdlib_module_names:
        name = f"{name}_task{len(_files)}"
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _executing.append(path)
    try:
        # Not through the loader, whose cached bytecode misses an edit within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except _ReachedTheScript:
        pass
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _executing.pop()
    _files[path] = source, module
    return module


def _import_module(name: str, snapshot: Path | None) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not a module's name. Write module:Class or file.py:Class.")
    for folder in (Path.cwd(), *([snapshot] if snapshot else [])):
        if str(folder) not in sys.path:
            sys.path.append(str(folder))
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    raise InputError(f"There is no module {name!r}. Install it, or name its file: file.py:Class.")
