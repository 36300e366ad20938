"""Whether a run's data is what it started with."""

from typing import Any


def is_other_data(config: Any, fingerprint: str) -> bool:
    return getattr(config, "trained_on", None) not in (None, fingerprint)
