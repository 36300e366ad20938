"""When a run should stop before its end."""

import time

from samestep.durations import to_seconds
from samestep.processes import signals

_LEAVING_SECONDS = 2.0  # For the report, the workers and the interpreter.
_SLOW_DISK_BYTES_PER_SECOND = 100e6


class Stopping:
    """Answers for this process alone. The loop makes the processes agree."""

    def __init__(self, time_limit: str | None, checkpoint_bytes: int, step_seconds: float) -> None:
        self._deadline = signals.started + to_seconds(time_limit) if time_limit else None
        self._reserve = _LEAVING_SECONDS + checkpoint_bytes / _SLOW_DISK_BYTES_PER_SECOND
        self._step_seconds = step_seconds

    def note_step(self, seconds: float) -> None:
        """Remembers slow steps for a while, so that there is time for one more."""
        self._step_seconds = max(seconds, 0.9 * self._step_seconds)

    def requested(self) -> bool:
        if self._deadline and time.time() + 2 * self._step_seconds + self._reserve > self._deadline:
            signals.received.add("time_limit")
        return bool(signals.received)
