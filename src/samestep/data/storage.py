"""Where cached work lives."""

import os
from pathlib import Path

import platformdirs

StrPath = str | os.PathLike[str]


def cache_folder() -> Path:
    """`$SAMESTEP_CACHE`, or `samestep` in the user's cache folder. It may not exist yet."""
    if chosen := os.environ.get("SAMESTEP_CACHE"):
        return Path(chosen).expanduser().absolute()
    return platformdirs.user_cache_path("samestep", appauthor=False, opinion=False)
