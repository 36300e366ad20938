"""The command line, and the ways to name a task."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from helpers import COMMAND, assert_same_run, cli, records, summary
from tasks import BUSY, PLAIN, TYPED, Plain

import samestep
from samestep.cli.commands import application

OWN_TASK = """
from shapes import WIDTH
from tasks import Plain

class Mine(Plain):
    def layers(self, width):
        return super().layers(WIDTH)
"""


def command(*arguments):
    """Runs the command's own code in this process, and returns its exit status."""
    words = list(map(str, arguments))
    return application(words)(words, standalone_mode=False) or 0


def test_the_last_lines_name_the_best_step_and_the_report(toy, capsys):
    toy(SCORES={"4": 1.0, "8": 3.0, "12": 2.0})
    command("train", PLAIN, "run=a", "evaluate.every=4", "evaluate.best=max:scripted")
    printed = capsys.readouterr()
    assert printed.out.startswith("a: finished at step 12; step 8 was best\n")
    assert "The report is a/report.html" in printed.err


def test_an_evaluation_shows_its_progress(monkeypatch, capsys):
    samestep.train(PLAIN, run="a")
    monkeypatch.setattr("samestep.data.messages.SECONDS_BETWEEN_LINES", 0)
    samestep.evaluate("a")
    assert "Batches: 2 of 3" in capsys.readouterr().err


def test_an_export_has_the_same_bytes_each_time():
    samestep.train(TYPED, run="a", name='é "quoted" \\ \t')
    files = [samestep.export("a", f"{number}.safetensors") for number in range(4)]
    assert len({file.read_bytes() for file in files}) == 1
    assert samestep.load(samestep.import_run(TYPED, files[0], out="b")).config.name[0] == "é"


@pytest.mark.slow
def test_results_go_to_stdout_and_progress_to_stderr_with_the_right_status():
    stopped = cli("train", PLAIN, "run=a", "stop_after=3")
    assert (stopped.returncode, stopped.stdout) == (75, "a: stopped at step 3\n")
    assert re.search(r"step 1/12 .*epoch .*loss .*lr .*samples/s .*left", stopped.stderr)
    assert "\x1b" not in stopped.stderr
    wrong = cli("train", "a", "optimizer.lr=3")
    assert (wrong.returncode, wrong.stdout) == (2, "") and "Traceback" not in wrong.stderr


