"""The program that `processes=N` starts N times: `python -m samestep.api.worker JOB`."""

import os
import pickle
import sys
import traceback
from pathlib import Path

from samestep.processes import WaitEnded, die_with_parent, listening


def main(job_file: Path) -> None:
    with listening(owns_process=True) as stop:
        job = pickle.loads(job_file.read_bytes())  # Written by our launcher, in its own folder.
        die_with_parent(job["launcher"])
        stop.started, sys.argv = job["started"], job["command"]
        sys.path[:] = job["path"]  # PYTHONPATH cannot name a folder with a colon.

        from samestep.api import definitions, targets
        from samestep.api.resolution import Request
        from samestep.api.training import train_rank
        from samestep.cluster.exits import RankExit, record
        from samestep.cluster.rendezvous import is_main_process, lost_a_peer
        from samestep.errors import InputError, RunError
        from samestep.reporting.terminal import messages

        try:
            with messages(is_main_process()):
                target = targets.find(job["task"], job["snapshot"])
                if is_main_process():
                    definitions.warn_if_imported_otherwise(target, job["definitions"])
                config = target.kind.Config.model_validate(job["config"])
                train_rank(Request(target, config, job["saved"]), job["fresh"], stop)
            ending = RankExit("done", " ".join(stop.reasons))
        except WaitEnded:
            ending = RankExit("interrupted", " ".join(stop.reasons))
        except InputError as error:
            ending = RankExit("input", str(error))
        except RunError as error:
            ending = RankExit("run", str(error))
        except Exception as error:
            ending = RankExit("echo" if lost_a_peer(error) else "crash", traceback.format_exc())
        sys.stdout.flush()
        record(ending)
        if ending.kind != "done":
            os._exit(1)  # A process group with work in flight would hang the interpreter's exit.


if __name__ == "__main__":
    main(Path(sys.argv[1]))
