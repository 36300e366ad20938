import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import listing, wait_until

import samestep
from samestep import locks
from samestep.data import cache_folder, files, find_files, prepare
from samestep.data.cache.sharing import locked
from samestep.run.outputs import Inputs

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and forks")


def let_pass(days):
    for path in cache_folder().rglob("*"):
        os.utime(path, (path.lstat().st_mtime - days * 86400,) * 2, follow_symlinks=False)


def cached_files():
    return {path for path in cache_folder().rglob("*") if path.is_file()}


def numbers(names):
    paths = [f"data/{name}" for name in names]
    return prepare(paths, lambda path: np.full(1000, int(path.name)), name="test")


def still_cached():
    """The files whose results are found by a function that can prepare none."""
    try:
        return "".join(map(str, prepare(find_files("data"), None, name="test").readable))
    except samestep.InputError:
        return ""


@pytest.fixture
def everything(job, monkeypatch):
    """A cache with each kind of file."""
    numbers("012")
    monkeypatch.setattr(files, "CACHED_FROM_FILES", 1)
    find_files("data")
    Inputs([Path("data")], Path("data/0"), cache_folder() / "outputs").note_written(
        [Path("data/0")]
    )
    assert {path.name for path in cache_folder().iterdir()} == {"prepared", "listings", "outputs"}


def test_the_command_shows_the_size_and_prunes_every_kind_of_file(everything, command):
    size = sum(path.stat().st_size for path in cached_files())
    let_pass(40)
    before = listing(cache_folder())
    status, out, _ = command("cache")
    assert (status, out.splitlines()[-1]) == (0, f"{size / 1000:.1f} kB in {cache_folder()}")
    assert [line.split()[0][:5] for line in out.splitlines()[1:4]] == ["test-", "listi", "outpu"]
    assert out.count("40 days ago") == 3
    assert (
        f"{size / 1000:.1f} kB would be pruned" in command("cache", "--prune=30d", "--dry-run")[1]
    )
    assert listing(cache_folder()) == before
    assert "0 bytes pruned" in command("cache", "--prune", "50d")[1]
    rows = json.loads(command("cache", "--prune", "30d", "--json")[1])
    assert sum(row["pruned_bytes"] for row in rows) == size
    assert list(cache_folder().glob("*/*")) == []


@pytest.mark.parametrize("time", ["30", "-1d", "a month", ""])
def test_a_time_that_is_not_understood_removes_nothing(everything, command, time):
    before = cached_files()
    status, _, errors = command("cache", f"--prune={time}")
    assert (status, "is not a time" in errors, cached_files()) == (2, True, before)


def test_a_cache_that_does_not_exist_is_empty_and_a_file_in_its_place_is_named(tree, command):
    assert command("cache", "--prune", "1d")[0] == 0
    assert not cache_folder().exists()
    cache_folder().touch()
    assert "Check SAMESTEP_CACHE" in command("cache")[2]


def test_the_command_imports_no_torch(job):
    numbers("0")
    code = "import atexit, sys, samestep.cli as cli; atexit.register(lambda: print(*sys.modules))"
    line = [sys.executable, "-c", f"{code}; cli.main()", "cache", "--prune", "0s"]
    words = subprocess.run(line, capture_output=True, text=True, check=True).stdout.split()
    assert "pruned," in words and "torch" not in words


def test_reading_is_a_use_and_unused_data_goes_though_its_settings_are_still_used(job):
    numbers("012")
    numbers("345")
    let_pass(20)
    numbers("4")
    let_pass(20)
    samestep.cache("30d")
    assert still_cached() == "345"


def test_reading_a_listing_is_a_use(tree, monkeypatch):
    monkeypatch.setattr(files, "CACHED_FROM_FILES", 1)
    monkeypatch.setattr(files, "SETTLED_SECONDS", -1)
    find_files(tree("a"))
    let_pass(40)
    find_files("data")
    samestep.cache("30d")
    assert len(cached_files()) == 1


def test_the_end_of_a_long_job_is_a_use(job):
    prepared = numbers("012")
    let_pass(40)
    del prepared
    samestep.cache("30d")
    assert still_cached() == "012"


def test_a_job_that_has_run_for_weeks_keeps_what_its_next_worker_will_read(job):
    numbers("012")
    numbers("89")
    Path("train").touch()
    training = job("123", until="prepared")
    training.send_signal(signal.SIGSTOP)
    let_pass(40)
    (row,) = samestep.cache("0s")
    assert row["used_by"][0].startswith(f"process {training.pid} on ")
    training.send_signal(signal.SIGCONT)
    Path("train").unlink()
    assert training.wait() == 0, training.output()
    assert still_cached() == "0123"


@pytest.mark.parametrize(
    "keep",
    [lambda whole: whole.take([1]), lambda whole: whole[1][5:], pickle.dumps],
    ids=["part", "array", "pickle"],
)
def test_whatever_can_still_read_a_result_keeps_it(job, keep):
    kept = keep(numbers("01"))
    kept = pickle.loads(kept) if isinstance(kept, bytes) else kept
    samestep.cache("0s")
    assert still_cached() == "01"
    del kept
    samestep.cache("0s")
    assert cached_files() == set()


