"""The installed package, run from an empty folder outside the checkout."""

import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from helpers import assert_same_run, listing, summary
from manual import stand_ins
from manual.pages import ROOT, blocks

import samestep

pytestmark = pytest.mark.slow

SHORT = ["steps=2", "evaluate.every=null"]

# Python imports this at the start of every process, data workers included.
LIKE_WINDOWS = """
import multiprocessing, os, signal, sys

for name in "SIGUSR1 SIGUSR2 SIGHUP SIGQUIT SIGKILL SIGALRM pthread_sigmask".split():
    delattr(signal, name)
for name in ("sched_getaffinity", "setsid", "killpg"):
    vars(os).pop(name, None)
multiprocessing.set_start_method("spawn")
if "--multiprocessing-fork" in sys.argv:
    open("a worker was spawned", "w").close()
"""


def assert_demo_works(environment, *arguments):
    before = listing(environment.packages / "samestep")
    done = environment.samestep("demo", *arguments)
    assert done.returncode == 0, done.stderr
    assert os.listdir() == ["runs"]
    (run,) = Path("runs").iterdir()
    assert summary(run)["status"] == "finished" and (run / "report.html").exists()
    assert listing(environment.packages / "samestep") == before


def test_the_wheel_holds_every_file_of_the_package_and_nothing_else(wheel, repository):
    source = repository / "src"
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files
    assert {"samestep/py.typed", "samestep/reporting/report.css"} <= files


def test_the_readme_names_the_wheel_and_trains_no_file_that_only_a_clone_has(wheel):
    readme = ROOT / "README.md"
    assert f'pip install "{wheel.name}[audio]"' in readme.read_text("utf-8")
    assert [block.place for block in blocks(readme) if "examples/" in block.text] == []


def test_the_demo_runs_and_writes_nothing_into_the_package(install):
    assert_demo_works(install("wheel", "audio"), *SHORT)


def test_git_installs_the_files_of_the_wheel(install, wheel):
    environment = install("git", "audio")
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/RECORD")]
        differing = [n for n in names if archive.read(n) != (environment.packages / n).read_bytes()]
    assert differing == []
    assert "train" in environment.samestep("--help").stdout


@pytest.mark.full
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_whole_demo_runs_when_pip_fetches_every_dependency(install, source):
    environment = install(source, "audio", afresh=True)
    try:
        assert_demo_works(environment)
    finally:
        shutil.rmtree(environment.packages)  # Several gigabytes.


@pytest.mark.full
@pytest.mark.parametrize("recipe", ["mri", "video", "hand", "grounding"])
def test_each_other_demo_needs_only_its_own_extra(install, recipe):
    assert_demo_works(install("wheel", recipe), recipe, *SHORT)


def test_without_extras_a_task_trains_and_each_missing_extra_is_named(install):
    Path("text.txt").write_text("a line\n" * 100)
    script = f"""
import samestep
task = "{ROOT}/examples/language_model.py:LanguageModel"
tiny = dict(data="text.txt", width=8, context=8, steps=2)
run = samestep.train(task, **tiny).run
attempts = {{
    **{{name: lambda name=name: samestep.demo(name) for name in "audio mri video hand".split()}},
    "onnx": lambda: samestep.export(run, "model.onnx"),
    "tensorboard": lambda: samestep.train(task, "log.tensorboard=true", seed=1, **tiny),
    "wandb": lambda: samestep.train(task, "log.wandb=true", seed=2, **tiny),
}}
for extra, attempt in attempts.items():
    try:
        attempt()
    except samestep.InputError as error:
        print(extra, error)
"""
    bare = install("wheel")
    done = subprocess.run([bare.python, "-I", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    errors = dict(line.split(" ", 1) for line in done.stdout.splitlines())
    assert list(errors) == ["audio", "mri", "video", "hand", "onnx", "tensorboard", "wandb"]
    for extra, error in errors.items():
        assert f'pip install ".[{extra}]"' in error


def test_a_missing_extra_exits_2_with_one_message_and_leaves_no_run(install):
    done = install("wheel").samestep("demo")
    assert (done.returncode, done.stdout) == (2, "") and "Traceback" not in done.stderr
    assert 'pip install ".[audio]"' in done.stderr.splitlines()[-1]
    assert list(Path().glob("runs/*")) == []


def test_a_read_only_data_folder_works(install, needs):
    stand_ins.recordings(data := Path("recordings"))
    for path in listing(data):
        path.chmod(0o555 if path.is_dir() else 0o444)
    obedient = []
    if os.geteuid() == 0:  # Without this capability, root too is bound by permissions.
        needs(shutil.which("setpriv"), "as root, this needs setpriv")
        obedient = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"]
    refused = subprocess.run([*obedient, "touch", data / "new"], capture_output=True, text=True)
    assert str(data / "new") in refused.stderr
    words = ["train", "audio", f"data={data}", "preset=demo", *SHORT]
    done = install("wheel", "audio").samestep(*words, through=obedient)
    assert done.returncode == 0 and "Warning" not in done.stderr, done.stderr


def test_spawned_workers_and_the_signals_of_windows_give_the_same_run(install):
    Path("windows").mkdir()
    Path("windows/sitecustomize.py").write_text(LIKE_WINDOWS)
    variables = {"PYTHONPATH": str(Path("windows").absolute())}
    environment = install("wheel", "audio")
    stand_ins.recordings(Path("recordings"))
    words = ["data=recordings", "preset=demo", "holdout=0", "log.every=1", *SHORT]
    done = environment.samestep("train", "audio", *words, "run=a", "workers=1", **variables)
    assert done.returncode == 0, done.stderr
    assert Path("a worker was spawned").exists()
    assert_same_run("a", samestep.train("audio", *words, workers=0).run)

    script = """
import importlib, pkgutil, samestep
for module in pkgutil.walk_packages(samestep.__path__, "samestep."):
    importlib.import_module(module.name)
"""
    subprocess.run([environment.python, "-c", script], env=os.environ | variables, check=True)
