"""How jobs share a prepared folder. Beside the shards lie their tokens (see `locks`):

    <shard>.claim    the keys that a job is preparing into that shard, for which the others wait
    <random>.use     the shards that a process reads, which are not pruned

A job holds the folder's lock for the moment in which it reads the claims and writes its tokens.
All of this only saves work and protects from pruning. Where it cannot be written, a job goes on.
"""

import logging
import os
import random
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from samestep.data.cache.shards import Index, close_idle_maps, new_shard, split_keys
from samestep.locks import FolderLock, Heartbeat, body_of, owner_of, write_token
from samestep.processes import WaitEnded, current_token

log = logging.getLogger(__name__)

LONGEST_PAUSE_SECONDS = 2.0

_jitter = random.SystemRandom()  # Not the global generator, which belongs to the run.
_own_claims: set[Path] = set()  # A `prepare` inside another's function must not wait for it.


@contextmanager
def locked(folder: Path) -> Iterator[tuple[float, Callable[[], bool]]]:
    """Hold the folder's lock, unless it cannot be written, as on a full disk.

    Yields the time by the file server's clock, and a test of whether the lock was taken over.
    """
    lock, began = FolderLock(folder), time.monotonic()

    def must_wait(token: Path, now: float) -> bool:
        if is_held := _is_working(token, now):
            _pause(began)
        return is_held

    now = None
    with suppress(OSError):
        now = lock.take(must_wait)
    if now is None:
        yield time.time(), lambda: False
        return
    try:
        yield now, lambda: not lock.is_ours()
    finally:
        lock.release()


def complete(index: Index, fill: Callable[[Path, set[bytes]], None]) -> list["Use"]:
    """Wait for the missing keys that other jobs have claimed, and `fill` a new shard with the rest.

    `fill(shard, keys)` leaves none of them missing. Returns what keeps the shards from pruning.
    """
    folder = index.folders[-1]
    while True:
        with ExitStack() as stack:
            with locked(folder) as (now, _):
                # The claims first, since a job that ends writes its index before it withdraws.
                claims = _claims(folder, now)
                index.refresh()
                theirs = {at: keys & index.missing for at, keys in claims.items()}
                ours, shard = index.missing.difference(*theirs.values()), new_shard(folder)
                uses = use([*index.found, shard] if ours else index.found)
                if ours:
                    stack.enter_context(_claimed(shard, ours))
            if ours:
                fill(shard, ours)
        if not index.missing:
            return uses
        if not ours:
            _wait(index, {token: keys for token, keys in theirs.items() if keys}, now)


@contextmanager
def _claimed(shard: Path, keys: set[bytes]) -> Iterator[None]:
    _own_claims.add(token := shard.with_suffix(".claim"))
    heartbeat = Heartbeat(token)
    try:
        with suppress(OSError):
            write_token(token, b"".join(keys))
        yield
    finally:
        heartbeat.end()
        _own_claims.remove(token)


def _claims(folder: Path, now: float) -> dict[Path, set[bytes]]:
    """The keys that each other job is working on. The claims of jobs that are not are removed."""
    claims = {}
    for token in set(folder.glob("*.claim")) - _own_claims:
        with suppress(OSError):
            if _is_working(token, now):
                claims[token] = set(split_keys(body_of(token)))
            else:
                token.unlink()
    return claims


def _wait(index: Index, claims: dict[Path, set[bytes]], now: float) -> None:
    """Until nothing is missing, or one of these claims has ended."""
    began, has_told = time.monotonic(), False
    while index.missing and all(_is_working(at, now + time.monotonic() - began) for at in claims):
        if not has_told:
            for token, keys in claims.items():
                if owner := owner_of(token):
                    log.info(f"Waiting for {owner.name} to prepare {len(keys):,} of the files.")
        has_told = True
        _pause(began)
        index.refresh()


def _is_working(token: Path, now: float) -> bool:
    return (owner := owner_of(token)) is not None and owner.is_working(now)


def _pause(began: float) -> None:
    """Longer as the wait goes on, and at random, so that many jobs do not ask in step."""
    heed_stop(began)
    longest = min(0.01 + (time.monotonic() - began) / 4, LONGEST_PAUSE_SECONDS)
    time.sleep(_jitter.uniform(longest / 2, longest))


def heed_stop(began: float) -> None:
    """End what has gone on since `began`, if that is long and a stop signal has come."""
    is_long = time.monotonic() - began > LONGEST_PAUSE_SECONDS
    if is_long and (stop := current_token()) and stop.signals:
        raise WaitEnded


class Use:
    """While this object lives, the shards that were added to it are not pruned.

    An index's time of modification is its shard's last use. Access times would not do: some
    mounts keep none, and backups change them.
    """

    def __init__(self, folder: Path) -> None:
        self._token = folder / f"{uuid.uuid4().hex}.use"
        self._shards: set[Path] = set()
        weakref.finalize(self, _end_use, os.getpid(), Heartbeat(self._token), self._shards)

    def add(self, shards: set[Path]) -> None:
        if new := shards - self._shards:
            self._shards.update(new)
            with suppress(OSError):
                listed = new if self._token.exists() else self._shards
                write_token(self._token, "".join(f"{shard.stem}\n" for shard in listed).encode())
            _mark_as_used(new)


_uses: weakref.WeakValueDictionary[tuple[int, Path], Use] = weakref.WeakValueDictionary()


def use(shards: Iterable[Path]) -> list[Use]:
    """Add these shards to this process's `Use` of their folders."""
    by_folder = defaultdict(set)
    for shard in shards:
        by_folder[shard.parent].add(shard)
    uses = []
    for folder, inside in by_folder.items():
        if (one := _uses.get((os.getpid(), folder))) is None:
            one = _uses[os.getpid(), folder] = Use(folder)
        one.add(inside)
        uses.append(one)
    return uses


def _end_use(pid: int, heartbeat: Heartbeat, shards: set[Path]) -> None:
    if pid == os.getpid():  # A forked worker has a copy of its parent's.
        _mark_as_used(shards)
        heartbeat.end()
        close_idle_maps()


def _mark_as_used(shards: Iterable[Path]) -> None:
    for shard in shards:
        with suppress(OSError):
            os.utime(shard.with_suffix(".index"))