def test_a_forked_worker_that_ends_leaves_its_parents_results_in_use(job, run_python):
    numbers("0")
    code = """
import os, sys, samestep
prepared = prepare(["data/0"], None, name="test")
os.wait() if os.fork() else sys.exit()
samestep.cache("0s")
print(prepared[0].size)
"""
    assert run_python(code) == "1000"


def test_a_job_that_is_filling_the_cache_keeps_its_work_until_it_is_killed(job):
    filling = job("0123", until=2)
    samestep.cache("0s")
    assert len(prepare(["data/0", "data/1"], None, name="test").readable) == 2
    filling.kill()
    filling.wait()
    samestep.cache("0s")
    assert list(cache_folder().glob("*/*")) == []


def test_a_job_on_another_host_keeps_its_results_by_its_heartbeat(job):
    numbers("01")
    Path("train").touch()
    training = job("01", until="prepared")
    (token,) = cache_folder().rglob("*.use")
    owner, _, shards = token.read_text().partition("\n")
    token.write_text(json.dumps(json.loads(owner) | {"host": "node7"}) + "\n" + shards)
    let_pass(40)
    wait_until(lambda: time.time() - token.stat().st_mtime < 3600, training)
    training.kill()
    training.wait()
    for days, unused_for, is_kept in [(0.5, "0s", True), (20, "30d", True), (20, "30d", False)]:
        let_pass(days)
        samestep.cache(unused_for)
        assert any(cache_folder().rglob("*.data")) == is_kept
    assert cached_files() == set()


def test_a_job_that_starts_during_pruning_prepares_again_what_it_loses(job):
    numbers("01")
    (folder,) = cache_folder().glob("prepared/*")
    found = []
    starting = threading.Thread(target=lambda: found.extend(numbers("01")))
    with locked(folder):
        starting.start()
        wait_until(lambda: any(folder.glob(".lock-*")))
        for path in [*folder.glob("*.index"), *folder.glob("*.data")]:
            path.unlink()
    starting.join()
    assert [array[-1] for array in found] == [0, 1]


def test_pruning_that_was_suspended_and_lost_its_lock_removes_no_more(job, monkeypatch):
    def unlink(path, **options):
        remove(path, **options)
        if path.suffix == ".data":
            shutil.rmtree(path.with_name(".lock"))

    numbers("0")
    numbers("1")
    remove = Path.unlink
    monkeypatch.setattr(Path, "unlink", unlink)
    samestep.cache("0s")
    assert len(list(cache_folder().rglob("*.data"))) == 1


def test_a_full_disk_can_be_pruned(job, monkeypatch):
    def write_token(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    numbers("01")
    monkeypatch.setattr(locks, "write_token", write_token)
    samestep.cache("0s")
    assert list(cache_folder().glob("*/*")) == []


def test_what_killed_writers_left_goes_once_it_cannot_be_a_write_in_progress(everything):
    (folder,), (saved,) = cache_folder().glob("prepared/*"), cache_folder().glob("listings/*")
    (folder / f".lock-{'a' * 16}").mkdir()
    left = [folder / f"{'a' * 32}.use", folder / f".lock-{'a' * 16}" / ("a" * 16)]
    left += [saved.with_name(f".{start}{'a' * 32}.json") for start in ("", "partial-")]
    for path in left:
        path.write_bytes(saved.read_bytes()[:80] if path.suffix == ".json" else b"")
    (folder / f"{'b' * 32}.data").write_bytes(bytes(100))
    samestep.cache("0s")
    assert cached_files() == set(left)
    let_pass(1)
    samestep.cache("0s")
    assert list(cache_folder().glob("*/*")) == []


def test_nothing_of_the_users_is_counted_or_removed(everything):
    ours, (folder,) = cached_files(), cache_folder().glob("prepared/*")
    size = sum(path.stat().st_size for path in ours)
    copy = Path("backup", folder.name).absolute()
    copy.mkdir(parents=True)
    for path in folder.iterdir():
        (copy / path.name).write_bytes(path.read_bytes())
    (folder.parent / f"link-{'a' * 16}").symlink_to(copy)
    (folder / f"{'b' * 32}.data").symlink_to(next(copy.glob("*.data")))
    for name in (
        "thesis.tex",
        "prepared/cohort/scan.data",
        f"prepared/{folder.name}/notes.txt",
        f"prepared/{folder.name}/{'a' * 32}.data",
        f"prepared/{folder.name}/{'a' * 32}.use",
        f"listings/{'a' * 32}.json",
        f"listings/.{'a' * 32}.json",
        f"outputs/{'a' * 16}",
        f"outputs/{'b' * 16}/result.csv",
    ):
        (cache_folder() / name).parent.mkdir(exist_ok=True)
        (cache_folder() / name).write_text('{"mine": 1}')
    theirs, backup = cached_files() - ours, listing(copy)
    let_pass(40)
    rows = samestep.cache("0s")
    assert [sum(row[key] for row in rows) for key in ("bytes", "pruned_bytes")] == [0, size]
    assert (cached_files(), listing(copy)) == (theirs, backup)
