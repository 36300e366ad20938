"""Importing a task's file, and copying it into the run."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tasks import PLAIN

import samestep


def test_the_snapshot_holds_no_file_that_is_merely_named_like_a_module():
    Path("secrets").write_text("a token")
    Path("discreet.py").write_text("import secrets, tasks\nclass Mine(tasks.Plain): ...\n")
    samestep.train("discreet.py:Mine", run="a", steps=1)
    assert os.listdir("a/code") == ["discreet.py"]


@pytest.mark.slow
def test_a_profiled_script_is_the_source_of_its_task():
    Path("script.py").write_text(
        "import samestep, tasks\n"
        "class Mine(tasks.Plain):\n"
        "    def layers(self, width):\n"
        "        return super().layers(3)\n"
        "samestep.train(Mine, run='a', steps=1)\n"
    )
    subprocess.run([sys.executable, "-m", "cProfile", "-o", "profile", "script.py"], check=True)
    assert os.listdir("a/code") == ["script.py"]
    assert samestep.load("a").net[0].out_features == 3


STUDENT = """
class Student(tasks.Plain):
    def initialize(self):
        self.load_state_dict(TEACHER.state_dict())
"""
LOADING = "TEACHER = samestep.load('teacher')\n"


@pytest.mark.parametrize("lines", [LOADING + STUDENT, STUDENT + LOADING], ids=["above", "below"])
@pytest.mark.parametrize("teacher", [PLAIN, "student.py:Teacher"], ids=["elsewhere", "beside"])
def test_a_tasks_file_may_load_a_teacher_at_its_top_level(lines, teacher):
    Path("student.py").write_text(
        f"import samestep, tasks\nclass Teacher(tasks.Plain): ...\n{lines}"
        "samestep.train(Student, run='unasked')\n"
    )
    taught = samestep.train(teacher, run="teacher", steps=2).task.state_dict()
    student = samestep.train("student.py:Student", "optimizer.lr=0", steps=1).task
    torch.testing.assert_close(student.state_dict(), taught, rtol=0, atol=0)
    assert not Path("unasked").exists()


def test_importing_a_script_ends_where_it_loads_its_own_run():
    Path("using.py").write_text(
        "import samestep, tasks\nclass Mine(tasks.Plain): ...\n"
        "samestep.load('a')\nopen('unasked', 'w').close()\n"
    )
    samestep.train("using.py:Mine", run="a", steps=1)
    Path("using.py").write_text(Path("using.py").read_text() + "# Imported anew.\n")
    assert samestep.load("a").step == 1 and not Path("unasked").exists()


def test_a_class_below_a_call_of_train_is_explained():
    Path("late.py").write_text(
        "import samestep, tasks\nsamestep.train(tasks.Plain)\nclass Late(tasks.Plain): ...\n"
    )
    with pytest.raises(samestep.InputError, match=r"no 'Late'.*up to a call of samestep.*__main__"):
        samestep.train("late.py:Late")
