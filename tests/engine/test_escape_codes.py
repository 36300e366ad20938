"""The control characters of names, cells and settings are shown, and never sent to the terminal."""

import contextlib
import logging
import os
import pty
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import soundfile
from helpers import COMMAND

from samestep import InputError
from samestep.data import printable, read_collection, read_table

# Sets the window's title, rings the bell, and clears the screen by a code of one character.
NAME = "a\x1b]0;title\x07\x9b2J"
SHOWN = r"a\x1b]0;title\x07\x9b2J"


def test_no_control_character_but_tab_and_newline_is_left_and_all_writing_stays():
    everything = "".join(map(chr, range(0x10000)))
    left = {char for char in printable(everything) if unicodedata.category(char) in ("Cc", "Cs")}
    assert left == {"\t", "\n"}
    assert printable("a\u202egnp.exe") == r"a\u202egnp.exe"
    assert printable(text := "C:\\café\\犬 می\u200cخواهم 👩\u200d🔬") == text


def test_a_programs_own_handlers_and_tracebacks_get_printable_text(caplog):
    Path("a.wav").write_bytes(b"RIFF")
    Path("t.csv").write_text(f"path\na.wav\n{NAME}.wav\n", encoding="utf-8")
    read_collection("t.csv", "audio")
    logging.getLogger("other").warning(NAME)
    assert SHOWN in caplog.messages[-2]
    assert caplog.messages[-1] == NAME
    with pytest.raises(InputError) as refusal:
        read_table(NAME)
    assert str(refusal.value).startswith(SHOWN)


def assert_shown_on_a_terminal(*arguments, status=0):
    ours, theirs = pty.openpty()
    process = subprocess.Popen([*COMMAND, *arguments], stdout=theirs, stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert process.wait() == status, shown
    assert SHOWN.encode() in shown
    assert [code for code in ("\x1b]", "\x07", "\x9b") if code.encode() in shown] == []


@pytest.mark.slow
def test_no_command_sends_the_codes_in_files_classes_or_settings():
    for pitch, label in enumerate([NAME, "b"], 1):
        Path("data", label).mkdir(parents=True)
        for i in range(5):
            wave = np.sin(np.arange(800) * (pitch + i / 50))
            soundfile.write(f"data/{label}/{NAME}{i}.wav", wave, 16000)
    Path("data/b", f"{NAME}.wav").write_bytes(b"damaged")
    run, tiny = f"runs/{NAME}", ["channels=2", "width=8", "batch_size=4", "steps=1", "workers=0"]
    assert_shown_on_a_terminal("train", "audio.classify", "data=data", f"run={run}", *tiny)
    assert_shown_on_a_terminal("replay", run, "--step", "1")
    assert_shown_on_a_terminal("evaluate", run)
    assert_shown_on_a_terminal("report", run)
    assert_shown_on_a_terminal("runs")
    assert "\x1b" not in Path(run, "log.txt").read_text()


@pytest.mark.slow
def test_the_traceback_of_a_tasks_own_error_is_printable():
    Path("own.py").write_text(
        "import samestep\n"
        "class Own(samestep.Task):\n"
        f"    def __init__(self, config): raise ValueError({NAME!r})\n"
    )
    assert_shown_on_a_terminal("train", "own.py:Own", status=1)
