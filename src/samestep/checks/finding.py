"""What an examination finds, and how it words an error."""

import traceback
from dataclasses import dataclass
from typing import Literal

from samestep.errors import InputError
from samestep.loading.references import is_the_users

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


def explain(error: Exception, fix: str) -> str:
    """The error with the task's line, and `fix`. An `InputError` has a fix of its own."""
    if isinstance(error, InputError):
        return str(error)
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in frames if is_the_users(each[0].f_globals.get("__name__"))]
    frame, line = (own or frames)[-1]
    said = f"{type(error).__name__}: {str(error).rstrip('.')}"
    return f"{frame.f_code.co_filename}:{line} raised {said}. {fix}"
