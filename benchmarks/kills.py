"""What each trainer does when it is killed with SIGKILL, and then started again."""

import time
from contextlib import suppress
from pathlib import Path

from benchmarks.figures import Section
from benchmarks.jobs import TRAINERS, Job
from benchmarks.plan import Plan
from benchmarks.processes import Failed, Missing
from benchmarks.tasks import Bulky
from benchmarks.trials import Trial

_EPOCH, _SAVE_EVERY, _STEPS = 50, 35, 90
_MID_EPOCH = 80
_ATTEMPTS = 5


def kill(folder: Path, plan: Plan) -> Section:
    """SIGKILL in the middle of an epoch and of a save, then the same command again."""
    megabytes = plan.sized(200, 50)
    settings = {"samples": 32 * _EPOCH, "steps": _STEPS, "checkpoint": {"every": _SAVE_EVERY}}
    lines = [["", f"Killed at step {_MID_EPOCH}", f"Killed while saving step {2 * _SAVE_EVERY}"]]
    for trainer, name in TRAINERS.items():
        if (job := Job(Bulky, settings | {"megabytes": megabytes}, trainer)).missing:
            lines.append([name, *[Missing(job.missing).reason] * 2])
            continue
        straight = _to_the_end(job, folder / name / "straight")
        killed = _killed_mid_epoch(job, folder / name), _killed_in_a_save(job, folder / name)
        lines.append([name, *(_restart(job, each, straight) for each in killed)])
    return Section({}, lines)


def _to_the_end(job: Job, folder: Path) -> tuple[dict[int, str], str]:
    with Trial(job, folder, first=2 * _STEPS) as trial:
        return trial.wait()


def _killed_mid_epoch(job: Job, parent: Path) -> Path:
    with Trial(job, parent / "epoch", first=_MID_EPOCH) as trial:
        trial.wait()
        _wait_for_saves(trial.folder)
    return trial.folder


def _killed_in_a_save(job: Job, parent: Path) -> Path:
    """Kill once a new large file shows, and make sure that it was still incomplete."""
    whole = job.settings["megabytes"] * 10**6
    for attempt in range(_ATTEMPTS):
        with Trial(job, parent / f"save-{attempt}", first=2 * _SAVE_EVERY - 1) as trial:
            trial.wait()
            _wait_for_saves(trial.folder)
            before, deadline = _large_files(trial.folder), time.monotonic() + 60
            trial.go(5)
            while not _large_files(trial.folder) - before and time.monotonic() < deadline:
                time.sleep(0.001)
        if any(written < whole for *_, written in _large_files(trial.folder) - before):
            return trial.folder
    raise Failed(f"{job.trainer} was never caught in the middle of a save")


def _large_files(folder: Path) -> set[tuple[Path, int, int]]:
    """Each with its time, and the bytes that have reached it."""
    found = set()
    with suppress(FileNotFoundError):  # They are being moved about.
        for path in folder.rglob("*"):
            status = path.stat()
            if (written := min(status.st_size, status.st_blocks * 512)) > 10**6:
                found.add((path, status.st_mtime_ns, written))
    return found


def _wait_for_saves(folder: Path) -> None:
    """A job that stands still may yet be writing in the background."""
    time.sleep(0.2)
    while any(folder.glob("run/checkpoints/.partial-*")):
        time.sleep(0.05)


def _restart(job: Job, folder: Path, straight: tuple[dict[int, str], str]) -> str:
    try:
        batches, weights = _to_the_end(job, folder)
    except Failed as failure:
        return f"cannot start: {str(failure).partition(':')[0]}"
    same_batches = all(straight[0].get(step) == batch for step, batch in batches.items())
    return (
        f"goes on from step {min(batches)}, with {'the same' if same_batches else 'other'} "
        f"batches, to {'the same' if weights == straight[1] else 'other'} weights"
    )
