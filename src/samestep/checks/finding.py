from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warning", "fault"]
Verdict = tuple[Level, str]


@dataclass(frozen=True)
class Finding:
    """The result of one examination. Unless it is "ok", `message` names the cause and the fix."""

    name: str
    level: Level
    message: str
