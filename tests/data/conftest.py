import subprocess
import sys
from pathlib import Path

import pytest
from helpers import start, wait_until


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """A function that makes the named files below `data/`. The test gets a cache of its own."""
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))

    def make(*names, content=b"RIFF\0\0\0\0WAVE"):
        for name in names:
            path = Path("data", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        return Path("data")

    return make


@pytest.fixture
def run_python():
    """A function that runs code after `from samestep.data import *`, and returns its output."""

    def run(code, megabytes=None):
        cap = f"import resource; resource.setrlimit(resource.RLIMIT_AS, ({megabytes} << 20,) * 2)"
        lines = [cap if megabytes else "", "from samestep.data import *", code]
        done = subprocess.run([sys.executable, "-c", "\n".join(lines)], capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode().strip()

    return run


@pytest.fixture
def job(tree):
    """A function that starts cache_job.py on some of the files `data/0` to `data/9`.

    With `until`, it returns once the job has printed that, or has reached that file and is held.
    """
    for number in range(10):
        tree(str(number), content=b"%d" % number)
    (decoded := Path("decoded")).touch()

    def begin(names, until=None):
        if isinstance(until, int):
            Path(f"hold-{until}").touch()
        process = start(*names, command=[sys.executable, Path(__file__).with_name("cache_job.py")])
        seen = decoded.read_text if isinstance(until, int) else process.output
        wait_until(lambda: until is None or str(until) in seen(), process)
        return process

    return begin