def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    process = subprocess.Popen(
        [*COMMAND, "train", PLAIN], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # The terminal closes with the process.
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0 and re.search("━.*step 12/12.*samples/s", shown.decode())


@pytest.mark.slow
def test_help_and_runs_do_not_import_torch():
    samestep.train(Plain)
    for arguments in (["--help"], ["train", "--help"], ["runs"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "samestep", *arguments],
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and done.stdout and not re.search(r"\| +torch\n", done.stderr)


def test_the_run_folder_holds_what_the_manual_says():
    samestep.train(PLAIN, run="a", evaluate={"every": 6})
    expected = {
        "config.yaml",
        "run.json",
        "summary.json",
        "metrics.jsonl",
        "log.txt",
        "report.html",
    }
    assert set(os.listdir("a")) == expected | {"checkpoints", "code", "predictions", "scores"}
    assert yaml.safe_load(Path("a/config.yaml").read_text())["optimizer"]["lr"] == 0.02
    logged = {
        "loss",
        "size",
        "lr",
        "lr/decay",
        "lr/no_decay",
        "grad_norm",
        "samples_per_second",
        "data_wait",
        "memory_mb",
    }
    assert logged <= set(records("a")[0]) and [r["step"] for r in records("a", "val")] == [6, 12]
    assert re.search(r"(?s)torch \d.*git: .*197 parameters on 1 × ", Path("a/log.txt").read_text())


def test_evaluate_replay_export_and_config_print_what_their_functions_return(capsys):
    result = samestep.train(PLAIN, run="a")

    def printed(*arguments):
        capsys.readouterr()
        assert command(*arguments) == 0
        return capsys.readouterr().out

    assert json.loads(printed("evaluate", "a", "--json")) == result.metrics
    assert (
        json.loads(printed("replay", "a", "--step", 3, "--json"))["indices"]
        == samestep.replay("a", 3).indices
    )
    assert Path(
        printed("export", "a", "--out", "a.safetensors", "--weights", "last").strip()
    ).exists()
    Path("b.yaml").write_text(text := printed("config", PLAIN, "seed=4"))
    assert "# The peak learning rate.\n  lr: 0.02" in text
    assert samestep.train("b.yaml").run == samestep.train(PLAIN, seed=4).run


def test_config_needs_no_data_but_training_does(capsys):
    assert command("config", "audio") == 0 and "\ndata: null" in capsys.readouterr().out
    with pytest.raises(samestep.InputError, match="data is required"):
        samestep.train("audio")


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("audoi", "Did you mean audio"),
        ("task.py", "task.py:MyTask"),
        ("gone.py:Task", "does not exist"),
        ("no_such_module:Task", "no module"),
        ("tasks:Gone", "Its tasks: Plain"),
        ("tasks:Points", "not a task"),
        ("runs/gone", "no run at"),
        ("gone.yaml", "gone.yaml"),
    ],
)
def test_a_wrong_target_is_explained(target, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.train(target)


@pytest.mark.slow
def test_changed_source_is_named_and_lost_source_comes_from_the_snapshot(capsys):
    Path("project").mkdir()
    Path("project/mine.py").write_text(OWN_TASK)
    Path("project/shapes.py").write_text("WIDTH = 3\n")
    Path("project/unrelated.py").write_text("")
    samestep.train("project/mine.py:Mine", run="a", stop_after=3)
    assert sorted(os.listdir("a/code")) == ["mine.py", "shapes.py"]
    Path("project/shapes.py").write_text("WIDTH = 3  # edited\n")
    samestep.train("a", stop_after=6)
    assert "changed since the run began: shapes.py." in capsys.readouterr().err
    shutil.rmtree("project")
    finished = cli("train", shutil.move("a", "b"))
    assert finished.returncode == 0 and "snapshot" in finished.stderr, finished.stderr


@pytest.mark.slow
def test_spawned_workers_give_what_forked_ones_do():
    Path("script.py").write_text(
        "import multiprocessing, samestep, tasks\n"
        "class Mine(tasks.Busy):\n"
        "    def collate(self, samples):\n"
        "        return super().collate(samples)\n"
        "if __name__ == '__main__':\n"
        "    multiprocessing.set_start_method('spawn')\n"
        "    samestep.train(Mine, run='a', workers=1, val_samples=0)\n"
    )
    subprocess.run([sys.executable, "script.py"], check=True)
    samestep.train(BUSY, run="forked", workers=1, val_samples=0)
    assert_same_run("forked", "a")


def test_importing_a_scripts_task_does_not_run_its_training():
    Path("script.py").write_text(
        "import samestep, tasks\nclass Mine(tasks.Plain): ...\nsamestep.train(Mine, run='own')\n"
    )
    assert samestep.train("script.py:Mine", run="a").status == "finished"
    assert not Path("own").exists()


@pytest.mark.slow
def test_training_works_without_the_signals_that_windows_lacks():
    program = (
        "import signal\n"
        "del signal.SIGUSR1, signal.pthread_sigmask\n"
        "import samestep\n"
        f"assert samestep.train({PLAIN!r}, workers=1).status == 'finished'\n"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.slow
def test_a_sweep_trains_each_combination_and_continues_where_it_stopped(toy):
    sweep = ["train", PLAIN, "run=s", "--sweep", "optimizer.lr=1e-3,3e-4", "--sweep", "seed=0,1"]
    toy(SIGNAL=[5])
    assert samestep.sweep(PLAIN, {"optimizer.lr": ["1e-3"], "seed": [0, 1]}, run="s")[0].step == 5
    assert os.listdir("s") == ["optimizer.lr=1e-3,seed=0"]
    toy()
    assert cli(*sweep).returncode == 0
    assert sorted(os.listdir("s")) == [
        f"optimizer.lr={lr},seed={s}" for lr in ("1e-3", "3e-4") for s in "01"
    ]
    assert [start["step"] for start in summary("s/optimizer.lr=1e-3,seed=0")["starts"]] == [0, 5]
    samestep.train(PLAIN, "optimizer.lr=3e-4", seed=1, run="alone")
    assert_same_run("alone", "s/optimizer.lr=3e-4,seed=1")


def test_a_run_that_diverges_does_not_hold_up_its_sweep():
    results = samestep.sweep(Plain, {"noise": [1e300, 0.1]})
    assert [result.status for result in results] == ["failed", "finished"]


def test_a_wrong_value_in_a_sweep_is_found_before_anything_trains():
    with pytest.raises(samestep.InputError, match="batch_size"):
        samestep.sweep(Plain, {"batch_size": [4, 0]})
    assert os.listdir() == []


def test_the_profiler_traces_a_few_steps():
    trace = json.loads((samestep.train(Plain, "log.profile=true").run / "profile.json").read_text())
    names = [event.get("name", "") for event in trace["traceEvents"]]
    assert "aten::addmm" in names and len({n for n in names if n.startswith("ProfilerStep")}) == 5


def test_a_task_may_bring_its_own_demo_and_commands(capsys):
    Path("own.py").write_text(
        "from tasks import Plain\n"
        "def greet(name: str):\n"
        "    print('hello', name)\n"
        "class Own(Plain):\n"
        "    commands = {'greet': greet}\n"
        "    presets = {'demo': {'steps': 2}}\n"
        "    @classmethod\n"
        "    def write_demo_data(cls, folder):\n"
        "        (folder / 'made').touch()\n"
    )
    assert command("own.py:Own", "greet", "you") == 0 and capsys.readouterr().out == "hello you\n"
    result = samestep.demo("own.py:Own")
    moved = Path(shutil.move(result.run, "moved")).absolute()
    assert result.step == 2 and (samestep.config(moved).data / "made").is_relative_to(moved)
    assert samestep.train(moved, fresh=True).status == "finished"
    assert (samestep.config(moved).data / "made").exists()


def test_without_a_gpu_a_large_preset_says_how_long_it_takes(capsys):
    class Large(Plain):
        presets = {"small": {"steps": 2}}

    samestep.train(Large, device="cpu", steps=10**9, stop_after=1)
    assert re.search(r"will take about \d+ (days|h). Try preset=small", capsys.readouterr().err)
    samestep.train(Large, device="cpu", preset="small")
    assert "preset=small" not in capsys.readouterr().err


@pytest.mark.parametrize("words", [["--lr", "3"], ["--steps=5"]])
def test_a_setting_typed_as_an_option_is_shown_how_to_write_one(command, words):
    status, _, errors = command("train", PLAIN, *words)
    assert status == 2 and "key=value" in errors
