"""Finds the other processes, whether our launcher, torchrun or srun started them."""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from samestep.cluster import slurm
from samestep.cluster.lookout import Lookout
from samestep.cluster.watchdog import Watchdog
from samestep.cluster.world import World
from samestep.errors import RunError
from samestep.processes import die_with_parent, usable_cores

_JOIN_SECONDS = 300  # At least this long, since importing torch from a busy file system is slow.


@dataclass(frozen=True)
class Placement:
    """This process's place in a job that a launcher has started."""

    launcher: str
    rank: int
    size: int
    local_rank: int
    local_size: int


def placement() -> Placement | None:
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env and "MASTER_ADDR" in env:
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Placement("torchrun", int(env["RANK"]), int(env["WORLD_SIZE"]), *local)
    if int(env.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and not slurm.in_interactive_shell():
        local = int(env["SLURM_LOCALID"]), slurm.tasks_on_this_node()
        return Placement("srun", int(env["SLURM_PROCID"]), int(env["SLURM_STEP_NUM_TASKS"]), *local)
    return None


def is_main_process() -> bool:
    place = placement()
    return place is None or place.rank == 0


def own_cores() -> int:
    """The cores that this rank may keep busy."""
    cores, place = usable_cores(), placement()
    if place is not None and place.launcher == "srun":
        # Where SLURM binds each task, its affinity has been divided already.
        return max(1, min(cores, slurm.cores_per_task(place.local_size) or cores))
    return max(1, cores // (place.local_size if place else 1))


def is_restart() -> bool:
    """Whether the launcher, not the user, gave this command again."""
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    return any(os.environ.get(name, "0") != "0" for name in counts)


@contextmanager
def join(
    place: Placement | None, device: torch.device, run: Path, timeout: float
) -> Iterator[World]:
    """The world of this process, in which no wait outlasts `timeout` seconds."""
    if place is None or place.size == 1:
        with Lookout(world := World(), timeout):
            yield world
        return
    die_with_parent(os.getppid())
    patience = max(timeout, _JOIN_SECONDS)
    store = _fresh_store(_store(place, run.parent, patience), place, patience)
    world = World(place.rank, place.size, place.local_size)
    # An error takes no part in a collective on its way out: the others may be anywhere.
    with Watchdog(store.clone(), world, timeout), Lookout(world, timeout):
        world.connect(store, device)
        yield world
        world.barrier()
    world.barrier()  # Every watchdog has stopped, so the store's host may now leave.
    world.disconnect()


def lost_a_peer(error: BaseException) -> bool:
    """Whether this error may only echo another process's end. NCCL's own errors look the same."""
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    )


def host_store(address: str) -> dist.TCPStore:
    """A store on a port that the system picks, so that two jobs never collide."""
    listener = socket.create_server((address, 0))
    host, port = listener.getsockname()[:2]
    return dist.TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


_stores: list[dist.Store] = []


def _store(place: Placement, shared: Path, patience: float) -> dist.Store:
    """The job's one store, which every run of a sweep uses in turn."""
    if not _stores and place.launcher == "srun":
        _stores.append(_store_under_srun(place, shared, patience))
    elif not _stores:
        _stores.append(next(dist.rendezvous("env://", timeout=timedelta(seconds=patience)))[0])
    return _stores[0]


def _store_under_srun(place: Placement, shared: Path, patience: float) -> dist.Store:
    """Rank 0 leaves its address in a file beside the run folder, which all nodes can see."""
    note = _address_note(shared)
    if place.rank == 0:
        store = host_store("")
        shared.mkdir(parents=True, exist_ok=True)
        note.write_text(f"{slurm.node_address()} {store.port}\n")
        try:
            store.wait([f"found/{r}" for r in range(1, place.size)], timedelta(seconds=patience))
        finally:
            note.unlink()
        return store
    deadline = time.monotonic() + patience
    while not (note.exists() and note.read_text().endswith("\n")):
        if time.monotonic() > deadline:
            raise RunError(
                f"Process 0 left no address in {shared}. The run folder must be on a file system "
                "that all nodes share."
            )
        time.sleep(0.1)
    host, port = note.read_text().split()
    client = dist.TCPStore(host, int(port), timeout=timedelta(seconds=patience))
    client.set(f"found/{place.rank}", "")
    return client


def _address_note(shared: Path) -> Path:
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    return shared / "-".join([".samestep", *(os.environ.get(name, "0") for name in names)])


def _fresh_store(store: dist.Store, place: Placement, patience: float) -> dist.Store:
    """A corner of the store without the keys of processes from before an elastic restart.

    The restart count would not do as its name, since each node counts only its own failures.
    So every process leaves a random word, and rank 0 answers each word with the corner's name.
    """
    word = secrets.token_hex(8)
    if place.rank:
        store.set(f"samestep/word/{place.rank}", word)
        corner = dist.PrefixStore(store.get(f"samestep/answer/{word}").decode(), store)
        corner.set(f"joined/{place.rank}", "")
        return corner
    corner = dist.PrefixStore(word, store)
    deadline = time.monotonic() + patience
    while missing := [r for r in range(1, place.size) if not corner.check([f"joined/{r}"])]:
        if time.monotonic() > deadline:
            raise RunError(f"Processes {missing} did not join within {patience:.0f} s.")
        for rank in missing:
            if store.check([key := f"samestep/word/{rank}"]):
                store.set(f"samestep/answer/{store.get(key).decode()}", word)
        time.sleep(0.02)
    return corner
