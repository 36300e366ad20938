"""`processes=N`: starts the ranks of one machine, each of which runs `api/worker.py`."""

import os
import pickle
import sys
import tempfile
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import psutil
import torch

from samestep.api import definitions
from samestep.api.claiming import mark_failed
from samestep.api.resolution import Request
from samestep.configuration.values import absolute, map_paths
from samestep.durations import to_seconds
from samestep.engine.devices import pick_device
from samestep.errors import InputError, RunError
from samestep.processes import StopToken
from samestep.run.folder import RunFolder, Summary
from samestep.run.lock import Lock


def is_continuing(folder: RunFolder) -> bool:
    """Whether this process takes the place of one that began the run under the same torchrun.

    torchrun does not count the restarts that it makes for the sake of another node.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return False
    with suppress(InputError, IndexError, psutil.Error):
        began = datetime.fromisoformat(folder.read_summary().starts[0].time).timestamp()
        agent, own = (psutil.Process(pid).create_time() for pid in (os.getppid(), os.getpid()))
        return bool(agent + 1 < began < own)  # These times are rounded down to a second.
    return False


def launch_ranks(asked: Request, fresh: bool, count: int, stop: StopToken) -> Summary:
    from samestep.cluster.launch import launch

    if not asked.target.importable:
        raise InputError(
            f"{asked.target.kind.__name__} is defined in a function or a notebook, where {count} "
            "processes cannot import it. Move it to the top level of a file, or set processes=1."
        )
    job = {
        "task": asked.target.reference,
        "snapshot": asked.folder.code,
        "config": map_paths(asked.config, absolute),
        "definitions": definitions.digests(asked.target),
        "saved": asked.saved,
        "fresh": fresh,
        "launcher": os.getpid(),
        "started": stop.started,
        "command": sys.argv,
        "path": [os.path.abspath(entry) for entry in sys.path],
    }
    timeout = to_seconds(asked.config.faults.timeout)
    # A CPU rounds otherwise on fewer threads, so with `passes` each gets as many as one would.
    keeps_threads = asked.config.optimizer.passes and pick_device(asked.config).type == "cpu"
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        Path(scratch, "job").write_bytes(pickle.dumps(job))
        try:
            arguments = ["-P", "-m", "samestep.api.worker", str(Path(scratch, "job"))]
            launch(
                arguments, count, stop, timeout, torch.get_num_threads() if keeps_threads else None
            )
        except (InputError, RunError) as error:
            if asked.folder.exists():
                # Rank 0 was killed before it could say so. If another job has the
                # folder, the lock is refused and the folder is left alone.
                with suppress(InputError, RunError), Lock(asked.folder.path):
                    mark_failed(asked.folder, error)
            raise
    return asked.folder.read_summary()
