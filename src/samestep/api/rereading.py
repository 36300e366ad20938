"""Reads samples in a new interpreter, as a real resume does: `python -m … JOB`, for `check`.

Only there does the order of a set of strings differ, or what a module draws when it is imported.
"""

import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

from samestep.api import targets
from samestep.api.resolution import Request
from samestep.checks.repeating import Readings, read_again
from samestep.configuration.values import absolute, map_paths
from samestep.engine.weights import build
from samestep.errors import RunError
from samestep.randomness import borrowing_generators
from samestep.settings import Config


def reread(asked: Request, config: Config, places: list[tuple[str, int]]) -> Readings:
    values = map_paths(config, absolute)
    job = sys.argv, sys.path, asked.target.reference, asked.folder.code, values, places
    with tempfile.TemporaryDirectory(prefix="samestep-") as scratch:
        file = Path(scratch, "job")
        file.write_bytes(pickle.dumps(job))
        command = [sys.executable, "-P", "-m", __name__, str(file)]
        ended = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        if ended.returncode:
            raise RunError(ended.stderr.decode(errors="replace").strip().rpartition("\n")[2])
        readings: Readings = pickle.loads(file.read_bytes())
        return readings


@borrowing_generators()
def main(file: Path) -> None:
    sys.argv, sys.path[:], reference, snapshot, values, places = pickle.loads(file.read_bytes())
    kind = targets.find(reference, snapshot).kind
    readings = read_again(build(kind, kind.Config.model_validate(values)), places)
    file.write_bytes(pickle.dumps(readings))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
