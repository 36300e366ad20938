"""Starts the processes of one machine through PyTorch's elastic multiprocessing."""

import logging
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes

from samestep.cluster import exits
from samestep.cluster.rendezvous import host_store
from samestep.errors import InputError, RunError
from samestep.processes import (
    STOP_SIGNALS,
    StopToken,
    WaitEnded,
    stop_signals_blocked,
    usable_cores,
)

_ECHO_SECONDS = 5.0  # How long to wait for the cause, when only its echoes have been seen.


def launch(
    arguments: Sequence[str],
    count: int,
    stop: StopToken,
    timeout: float,
    threads: int | None = None,
) -> None:
    """Run `python *arguments` `count` times as one job, and raise the first error in it.

    Processes that have done their work get `timeout` seconds to exit. Without `threads` for each,
    they divide the cores.
    """
    if sys.platform == "win32":
        raise InputError("Several processes are not supported on Windows. Set processes=1.")
    store = host_store("127.0.0.1")
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch, _quiet_elastic():
        notes = [Path(scratch, f"exit-{rank}") for rank in range(count)]
        environments = {
            rank: _environment(rank, count, store.port, threads) | {exits.VARIABLE: str(note)}
            for rank, note in enumerate(notes)
        }
        with stop_signals_blocked(), _own_signal_handlers():
            job: Any = start_processes(
                "samestep",
                sys.executable,
                dict.fromkeys(environments, tuple(arguments)),
                environments,
                DefaultLogsSpecs(log_dir=scratch),
            )
        try:
            stop.defers_interrupt = True
            processes = [job.subprocess_handlers[rank].proc for rank in range(count)]
            _supervise(processes, notes, stop)
            _wait_for_exit(processes, timeout)
        finally:
            # SIGKILL: the others may be busy or frozen, and what they had saved is safe.
            job.close(signal.SIGKILL)


def _environment(rank: int, count: int, port: int, threads: int | None) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(threads or max(1, usable_cores() // count)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    }
    return {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path),
    }


def _supervise(processes: list[Any], notes: list[Path], stop: StopToken) -> None:
    forwarded: set[str] = set()
    first_echo: tuple[float, str] | None = None
    while True:
        for name in stop.reasons - forwarded:
            forwarded.add(name)
            # Ctrl-C goes on as SIGTERM, so that no process mistakes it for a second one.
            for process in processes:
                process.send_signal(signal.Signals["SIGTERM" if name == "SIGINT" else name])
        codes = [process.poll() for process in processes]
        endings = [exits.read(note) for note in notes]
        for rank, (code, ending) in enumerate(zip(codes, endings, strict=True)):
            _raise_failure(rank, code, ending)
        if echoes := [ending for ending in endings if ending and ending.kind == "echo"]:
            # With no other cause, the earliest is the cause: an error of NCCL itself, say.
            first_echo = first_echo or (time.monotonic(), echoes[0].text)
            if None not in codes or time.monotonic() - first_echo[0] > _ECHO_SECONDS:
                raise RunError(first_echo[1])
        elif None not in endings:
            stop.reasons.update(*(ending.text.split() for ending in endings if ending))
            return
        time.sleep(0.05)


def _wait_for_exit(processes: list[Any], seconds: float) -> None:
    """A thread or an exit handler of the task's may hold a process up for ever."""
    deadline = time.monotonic() + seconds
    with suppress(subprocess.TimeoutExpired):
        for process in processes:
            process.wait(max(0.0, deadline - time.monotonic()))


def _raise_failure(rank: int, code: int | None, ending: exits.RankExit | None) -> None:
    if ending is None and code is not None:
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        hint = " If memory ran out, lower microbatch." if code == -signal.SIGKILL else ""
        raise RunError(f"Process {rank} {how}. The same command continues the run.{hint}")
    match ending:
        case ("interrupted", _):
            raise WaitEnded
        case ("input", text):
            raise InputError(text)
        case ("run", text):
            raise RunError(text)
        case ("crash", text):
            raise RunError(f"Process {rank} failed:\n{text}")


@contextmanager
def _own_signal_handlers() -> Iterator[None]:
    """Elastic's handlers would give the processes 30 seconds to save, and then kill them."""
    numbers = {*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT}
    ours = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in ours.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def _quiet_elastic() -> Iterator[None]:
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    previous, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = previous
