"""The CPU time that it takes to load a sample at the published sizes, beside the first release.

That release's source comes from this clone's history. Each loader has a process of its own, and
they take turns. The time is that of the process and its worker together, and includes a copy that
stands in for pinning.
"""

import io
import json
import logging
import os
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import other_readers, video_decoding
from benchmarks.figures import NOT_MEASURED, Section, Spread, ratio, three_digits
from benchmarks.plan import Plan
from benchmarks.processes import Failed, apart
from benchmarks.workloads import WORKLOADS

log = logging.getLogger(__name__)

FIRST_RELEASE = "5443f1a"

_HERE = Path(__file__).parent
_VIDEOS = 64  # A batch, and more than fit in the cache of decoded frames.
# The loader does not depend on the network, which would only take long to build.
_SMALL_NETWORK = {"video": {"backbone": "tiny", "holdout": 0}, "hand": {"backbone": "test_resnet"}}

Rounds = list[dict[str, float]]


class _Loader(NamedTuple):
    source: Path | None
    """The folder to import samestep from, if it is not the installed one."""
    recipe: str
    settings: dict[str, Any]
    workers: int


def feeding(folder: Path, plan: Plan) -> Section:
    """CPU time to load a sample, beside the first release and other readers."""
    release, section = _first_release(folder), Section({})
    results = section.results = {}
    header = "CPU ms for a sample", "MB", "Through a worker", "First release"
    section.details = [[*header, "Without workers", "First release"]]
    for recipe in plan.recipes:
        settings = _settings(folder / recipe, recipe, plan)
        stores = {", plain": {}, ", packed": {"store": "packed"}} if recipe == "video" else {"": {}}
        loaders = {
            (name, workers): _Loader(None, recipe, settings | more, workers)
            for workers in (1, 0)
            for name, more in stores.items()
        } | {("first", n): _Loader(release, recipe, settings, n) for n in (1, 0) if release}
        rounds = _take_turns(folder, loaders, plan)
        seconds = {key: [each["seconds"] for each in own] for key, own in rounds.items()}
        for name in stores:
            row = [recipe + name, three_digits(rounds[name, 1][0]["bytes"] / 1e6)]
            for workers, how in ((1, "through a worker"), (0, "without workers")):
                ours, theirs = seconds[name, workers], seconds.get(("first", workers))
                measure = f"Loading {recipe}{name}, {how}, against the first release"
                results[measure] = ratio(theirs, ours) if theirs else NOT_MEASURED
                row += [_milliseconds(ours), _milliseconds(theirs)]
            section.details.append(row)
        section.samples |= {f"{recipe} {name} {n}": each for (name, n), each in seconds.items()}
        if recipe == "video":
            results |= _other_decoders(folder, settings["data"], plan)
            results |= {} if plan.data else _memory(folder, settings, plan)
    if len(plan.recipes) > 1:
        results |= _hugging_face(folder, plan)
    return section


def _milliseconds(seconds: list[float] | None) -> str:
    return f"{Spread.of(seconds).median * 1e3:.3g}" if seconds else NOT_MEASURED


def _first_release(folder: Path) -> Path | None:
    command = ["git", "archive", FIRST_RELEASE, "src"]
    try:
        archive = subprocess.run(command, cwd=_HERE.parent, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        log.warning("The first release, %s, needs git and the whole history.", FIRST_RELEASE)
        return None
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / "release", filter="data")
    return folder / "release/src"


def _settings(folder: Path, recipe: str, plan: Plan) -> dict[str, Any]:
    workload, data = WORKLOADS[recipe], plan.data or folder / "data"
    if not plan.data:
        write = video_decoding.write_videos if recipe == "video" else workload.write
        samples = plan.sized(_VIDEOS if recipe == "video" else workload.samples, 16)
        apart(folder, _write, write, data, samples)
    sized = plan.sized(workload.published | _SMALL_NETWORK.get(recipe, {}), workload.toy)
    return sized | (workload.always or {}) | {"data": str(data)}


def _write(_folder: Path, write: Any, data: Path, samples: int) -> None:
    data.mkdir()
    write(data, samples)


def _take_turns(folder: Path, loaders: dict[Any, _Loader], plan: Plan) -> dict[Any, Rounds]:
    rounds: dict[Any, Rounds] = {key: [] for key in loaders}
    with ExitStack() as stack:
        clocks = {key: stack.enter_context(_clock(folder, x, plan)) for key, x in loaders.items()}
        for _ in range(plan.rounds):
            for key, clock in clocks.items():
                rounds[key].append(next(clock))
    return rounds


@contextmanager
def _clock(folder: Path, loader: _Loader, plan: Plan) -> Iterator[Iterator[dict[str, float]]]:
    """Rounds of a loader that is warm: its files are cached, and its memory is faulted in."""
    environment = os.environ | {"SAMESTEP_CACHE": str(folder / "cache")}
    environment |= {"PYTHONPATH": str(loader.source)} if loader.source else {}
    if not loader.workers:  # As in a run on a CPU, where both releases keep freed memory.
        environment |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
    command = [sys.executable, "-P", _HERE / "loader_clock.py", loader.recipe]
    command += [json.dumps(loader.settings), str(loader.workers)]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        (output := folder / "loaders.txt").open("a") as errors,
        subprocess.Popen(command, env=environment, stderr=errors, **pipes) as process,
    ):

        def rounds() -> Iterator[dict[str, float]]:
            while True:
                print(plan.sized(0.7, 0.02), file=process.stdin, flush=True)
                if not (line := process.stdout.readline()):
                    raise Failed(output.read_text().strip().rpartition("\n")[2])
                yield json.loads(line)

        clock = rounds()
        for _ in range(plan.sized(2, 1)):
            next(clock)
        yield clock


def _other_decoders(folder: Path, data: str, plan: Plan) -> dict[str, str]:
    results = {}
    for name in other_readers.DECODERS:
        measure = f"CPU ms for a video sample's frames from {name}, and from our plain store"
        try:
            both = apart(folder / name, other_readers.time_decoder, name, Path(data), plan.rounds)
            results[measure] = f"{', '.join(map(_milliseconds, both))}: {ratio(*both)}"
        except Failed as failure:
            results[measure] = failure.reason[:120]
    return results


def _memory(folder: Path, settings: dict[str, Any], plan: Plan) -> dict[str, str]:
    many, results = folder / "more videos", {}
    many.mkdir()
    for file in Path(settings["data"]).iterdir():
        for copy in range(plan.sized(10, 1)):
            (many / f"{copy}-{file.name}").write_bytes(file.read_bytes())
    for store in ("plain", "packed"):
        megabytes = []
        for data in (settings["data"], str(many)):
            own = settings | {"data": data, "store": store, "batch_size": 8}
            with _clock(folder, _Loader(None, "video", own, 1), plan) as clock:
                megabytes.append(f"{next(clock)['memory'] / 1e6:.0f} MB")
        measure = f"Memory of loading video, {store}, and with ten times the files"
        results[measure] = ", ".join(megabytes)
    return results


def _hugging_face(folder: Path, plan: Plan) -> dict[str, str]:
    measure = "Time to load from a Hugging Face `Dataset`, against a plain DataLoader"
    try:
        return {measure: ratio(*apart(folder / "table", other_readers.time_table, plan.rounds))}
    except Failed as failure:
        return {measure: failure.reason}
