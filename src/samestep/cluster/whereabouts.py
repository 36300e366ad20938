"""What a thread is waiting for, read from its stack. The thread itself pays nothing for it."""

import sys
import traceback
from pathlib import Path
from types import FrameType
from typing import Literal, NamedTuple

from samestep.loading.loader import awaits_batch

_DEBUGGERS = ("bdb", "pdb", "pydevd", "_pydevd_bundle")
_USED_BY_TASKS = ("samestep.recipes.", "samestep.data.")


class Whereabouts(NamedTuple):
    """Where a thread is."""

    kind: Literal["debugger", "data", "collective", "backward", "other"] = "other"
    line: str = ""
    """The line of the task's code that it has reached, if any."""

    @property
    def explanation(self) -> str:
        """To follow a sentence which says that the process is stuck."""
        if self.kind == "data":
            return f" It is waiting for a batch, {self.line or 'and workers=0 shows where'}."
        if self.kind == "collective" and self.line:
            return (
                f" It is {self.line}, waiting in a collective that the others have not joined. "
                "Only the training step runs on all processes at once."
            )
        return f" It is {self.line}." if self.line else ""


def of_thread(thread: int) -> Whereabouts:
    return whereabouts(sys._current_frames().get(thread))


def whereabouts(innermost: FrameType | None) -> Whereabouts:
    if innermost is None:
        return Whereabouts()
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    line = _line_of_task(frames)
    if any(_module(frame).partition(".")[0] in _DEBUGGERS for frame in _above_engine(frames)):
        return Whereabouts("debugger", line)
    if any(map(awaits_batch, frames)):
        return Whereabouts("data", line)
    if _module(innermost) == "torch.distributed.distributed_c10d":
        return Whereabouts("collective", line)
    if _module(innermost) == "torch.autograd.graph":
        return Whereabouts("backward", line)
    return Whereabouts("other", line)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _above_engine(frames: list[FrameType]) -> list[FrameType]:
    """Those that the engine has called, innermost first. The rest led to the engine."""
    for count, module in enumerate(map(_module, frames)):
        if module.startswith("samestep.") and not module.startswith(_USED_BY_TASKS):
            return frames[:count]
    return frames


def _line_of_task(frames: list[FrameType]) -> str:
    for frame in reversed(_above_engine(frames)):
        if _module(frame).partition(".")[0] not in {"torch", *sys.stdlib_module_names}:
            code = frame.f_code
            return f"in {code.co_name} ({Path(code.co_filename).name}:{frame.f_lineno})"
    return ""
