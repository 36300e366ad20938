import json
import os
import signal
import socket
import struct
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import xxhash
from helpers import listing, start, wait_until

from samestep.data import cache_folder, fingerprint, prepare

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, forks and users")

ALL = "0123456789"


def decoded():
    return "".join(sorted(Path("decoded").read_text().split()))


def assert_all_succeed(*jobs):
    for one in jobs:
        assert one.wait() == 0, one.output()


def test_jobs_that_start_together_decode_each_file_once(job):
    jobs = [job(names) for names in (ALL, ALL, ALL[::-1], "02468")]
    assert_all_succeed(*jobs)
    assert decoded() == ALL
    assert {path.suffix for path in cache_folder().glob("*/*/*")} == {".data", ".index"}


@pytest.mark.slow
def test_a_job_waits_only_for_the_files_that_it_shares_with_another(job):
    first = job("012345", until=3)
    assert_all_succeed(job("0126"))
    overlapping = job("4578", until=f"Waiting for process {first.pid} ")
    assert decoded() == "0123678"
    Path("hold-3").unlink()
    assert_all_succeed(first, overlapping)
    assert decoded() == "012345678"


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed", "suspended"])
def test_one_of_the_waiting_jobs_goes_on_where_the_first_has_stopped(job, fate):
    first = job(ALL, until=6)
    others = [job(ALL, until="Waiting for") for _ in range(2)]
    first.send_signal(signal.SIGKILL if fate == "killed" else signal.SIGSTOP)
    os.waitid(os.P_PID, first.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    Path("hold-6").unlink()
    if fate == "suspended":
        os.utime(next(cache_folder().rglob("*.claim")), (time.time() - 100,) * 2)
    assert_all_succeed(*others)
    assert decoded() == "01234566789"


@pytest.mark.slow
@pytest.mark.parametrize("place", [{"host": "node7"}, {"view": "another container"}], ids=str)
def test_a_job_that_cannot_be_seen_from_here_is_waited_for_until_its_heartbeat_ends(job, place):
    first = job(ALL, until=6)
    first.kill()
    first.wait()
    Path("hold-6").unlink()
    (claim,) = cache_folder().rglob("*.claim")
    owner, _, keys = claim.read_bytes().partition(b"\n")
    claim.write_bytes(json.dumps(json.loads(owner) | place).encode() + b"\n" + keys)
    second = job(ALL, until="Waiting for")
    os.utime(claim, (time.time() - 100,) * 2)
    assert_all_succeed(second)
    assert decoded() == "01234566789"


def test_a_function_may_itself_ask_for_an_earlier_files_result(job):
    def running_sum(path):
        before = [f"data/{int(path.name) - 1}"] if path.name != "0" else []
        return np.array(int(path.name) + sum(prepare(before, running_sum, name="sums")))

    sums = prepare([f"data/{number}" for number in range(4)], running_sum, name="sums", workers=1)
    assert list(sums) == [0, 1, 3, 6]


def test_a_folders_lock_admits_one_process_at_a_time_and_outlives_no_holder(run_python):
    Path("folder/.lock").mkdir(parents=True)
    dead = {"host": socket.gethostname(), "pid": os.getpid(), "born": -100}
    Path("folder/.lock/token").write_text(json.dumps(dead))
    Path("count").write_text("0")
    run_python("""
import os, pathlib
from samestep.data.cache.sharing import locked
count = pathlib.Path("count")
os.fork(), os.fork()
for _ in range(50):
    with locked(pathlib.Path("folder")):
        count.write_text(str(int(count.read_text()) + 1))
""")
    assert Path("count").read_text() == "200"
    assert os.listdir("folder") == []


@pytest.mark.slow
def test_a_stop_signal_ends_a_run_that_waits_for_another_jobs_files(job):
    Path("waiting.py").write_text("""
import samestep, tasks
class Waiting(tasks.Plain):
    def dataset(self, split):
        samestep.data.prepare(["data/0"], None, name="test")
""")
    job("0", until=0)
    run = start("train", "waiting.py:Waiting", "run=a")
    wait_until(lambda: "Waiting for process" in run.output(), run)
    run.terminate()
    assert run.wait() == 75, run.output()


@pytest.mark.slow
def test_many_additions_are_read_with_few_open_files_even_if_every_array_is_kept(tree, run_python):
    tree(*map(str, range(160)))
    sums = run_python("""
import resource, numpy as np
resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))
files = [f"data/{number}" for number in range(160)]
singles = [prepare([file], lambda path: np.full(9, int(path.name)), name="n") for file in files]
together = prepare(files, None, name="n")
print(sum(array[8] for array in together), sum(one[0][8] for one in singles))
kept = list(together)
print(sum(array[8] for array in kept), any(array.flags.writeable for array in kept))
""")
    assert sums.split() == ["12720"] * 3 + ["False"]


def test_a_shard_that_has_grown_since_it_was_mapped_is_read_to_its_end(job):
    first = job("01", until=1)
    early = prepare(["data/0"], None, name="test")[0]
    Path("hold-1").unlink()
    assert_all_succeed(first)
    assert (early[-1], prepare(["data/1"], None, name="test")[0][-1]) == (0, 1)


READER = """
import logging, os, sys, concurrent.futures.thread, numpy as np
logging.basicConfig(stream=sys.stdout)
if os.getuid() == 0:  # For whom nothing is read-only.
    os.setuid(65534)
def decode(path):
    return np.array(int(path.read_text())), {{"by": "reader"}}
prepared = prepare({files!r}, decode, name="test")
print([(int(prepared[i]), prepared.meta(i)["by"]) for i in prepared.readable])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="sets Linux's cache folder")
def test_a_read_only_cache_is_used_and_what_it_lacks_goes_to_the_users_own(monkeypatch, run_python):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        monkeypatch.setenv("SAMESTEP_CACHE", f"{folder}/theirs")
        files = [f"{folder}/{name}" for name in ("1", "damaged", "2")]
        for file in map(Path, files):
            file.write_text(file.name)
        prepare(files[:1], lambda _: (np.array(1), {"by": "colleague"}), name="test")
        for path in (before := listing(cache_folder())):
            path.chmod(0o555)

        monkeypatch.setenv("XDG_CACHE_HOME", f"{folder}/theirs/nowhere")
        out = run_python(READER.format(files=files[:2]))
        assert "1 of 2 files cannot be read" in out and out.endswith("[(1, 'colleague')]")
        with pytest.raises(AssertionError, match=r"RunError: .* set SAMESTEP_CACHE"):
            run_python(READER.format(files=files))

        monkeypatch.setenv("XDG_CACHE_HOME", f"{folder}/own")
        for is_first in (True, False):
            out = run_python(READER.format(files=files))
            assert out.endswith("[(1, 'colleague'), (2, 'reader')]")
            assert (f"(1) are kept in {folder}/own/samestep" in out) == is_first
        assert listing(cache_folder()) == before


def test_a_cache_in_the_first_releases_format_is_read(tree):
    (path,) = tree("a").iterdir()
    status = path.stat()
    stamps = [str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    words = [*struct.unpack("<2Q", xxhash.xxh3_128_digest(repr(stamps).encode())), 0, 64, 68]
    check = (sum(a * b for a, b in zip(words, (3, 5, 7, 11, 13), strict=True)) + 1) % 2**64
    folder = cache_folder() / "prepared" / f"my-name-{fingerprint(1, 'my name', {'a': 1})[:16]}"
    folder.mkdir(parents=True)
    header = b'{"dtype": "<i2", "shape": [2], "meta": {"rate": 8}}'.ljust(64)
    (folder / f"{'0' * 32}.data").write_bytes(header + struct.pack("<2h", 5, -7))
    (folder / f"{'0' * 32}.index").write_bytes(struct.pack("<6Q", *words, check))
    prepared = prepare([path], None, name="my name", settings={"a": 1})
    assert (prepared[0].tolist(), prepared.meta(0)) == ([5, -7], {"rate": 8})
