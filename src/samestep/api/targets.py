"""Finds a task's class from its name, and names a class so that another process can find it."""

import difflib
import importlib
import importlib.util
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from samestep.cluster.slurm import SUBMITTED_VARIABLE
from samestep.errors import InputError, missing_extra
from samestep.run.snapshot import take_snapshot
from samestep.settings import Config
from samestep.task import Task

log = logging.getLogger(__name__)


@dataclass
class _Import:
    """The execution of a task's file, for the sake of the class `wanted`."""

    path: Path
    source: bytes
    module: ModuleType
    wanted: str
    is_reading: bool = False
    """The file is in a call of samestep that only reads."""
    ended_early: bool = False

    def has(self, qualname: str) -> bool:
        return hasattr(self.module, qualname.partition(".")[0])

    def serves(self, qualname: str) -> bool:
        return not self.ended_early or qualname == self.wanted


_files: dict[Path, _Import] = {}
_executing: list[_Import] = []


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

    def copy_source(self, code: Path) -> None:
        if self.file is not None:
            take_snapshot(self.file, self.root, code)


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
    if _executing and not _executing[-1].is_reading:
        raise _ReachedTheScript


@contextmanager
def allowed_during_import() -> Iterator[None]:
    """For a call that only reads, since a task's file may need its result: a teacher, say."""
    if not _executing:
        yield
        return
    current = _executing[-1]
    was_reading, current.is_reading = current.is_reading, True
    try:
        yield
    except InputError as error:
        if was_reading or not current.has(current.wanted):
            raise
        log.warning(f"The import of {current.path} ends at a call that failed. {error}")
        raise _ReachedTheScript from error
    finally:
        current.is_reading = was_reading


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
        reference = f"{path}:{qualname}"
        module = _import_file(_source_or_copy(path, snapshot), qualname)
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
        message = f"{place} has no {qualname!r}. Its tasks: {', '.join(tasks) or 'none'}."
        if any(done.module is module and done.ended_early for done in _files.values()):
            message += (
                " It was read only up to a call of samestep at its top level. Put that call under "
                '`if __name__ == "__main__":`, or below the class.'
            )
        raise InputError(message) from None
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
    """By its methods first, because a profiler or a debugger takes the place of `__main__`."""
    module = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    if kind.__module__ == "__main__" and kind.__qualname__.partition(".")[0] not in module:
        module = {}
    scopes = (each.__globals__ for each in vars(kind).values() if isinstance(each, FunctionType))
    file = next((s for s in scopes if s.get("__name__") == kind.__module__), module).get("__file__")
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


def _import_file(path: Path, wanted: str) -> ModuleType:
    """Under its own name where that is free, so that spawned workers can import it too."""
    for current in _executing:
        if current.path == path:  # The file loads a run of one of its own tasks.
            if current.wanted == wanted:
                raise _ReachedTheScript
            return current.module
    source = path.read_bytes()
    if (done := _files.get(path)) and done.source == source and done.serves(wanted):
        return done.module
    root = _root(path)
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    loaded = sys.modules.get(name)
    if loaded and path not in _files and getattr(loaded, "__file__", None) == str(path):
        return loaded
    ours = any(done.module is loaded for done in _files.values())
    if (loaded is not None and not ours) or name in sys.stdlib_module_names:
        name = f"{name}_task{len(_files)}"
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    _executing.append(current := _Import(path, source, module, wanted))
    try:
        # Not through the loader, whose cached bytecode misses an edit within the same second.
        exec(compile(source, path, "exec"), vars(module))
    except _ReachedTheScript:
        current.ended_early = True
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        _executing.pop()
    _files[path] = current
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
