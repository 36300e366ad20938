"""How a process ended, recorded for our launcher: an exit status alone would not say why."""

import json
import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

from samestep.atomic import replacing
from samestep.escaping import printable

VARIABLE = "SAMESTEP_EXIT_FILE"


class RankExit(NamedTuple):
    """The way in which one rank ended."""

    kind: Literal["done", "interrupted", "input", "run", "crash", "echo"]
    """Its end, a `WaitEnded`, an `InputError`, a `RunError`, another error, or a peer's loss."""
    text: str
    """The error, or else the reasons for stopping early."""


def record(ending: RankExit) -> bool:
    """Returns False when some other launcher started this process."""
    if VARIABLE not in os.environ:
        return False
    with replacing(os.environ[VARIABLE]) as staged:
        staged.write_text(json.dumps(ending))
    return True


def read(path: Path) -> RankExit | None:
    return RankExit(*json.loads(path.read_text())) if path.exists() else None


def abort(message: str, *, echo: bool = False) -> NoReturn:
    """End this process now, from any thread."""
    if not record(RankExit("echo" if echo else "run", message)):
        print(f"Error: {printable(message)}", file=sys.stderr, flush=True)
    os._exit(1)
