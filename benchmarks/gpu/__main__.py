"""Run the GPU tests, then measure each recipe's step beside its peers, and print Markdown tables.

Each part keeps to a time limit, and adds its results to the --out folder as they arrive. A job that
fails or runs out of time is shown as such, and the others go on. Running a part again replaces its
rows in the tables.
"""

import argparse
import getpass
import logging
import os
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import simulation
from benchmarks.gpu import tables
from benchmarks.gpu.results import Results
from benchmarks.plan import Plan

log = logging.getLogger("benchmarks")

# Those that tell most in the least time come first.
_RECIPES = ("audio", "hand", "grounding", "mri", "video")
PARTS = {
    "tests": "the GPU tests on toy tasks",
    "recipe-tests": "the GPU tests on the seven recipe tasks",
    "recordings": "train `audio preset=small` on --recordings, and score it",
    **{name: f"time the step of {name} under each trainer, uncompiled" for name in _RECIPES},
    **{f"{name}-compiled": f"the same for {name}, with torch.compile" for name in _RECIPES},
}
_SECONDS = 450


def main() -> int:
    given = _parse()
    results = Results(given.out)
    if given.tables:
        print(tables.report(results.read()))
        return 0
    if given.simulated:
        try:
            simulation.start()
        except ImportError as error:
            print(f"Error: No GPU can be simulated here: {error}.", file=sys.stderr)
            return 2
    # One place for all jobs and all later parts, so that a second try finds the first one's work.
    cache = Path(tempfile.gettempdir(), f"samestep-benchmark-{getpass.getuser()}")
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache))

    from benchmarks.gpu import parts  # It imports torch, which has to come after the simulation.

    if problem := parts.why_there_is_no_gpu():
        print(
            f"Error: {problem}\nTo rehearse every part without a GPU, add --simulated: "
            'make gpu ARGS="--simulated". `make bench` measures the CPU.',
            file=sys.stderr,
        )
        return 2
    given.out.mkdir(parents=True, exist_ok=True)
    handlers = [logging.StreamHandler(), logging.FileHandler(results.log, encoding="utf-8")]
    log.handlers, log.propagate = handlers, False
    log.setLevel(logging.INFO)
    plan = Plan(rounds=1 if given.simulated else 5, data=given.data, quick=given.simulated)
    started = time.time()
    for name in given.parts:
        parts.run(name, plan, results, given.seconds, given.recordings)
    print(tables.report(results.read()))
    log.info("These tables are in %s, and each job's output is in %s.", results.tables, results.log)
    return int(any(row.failed for row in results.read(since=started)))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        epilog="\n".join(["parts:", *(f"  {name:20}{text}" for name, text in PARTS.items())]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all, in the order below")
    add("--recordings", type=Path, metavar="FOLDER", help="labelled recordings, as for `audio`")
    add(
        "--data", type=Path, metavar="FOLDER", help="one recipe's data, in place of generated files"
    )
    add("--out", type=Path, metavar="FOLDER", help="build/gpu, or build/gpu-simulated")
    add("--seconds", type=float, help=f"each part's limit ({_SECONDS}; four times that simulated)")
    add("--simulated", action="store_true", help="rehearse at toy sizes on a simulated GPU")
    add("--tables", action="store_true", help="run nothing, and print the results so far")
    given = parser.parse_intermixed_args()
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}; choose from {', '.join(PARTS)}")
    if "recordings" in given.parts and given.recordings is None and not given.simulated:
        parser.error("the part `recordings` needs --recordings FOLDER")
    given.parts = list(dict.fromkeys(given.parts or PARTS))
    recipes = {name.removesuffix("-compiled") for name in given.parts} & set(_RECIPES)
    if given.data is not None and len(recipes) != 1:
        parser.error("--data needs the parts of one recipe, as in: hand hand-compiled")
    for path in filter(None, (given.recordings, given.data)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    if given.seconds is None:
        given.seconds = _SECONDS * (4 if given.simulated else 1)
    if not 0 < given.seconds <= 86_400:
        parser.error("--seconds must be above 0, and at most a day's 86400")
    given.out = given.out or Path("build", "gpu-simulated" if given.simulated else "gpu")
    if given.out.is_file():
        parser.error(f"--out names a folder, but {given.out} is a file")
    if given.tables and not Results(given.out).read():
        parser.error(f"{given.out} has no results yet; run a part first, or name another --out")
    for name in ("recordings", "data", "out"):
        setattr(given, name, getattr(given, name) and getattr(given, name).absolute())
    return given


if __name__ == "__main__":
    sys.exit(main())
