"""`processes=N`: starts the ranks of one machine, each of which runs `api/worker.py`."""

import os
import pickle
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from samestep.api.claiming import mark_failed
from samestep.api.resolution import Request
from samestep.configuration.values import absolute, map_paths
from samestep.errors import InputError, RunError
from samestep.processes import StopToken
from samestep.run.folder import Summary
from samestep.run.lock import Lock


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
        "saved": asked.saved,
        "fresh": fresh,
        "launcher": os.getpid(),
        "started": stop.started,
        "command": sys.argv,
    }
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        Path(scratch, "job").write_bytes(pickle.dumps(job))
        try:
            launch(["-P", "-m", "samestep.api.worker", str(Path(scratch, "job"))], count, stop)
        except (InputError, RunError) as error:
            if asked.folder.exists():
                # Rank 0 was killed before it could say so. If another job has the
                # folder, the lock is refused and the folder is left alone.
                with suppress(InputError, RunError), Lock(asked.folder.path):
                    mark_failed(asked.folder, error)
            raise
    return asked.folder.read_summary()
