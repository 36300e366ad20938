"""Nothing in a run folder is lost: not to tidying, a second writer, NFS or a later start."""

import errno
import json
import os
import shutil
import threading
import time
from pathlib import Path

import pytest
from helpers import listing, saved_steps
from tasks import Plain

import samestep
from samestep.run import lock


def test_a_run_that_loses_its_settings_file_keeps_its_checkpoints():
    class Robbed(Plain):
        def after_step(self, output):
            if self.step == 5:
                Path("a/config.yaml").rename("mine.yaml")

    samestep.train(Robbed, run="a")
    assert saved_steps("a") == [12]


def test_a_refused_first_start_leaves_no_folder():
    with pytest.raises(samestep.InputError, match="does not exist"):
        samestep.train(Plain, run="a", init_from="gone")
    assert os.listdir() == []


@pytest.mark.parametrize("moment", ["initialize", "step", "end"])
def test_a_writer_that_lost_its_lock_changes_no_result(moment):
    seen = {}

    def results():
        files = {path: at for path, at in listing("a").items() if path.is_file()}
        return {p: at for p, at in files.items() if p.name not in ("log.txt", "report.html")}

    def oust(now):
        if now == moment and not seen:
            shutil.rmtree("a/.lock")
            seen.update(results())

    class Ousted(Plain):
        def initialize(self):
            oust("initialize")

        def after_step(self, output):
            oust("step" if self.step == 5 else None)

        def load_state_dict(self, state, **options):
            oust("end" if self.step == 12 else None)
            return super().load_state_dict(state, **options)

    with pytest.raises(samestep.RunError, match="taken over"):
        samestep.train(Ousted, run="a")
    assert results() == seen


@pytest.mark.slow
def test_a_live_writer_keeps_its_lock_when_the_file_servers_clock_lags(monkeypatch):
    token = Path("a/.lock/token")
    token.parent.mkdir(parents=True)
    token.write_text(json.dumps({"host": "node7", "pid": 1, "born": 0}))
    servers_time = time.time
    monkeypatch.setattr(time, "time", lambda: servers_time() + 1000)
    threading.Timer(0.5, token.touch).start()
    with pytest.raises(samestep.InputError, match="node7"), lock.Lock(Path("a")):
        pass


def test_an_old_checkpoint_that_nfs_keeps_open_does_not_end_the_run(monkeypatch):
    def rmdir(path, **options):
        if Path(path).parent.name == "checkpoints":
            raise OSError(errno.ENOTEMPTY, "Directory not empty")
        remove(path, **options)

    remove = os.rmdir
    with monkeypatch.context() as patch:
        patch.setattr(os, "rmdir", rmdir)
        samestep.train(Plain, run="a", stop_after=9, checkpoint={"every": 3, "keep": 1})
    assert saved_steps("a") == [9]
    samestep.train("a")
    assert os.listdir("a/checkpoints") == ["step-00000012"]
