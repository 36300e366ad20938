from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "fault"]
Verdict = tuple[Level, str]


@dataclass(frozen=True)
class Finding:
    """The result of one of the examinations that `check` makes."""

    name: str
    """What was examined, such as "data" or "resume"."""
    level: Level
    """A "fault" makes the command exit with status 2; a "warning" does not."""
    message: str
    """Unless the level is "ok", it names the cause and the fix."""
