"""Looking after the cache. Imports no torch."""

import math
import os
from typing import Any

from samestep.data.cache.pruning import survey
from samestep.data.files import cache_folder
from samestep.durations import to_seconds
from samestep.errors import InputError


def cache(prune: str | None = None, *, dry_run: bool = False) -> list[dict[str, Any]]:
    """One dict of JSON values for each folder of the cache, the largest first.

    `prune` is a time such as `"30d"`. What no job has used for so long is removed first, or with
    `dry_run` only counted.

    folder: its path.
    bytes, pruned_bytes: what remains in it, and what was pruned.
    unused_seconds: the time since the last use of what remains; None if nothing does.
    used_by: the processes that use it now.
    """
    try:
        seconds = math.inf if prune is None else to_seconds(str(prune))
    except ValueError as error:
        raise InputError(f"--prune: {error}.") from error
    folder = cache_folder()
    if os.path.exists(folder) and not (folder.is_dir() and os.access(folder, os.R_OK | os.X_OK)):
        raise InputError(f"The cache {folder} is no folder that can be read. Check SAMESTEP_CACHE.")
    entries = survey(folder, seconds, removes=prune is not None and not dry_run)
    return [
        {
            "folder": str(entry.folder),
            "bytes": entry.size,
            "pruned_bytes": entry.pruned,
            "unused_seconds": min(entry.ages, default=None),
            "used_by": sorted(entry.users),
        }
        for entry in sorted(entries, key=lambda entry: -entry.size - entry.pruned)
    ]
