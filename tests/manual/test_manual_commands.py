"""Follows each page of the manual from top to bottom, in an empty folder.

bash    is run, with training cut to a few steps. Lines that install or call make are left to CI
python  is run as in a notebook, unless it is a file in examples/
sh, py  need a cluster, a GPU or a download, so they are only parsed

A block whose first line is a comment with a file's name, as `# task.py`, is saved under that name.
Data that a command names comes from stand_ins.py.
"""

import ast
import glob
import re
import shlex
import subprocess
import sys
import types
from pathlib import Path

import pytest
import typer
from helpers import listing
from manual import stand_ins
from manual.pages import PAGES, ROOT, blocks, lines

import samestep
from samestep.api.targets import recipes
from samestep.cli.commands import application

STEPS = 2
INSTALLS = re.compile(r"(make|pip|cd|source|git clone|python3? -m (venv|pip))\b")
FILE_NAME = re.compile(r"# ([\w/-]+\.\w+)\n")
EXAMPLES = [path.read_text("utf-8") for path in (ROOT / "examples").glob("*.py")]
UNCUT = re.compile("keep_every=|runs/straight|runs/resumed")  # A later line names one of its steps.
SMALLER = {"grounding prepare": ["--frames", "2", "--image-size", "64"]}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@pytest.fixture
def few_steps(monkeypatch):
    """The commands call these functions too. Keywords have the last word over `key=value`."""

    def cut(function):
        def call(*arguments, **settings):
            if UNCUT.search(str(arguments)):
                return function(*arguments, **settings)
            stops = "stop_after" in settings or any("stop_after=" in str(a) for a in arguments)
            short = {"steps": STEPS, "schedule.warmup": 0, "evaluate.every": None}
            return function(*arguments, **settings | short | ({"stop_after": 1} if stops else {}))

        return call

    for name in ("train", "sweep", "demo"):
        monkeypatch.setattr(samestep, name, cut(getattr(samestep, name)))


@pytest.fixture
def notebook(monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", types.ModuleType("__main__"))
    monkeypatch.syspath_prepend(Path.cwd())
    return vars(sys.modules["__main__"])


def run_line(line, command, place):
    words = shlex.split(re.sub(r"(replay .*--step) \d+", rf"\1 {STEPS}", line), comments=True)
    if words[0] != "samestep":
        subprocess.run(["bash", "-euo", "pipefail", "-c", line], check=True)
        return
    saved_as = words[-1] if words[-2] == ">" else None
    words = [m for word in words[1 : -2 if saved_as else None] for m in glob.glob(word) or [word]]
    status, out, errors = command(*words, *SMALLER.get(" ".join(words[:2]), []))
    assert status == (75 if "stop_after=" in line else 0), f"{place}: {line}\n{out}{errors}"
    if saved_as:
        Path(saved_as).write_text(out, "utf-8")
    if "--out" in words:
        assert Path(words[words.index("--out") + 1]).exists(), f"{place}: {line}"


@pytest.mark.slow
@each_page
def test_the_page_works_as_written(page, command, few_steps, notebook):
    data = {}
    for block in blocks(page):
        if name := FILE_NAME.match(block.text):
            Path(name[1]).parent.mkdir(parents=True, exist_ok=True)
            Path(name[1]).write_text(block.text, "utf-8")
        if block.language == "python" and not any(block.text in text for text in EXAMPLES):
            stand_ins.provide(re.findall(r'"([^"\n]*)"', block.text))
            exec(compile(block.text, block.place, "exec"), {} if name else notebook)
        for line in lines(block) if block.language == "bash" else []:
            if not INSTALLS.match(line):
                data |= {path: listing(path) for path in stand_ins.provide(shlex.split(line))}
                run_line(line, command, block.place)
    assert {path: listing(path) for path in data} == data, "a command wrote into its data"


@each_page
def test_what_cannot_run_here_has_real_commands_options_and_settings(page):
    for block in blocks(page):
        if block.language == "py":
            ast.parse(block.text, block.place)
        for line in lines(block) if block.language == "sh" else []:
            if found := re.search(r"(?:^|\s)samestep ([^|&>;]*)", line):
                parse(found[1])


@pytest.mark.parametrize("line", ["trian audio", "train audio --frseh", "submit audio slurm.gpu=4"])
def test_a_wrong_command_option_or_setting_would_be_noticed(line):
    with pytest.raises(Exception, match=r"trian|--frseh|slurm\.gpu\b"):
        parse(line)


def parse(line):
    words = shlex.split(line, comments=True)
    action = typer.main.get_command(application(words))
    while hasattr(action, "commands"):
        action, words = action.commands[words[0]], words[1:]
    given = action.make_context("samestep", words).params
    if given.get("target") in recipes():
        samestep.config(given["target"], *given.get("settings") or [])


@each_page
def test_every_make_target_exists(page):
    targets = set(re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split())
    named = re.findall(r"`make ([\w-]+)", page.read_text("utf-8"))
    shell = [line for b in blocks(page) if b.language in ("bash", "sh") for line in lines(b)]
    named += [line.split()[1] for line in shell if line.startswith("make ")]
    assert set(named) <= targets
