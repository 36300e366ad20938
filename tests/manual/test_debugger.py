import os
import pty
import select
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND

TASK = """
from tasks import Plain

class Paused(Plain):
    def forward(self, batch):
        if self.training and self.step == 5:
            breakpoint()
        return super().forward(batch)
"""


@pytest.mark.slow
def test_a_breakpoint_gets_a_prompt_that_the_progress_bar_leaves_alone():
    Path("paused.py").write_text(TASK)
    ours, theirs = pty.openpty()
    words = ["train", "paused.py:Paused", "processes=1", "workers=0"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen([*COMMAND, *words], env=os.environ | {"TERM": "xterm"}, **streams)
    os.close(theirs)

    def read_until(text):
        shown = b""
        while text not in shown:
            shown += os.read(ours, 4096)
        return shown

    try:
        shown = read_until(b"(Pdb) ")
        assert "━".encode() in shown and shown.endswith(b"(Pdb) ")
        assert select.select([ours], [], [], 0.5)[0] == []
        assert shown.rfind(b"\x1b[?25h") >= shown.rfind(b"\x1b[?25l"), "the cursor is hidden"
        os.write(ours, b"p int(self.step) * 111\ncontinue\n")
        assert b"555" in read_until(b"finished at step 12")
        assert process.wait() == 0
    finally:
        process.kill()
