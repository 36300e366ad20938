import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import samestep
from samestep.data import cache_folder, find_files, messages, prepare, progress
from samestep.data.cache import sharing
from samestep.processes import WaitEnded, listening

BUILDER = """
import os, signal, sys
import numpy as np
from samestep.data import find_files, prepare
from samestep.data.cache import shards

def decode(path):
    if path.name == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    return np.frombuffer(path.read_bytes(), np.uint8)

shards.SECONDS_BETWEEN_COMMITS = 0
prepare(find_files("data"), decode, name="test", workers=1)
"""


class Decoder:
    def __init__(self):
        self.calls = []

    def __call__(self, path):
        self.calls.append(path.name)
        if (data := path.read_bytes()) == b"bad":
            raise ValueError("no such codec")
        return np.frombuffer(data, np.uint8), {"size": np.int64(len(data))}


@pytest.fixture
def files(tree):
    for number in range(10):
        tree(str(number), content=bytes([number]) * 100 * number)
    return find_files("data")


def work_done(files, **options):
    """Prepare `files`, check every array, and return the names that had to be decoded."""
    decode = Decoder()
    prepared = prepare(files, decode, name="test", **options)
    assert [array.tobytes() for array in prepared] == [path.read_bytes() for path in files]
    return sorted(decode.calls)


def test_each_file_is_prepared_once_for_each_setting(files):
    assert work_done(files[:4]) == list("0123")
    assert work_done(files, workers=3) == list("456789")
    assert work_done(files[::-1]) == []
    assert work_done(files[:1], settings={"rate": 8000}) == ["0"]


def test_arrays_keep_type_and_shape_and_cannot_be_changed(files):
    arrays = [np.arange(6.0).reshape(2, 3).T, np.array(True), np.zeros((0, 4), np.float16)]
    prepared = prepare(files[:3], lambda path: arrays[int(path.name)], name="test")
    for found, expected in zip(prepared, arrays, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
    with pytest.raises(ValueError, match="read-only"):
        prepared[0][0] = 1


def test_files_are_prepared_side_by_side(files):
    both = threading.Barrier(2, timeout=60)
    prepared = prepare(files[:2], lambda _: np.array(both.wait()), name="test", workers=2)
    assert sorted(map(int, prepared)) == [0, 1]


def test_a_file_replaced_by_one_of_the_same_size_and_date_is_noticed(files):
    before = files[3].stat()
    work_done(files)
    while files[3].stat().st_ctime_ns == before.st_ctime_ns:
        files[3].write_bytes(b"x" * 300)
        os.utime(files[3], ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work_done(files) == ["3"]


def test_a_changed_companion_is_noticed(files):
    def header(path):
        return [Path(f"{path.name}.hdr")]

    work_done(files, companions=header)
    Path("2.hdr").write_text("new")
    assert work_done(files, companions=header) == ["2"]


def test_an_unreadable_file_is_named_with_its_cause(files, caplog):
    files[2].write_bytes(b"bad")
    prepared = prepare(files[:4], Decoder(), name="test")
    cause = f"{files[2]}: ValueError: no such codec"
    assert prepared.failures == {2: cause}
    assert cause in caplog.text
    assert prepared.take(prepared.readable).meta(2) == {"size": 300}
    with pytest.raises(samestep.InputError, match="no such codec"):
        prepared[2]
    with pytest.raises(samestep.InputError, match="no such codec"):
        prepare(files[2:3], Decoder(), name="test")


def test_a_missing_extra_is_not_blamed_on_the_files(files):
    with pytest.raises(samestep.InputError, match=r"^This needs the package"):
        prepare(files, lambda _: samestep.require("not_installed", "audio"), name="test")


def test_a_killed_builder_keeps_what_it_had_finished(files):
    killed = subprocess.run([sys.executable, "-c", BUILDER, "6"])
    assert killed.returncode == -signal.SIGKILL
    assert work_done(files) == list("6789")


@pytest.mark.parametrize(
    ("suffix", "damage", "again"),
    [
        (".data", lambda data: data[:-1], "9"),
        (".index", lambda data: data[:-1], "9"),
        (".index", lambda data: data[:64] + bytes([data[64] ^ 1]) + data[65:], "1"),
        (".index", lambda data: bytes(len(data)), "0123456789"),
    ],
)
def test_what_a_torn_cache_lost_is_prepared_again(files, suffix, damage, again):
    work_done(files)
    (path,) = cache_folder().rglob(f"*{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert work_done(files) == list(again)


def test_another_process_reads_a_pickle_that_holds_no_arrays(files, run_python):
    prepared = prepare(files, lambda path: np.full(100_000, int(path.name)), name="test")
    assert prepared[7][0] == 7
    assert Path("sent").write_bytes(pickle.dumps(prepared)) < 2000
    assert run_python("import pickle; print(pickle.load(open('sent', 'rb'))[7].sum())") == "700000"


def test_trouble_with_the_cache_folder_is_explained(files):
    prepared = prepare(files, Decoder(), name="test")
    shutil.rmtree(cache_folder())
    with pytest.raises(samestep.RunError, match="was removed"):
        prepared[1]
    cache_folder().write_text("a file in its place")
    with pytest.raises(samestep.RunError, match="set SAMESTEP_CACHE"):
        prepare(files, Decoder(), name="test")


def test_progress_is_plain_lines_on_standard_error_without_a_terminal(capsys, monkeypatch):
    assert list(progress("ab", "Reading")) == ["a", "b"]
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(messages, "SECONDS_BETWEEN_LINES", 0)
    list(progress("ab", "Reading"))
    out, err = capsys.readouterr()
    assert (out, err[:15]) == ("", "Reading: 1 of 2")
    assert "\x1b" not in err


def test_progress_is_a_bar_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    assert list(progress("ab", "Reading [x]")) == ["a", "b"]
    assert "Reading [x]" in terminal.getvalue()
    assert "2/2" in terminal.getvalue()


def test_a_stop_signal_ends_a_long_preparation_and_what_is_done_is_kept(monkeypatch):
    monkeypatch.setattr(sharing, "LONGEST_PAUSE_SECONDS", 0)
    files, seen = [Path(f"{number}.txt") for number in range(6)], []
    for file in files:
        file.touch()

    def decode(path):
        seen.append(path)
        if len(seen) == 3:
            stop.reasons.add("SIGTERM")
        return np.zeros(1)

    with listening() as stop, pytest.raises(WaitEnded):
        prepare(files, decode, name="stopped", workers=1)
    assert seen == files[:3]
    assert len(prepare(files, decode, name="stopped", workers=1).readable) == 6 and seen == files
