"""What a command on a trained run reads, and so must not overwrite."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from samestep.configuration.config_file import read_file
from samestep.data.files import cache_folder
from samestep.run.folder import RunFolder
from samestep.run.outputs import Inputs


def inputs_of(folder: RunFolder, out: Path, *more: Any) -> Inputs:
    """The run's own files, and every path in its settings or in `more`.

    An `out` that is one of them is refused at once, before any work is done.
    """
    task, settings = read_file(folder.config)
    own = [folder.config, folder.record, folder.summary, folder.metrics, folder.log]
    named = [own, folder.checkpoints, folder.code, str(task).rpartition(":")[0], settings, more]
    paths = (path for path in _paths_in(named) if path != folder.path)
    inputs = Inputs(paths, out, cache_folder() / "outputs")
    inputs.protect([out])
    return inputs


def _paths_in(value: Any) -> Iterator[Path]:
    """Text counts too, since a setting that names a file need not be declared as a `Path`."""
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _paths_in(item)
    elif isinstance(value, str | Path) and os.path.exists(value):
        yield Path(value)
