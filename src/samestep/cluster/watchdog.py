"""Ends a job in which one process has died or stopped answering, and names that process."""

import json
import socket
import threading
import time
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from samestep.cluster.exits import abort
from samestep.cluster.lookout import BUSY_CORES
from samestep.cluster.whereabouts import of_thread
from samestep.cluster.world import World

_HEARTBEAT_SECONDS = 1.0
_GRACE_SECONDS = 3.0  # For a process that is failing by itself to show its own error first.


class _Heartbeat(NamedTuple):
    """One rank's sign of life, with the counters of its `World`."""

    host: str = "?"
    beat: int = 0
    ticks: int = 0
    collectives: int = 0
    begun: int = 0
    patient: bool = False
    """Whether it is at work of unknown length, and not waiting inside that."""
    explanation: str = ""


class Watchdog:
    """Two threads in each rank, which publish its heartbeat in the store and judge everyone's.

    A heartbeat that stands still is a frozen rank. If all beat but no work gets done, the rank
    that has entered the fewest collectives is the one that the others are waiting for.
    """

    def __init__(self, store: dist.Store, world: World, timeout: float) -> None:
        self._store, self._world, self._timeout = store, world, timeout
        self._keys = [f"heartbeat/{rank}" for rank in range(world.size)]
        self._heartbeats = [_Heartbeat()] * world.size
        self._trainer, self._cpu_seconds = threading.get_ident(), time.process_time()
        self._done = threading.Event()
        self._peer_failed = False
        # Counted in the judge's own rounds, so that a job suspended as a whole is not condemned.
        self._round = self._heard = self._worked = 0
        self._beaten = [0] * world.size

    def __enter__(self) -> "Watchdog":
        self._publish(0)
        # Two threads, because a call to the store blocks for as long as its host is frozen.
        for target in (self._listen, self._judge):
            threading.Thread(target=target, name="watchdog", daemon=True).start()
        return self

    def __exit__(self, error_type: Any, *_error: Any) -> None:
        self._done.set()
        if error_type is not None:
            with suppress(dist.DistError):
                self._store.set("failed", "")

    def _publish(self, beat: int) -> None:
        world, where = self._world, of_thread(self._trainer)
        before, self._cpu_seconds = self._cpu_seconds, time.process_time()
        idle = self._cpu_seconds - before < BUSY_CORES * _HEARTBEAT_SECONDS
        # An idle backward pass is waiting for the other ranks' gradients.
        waiting = where.kind in ("data", "collective") or (where.kind == "backward" and idle)
        patient = where.kind == "debugger" or (world.patience > 0 and not waiting)
        counters = world.ticks, world.collectives, world.begun
        heartbeat = _Heartbeat(socket.gethostname(), beat, *counters, patient, where.explanation)
        self._store.set(self._keys[world.rank], json.dumps(heartbeat))

    def _listen(self) -> None:
        beat = 0
        with suppress(dist.DistError):
            while not self._done.wait(_HEARTBEAT_SECONDS) and not self._store.check(["failed"]):
                self._publish(beat := beat + 1)
                if self._store.check(self._keys):
                    self._hear(
                        [_Heartbeat(*json.loads(p)) for p in self._store.multi_get(self._keys)]
                    )
        self._peer_failed = True

    def _hear(self, heartbeats: list[_Heartbeat]) -> None:
        # A rank that is ahead may be waiting anywhere, since NCCL's collectives return at once.
        begun = min(heartbeat.begun for heartbeat in heartbeats)
        for rank, (old, new) in enumerate(zip(self._heartbeats, heartbeats, strict=True)):
            if new.beat != old.beat:
                self._beaten[rank] = self._round
            if new.ticks != old.ticks or (new.patient and new.begun == begun):
                self._worked = self._round
        self._heartbeats, self._heard = heartbeats, self._round

    def _judge(self) -> None:
        while not self._done.wait(_HEARTBEAT_SECONDS):
            self._round += 1
            if self._peer_failed and not self._done.wait(_GRACE_SECONDS):
                abort("Another process of the job has ended; see its error.", echo=True)
            if stuck := self._stuck():
                names = ", ".join(f"{rank} on {self._heartbeats[rank].host}" for rank in stuck)
                if not self._world.is_main:
                    time.sleep(_GRACE_SECONDS)  # Let rank 0 say it, if it can.
                abort(
                    f"Process {names} has not answered for {self._timeout:.0f} s, so the job ends."
                    f"{self._heartbeats[stuck[0]].explanation} The same command continues the run. "
                    "If a step can take that long, raise faults.timeout."
                )

    def _stuck(self) -> list[int]:
        def silent(since: int, slack: int = 2) -> bool:
            return (self._round - since - slack) * _HEARTBEAT_SECONDS > self._timeout

        if silent(self._heard, slack=1):
            return [0]  # The store lives beside it.
        if frozen := [rank for rank, since in enumerate(self._beaten) if silent(since)]:
            return frozen
        # With more slack, since work stops a little before a freezing process's last heartbeat.
        if silent(self._worked, slack=4):
            fewest = min(heartbeat.collectives for heartbeat in self._heartbeats)
            return [
                rank
                for rank, heartbeat in enumerate(self._heartbeats)
                if heartbeat.collectives == fewest
            ]
        return []
