"""`time_limit`: stopping early enough to save."""

import time

from samestep.durations import to_seconds
from samestep.engine.state import State
from samestep.nested import tensors_in
from samestep.processes import StopToken

_LEAVING_SECONDS = 2.0  # For the report, the workers and the interpreter.
_SLOW_DISK_BYTES_PER_SECOND = 100e6


class TimeLimit:
    """A deadline that asks for a stop while there is still time for two steps and a save."""

    def __init__(self, limit: str | None, stop: StopToken, state: State, seconds: float) -> None:
        size = sum(t.numel() * t.element_size() for t in tensors_in(state.state_dict()))
        reserve = _LEAVING_SECONDS + size / _SLOW_DISK_BYTES_PER_SECOND
        self._deadline = stop.started + to_seconds(limit) - reserve if limit else None
        self._stop, self._step_seconds = stop, seconds

    def note_step(self, seconds: float) -> None:
        """Remembers slow steps for a while, so that there is time for one more."""
        self._step_seconds = max(seconds, 0.9 * self._step_seconds)

    def check(self) -> None:
        if self._deadline and time.time() + 2 * self._step_seconds > self._deadline:
            self._stop.reasons.add("time_limit")
