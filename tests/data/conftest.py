import subprocess
import sys
from pathlib import Path

import pytest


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
