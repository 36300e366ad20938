import signal
import subprocess
import sys
from pathlib import Path

import pytest

from samestep.data import cache_folder, replacing
from samestep.run.lock import Lock


def test_a_file_appears_whole_in_folders_that_are_made_for_it():
    with replacing("a/b/scan.npz") as temporary:
        assert temporary.name.startswith(".") and temporary.suffix == ".npz"
        temporary.write_text("new")
        assert not Path("a/b/scan.npz").exists()
    assert {path.name: path.read_text() for path in Path("a/b").iterdir()} == {"scan.npz": "new"}


def test_a_failed_write_leaves_the_old_file_and_nothing_else():
    Path("a").mkdir()
    Path("a/x.txt").write_text("old")
    with pytest.raises(OSError, match="disk"), replacing("a/x.txt") as temporary:
        temporary.write_text("half")
        raise OSError("the disk is full")
    assert {path.name: path.read_text() for path in Path("a").iterdir()} == {"x.txt": "old"}


def test_two_writers_of_one_file_do_not_mix():
    with replacing("x.txt") as first, replacing("x.txt") as second:
        first.write_text("ends last")
        second.write_text("ends first")
    assert Path("x.txt").read_text() == "ends last"


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_next_writer_of_a_run_removes_what_a_kill_left():
    code = (
        "import os, samestep.data\n"
        "with samestep.data.replacing('run/summary.json') as temporary:\n"
        "    temporary.write_text('{')\n"
        "    os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert len(list(Path("run").iterdir())) == 1
    Path("run/.partial-notes.txt").write_text("the user's")
    with Lock(Path("run")):
        pass
    assert [path.name for path in Path("run").iterdir()] == [".partial-notes.txt"]


@pytest.mark.skipif(sys.platform != "linux", reason="checks Linux's folders")
def test_the_cache_is_where_the_manual_says(monkeypatch, tmp_path):
    monkeypatch.delenv("SAMESTEP_CACHE", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_folder() == tmp_path / ".cache/samestep"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/samestep"
    monkeypatch.setenv("SAMESTEP_CACHE", "~/chosen")
    assert cache_folder() == tmp_path / "chosen"
