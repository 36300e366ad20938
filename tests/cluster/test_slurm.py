"""Jobs on a real SLURM, which `.ci/slurm` starts in a network namespace."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from helpers import COMMAND, assert_same_run, records, summary, wait_until
from tasks import BUSY, PLAIN

import samestep

CONTROL = Path(__file__).parents[2] / ".ci/slurm"


class Cluster:
    def __init__(self, folder, namespace):
        self.folder, self.namespace = folder, namespace

    def run(self, *command, check=True):
        environment = os.environ | {"SLURM_CONF": f"{self.folder}/slurm.conf"}
        arguments = ["nsenter", f"--net=/run/netns/{self.namespace}", *map(str, command)]
        done = subprocess.run(arguments, capture_output=True, text=True, env=environment)
        assert done.returncode == 0 or not check, done.stdout + done.stderr
        return done.stdout.strip()

    def show(self, job):
        time.sleep(0.3)
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job)))

    def wait_for(self, job, state, restarts):
        def reached():
            shown = self.show(job)
            if shown["JobState"] == "PENDING" and shown["Reason"] == "BeginTime":
                time.sleep(1)  # A start in the second of the requeue has its credential refused.
                # Refused if the job has started by itself in the meantime.
                self.run("scontrol", "update", f"job={job}", "StartTime=now", check=False)
            ended = shown["JobState"] in ("FAILED", "COMPLETED", "CANCELLED")
            logs = "".join(path.read_text() for path in Path().rglob("slurm-*"))
            found = shown["JobState"] in state.split() and int(shown["Restarts"]) == restarts
            assert found or not ended, (shown, logs)
            return found

        wait_until(reached)


@pytest.fixture(scope="module")
def slurm(needs):
    present = os.geteuid() == 0 and all(map(shutil.which, ["slurmctld", "munged", "ip"]))
    needs(present, "needs root, and Debian's slurm-wlm, munge and iproute2")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        os.chmod(folder, 0o755)
        namespace = f"samestep-slurm-{os.getpid()}"
        try:
            subprocess.run([CONTROL, "start", folder, namespace], check=True)
            yield Cluster(folder, namespace)
        finally:
            subprocess.run([CONTROL, "stop", folder, namespace], check=False)


@pytest.fixture
def slow(toy):
    Path("slow").touch()
    toy(SLOW={"from": 0, "while": str(Path("slow").absolute())})


def log_of(job):
    (log,) = Path().rglob(f"slurm-{job}.*")
    return log.read_text()


def wait_for_training(run, starts):
    def training():
        begun = summary(run)["starts"] if Path(run, "summary.json").exists() else []
        return len(begun) == starts and len(records(run)) > begun[-1]["step"] + 1

    wait_until(training)


@pytest.mark.slow
def test_a_job_on_two_nodes_is_warned_and_preempted_and_ends_with_the_same_bits(slurm, slow):
    Path("task.py").write_text("from tasks import Busy\n\nclass Mine(Busy):\n    pass\n")
    job = slurm.run(*COMMAND, "submit", "task.py:Mine", "run=a", "steps=400", "slurm.nodes=2")
    Path("task.py").write_text("raise SystemExit('a queued job must not see this edit')")
    wait_for_training("a", starts=1)
    slurm.run("scancel", "--signal=USR1", job)
    slurm.wait_for(job, "RUNNING", restarts=1)
    wait_for_training("a", starts=2)
    rival = slurm.run("sbatch", "--parsable", "-p", "high", "-N2", "--exclusive", "--wrap", "true")
    slurm.wait_for(rival, "COMPLETED", restarts=0)
    os.remove("slow")
    slurm.wait_for(job, "COMPLETED", restarts=2)
    starts = summary("a")["starts"]
    assert [start["processes"] for start in starts] == [2, 2, 2]
    assert 0 < starts[1]["step"] < starts[2]["step"]
    samestep.train(BUSY, run="straight", steps=400, processes=2, device="cpu")
    assert_same_run("straight", "a")


@pytest.mark.slow
def test_passes_keep_the_bits_from_one_process_to_a_job_on_two_nodes_and_back(slurm):
    words = ["optimizer.passes=3", "steps=12", "device=cpu"]
    samestep.train(BUSY, *words, run="a", stop_after=4)
    slurm.run("srun", "--nodes=2", *COMMAND, "train", "a", "stop_after=8", check=False)
    samestep.train("a")
    assert [start["processes"] for start in summary("a")["starts"]] == [1, 2, 1]
    assert_same_run(samestep.train(BUSY, *words, run="straight").run, "a")


@pytest.mark.slow
def test_each_task_of_a_sweep_is_requeued_or_cancelled_by_itself(slurm, slow):
    parent = 'it\'s $(touch pwned) 100% "odd"'
    job = slurm.run(*COMMAND, "submit", PLAIN, f"run={parent}", "steps=5000", "--sweep", "seed=0,1")
    runs = [f"{parent}/seed={seed}" for seed in (0, 1)]
    for run in runs:
        wait_for_training(run, starts=1)
    slurm.run("scancel", "--signal=USR1", f"{job}_1")
    slurm.wait_for(f"{job}_1", "PENDING RUNNING", restarts=1)
    slurm.wait_for(f"{job}_0", "RUNNING", restarts=0)
    slurm.run("scancel", job)
    slurm.wait_for(f"{job}_0", "CANCELLED", restarts=0)
    wait_until(lambda: summary(runs[0])["status"] == "stopped")
    time.sleep(3)  # Long enough for a wrong requeue to show.
    assert slurm.show(f"{job}_0")["JobState"] == "CANCELLED"
    assert len(list(Path(parent).glob("slurm-*.log"))) == 2 and not Path("pwned").exists()


@pytest.mark.slow
def test_a_crash_or_a_stop_without_progress_is_not_requeued(slurm, toy):
    samestep.train(PLAIN, run="stuck", stop_after=3)
    stuck = slurm.run(*COMMAND, "submit", "stuck", "stop_after=3")
    toy(RAISE=[9])
    crash = slurm.run(
        *COMMAND, "submit", PLAIN, "run=crash", "checkpoint.every=2", "slurm.setup=touch set-up"
    )
    for job, status in ((stuck, "75:0"), (crash, "1:0")):
        slurm.wait_for(job, "FAILED", restarts=0)
        assert slurm.show(job)["ExitCode"] == status
    assert Path("set-up").exists()
    assert "does not requeue itself: it stopped without a new checkpoint" in log_of(stuck)


@pytest.mark.slow
def test_a_users_own_script_is_requeued_on_a_warning(slurm, slow):
    Path("job.sh").write_text(
        f"#!/bin/bash\nsrun {sys.executable} -m samestep train {PLAIN} run=a steps=300\n"
    )
    job = slurm.run("sbatch", "--parsable", "job.sh")
    wait_for_training("a", starts=1)
    slurm.run("scancel", "--signal=USR1", job)
    slurm.wait_for(job, "PENDING RUNNING", restarts=1)
    os.remove("slow")
    slurm.wait_for(job, "COMPLETED", restarts=1)
    assert summary("a")["status"] == "finished" and summary("a")["starts"][1]["step"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("script", ["submitted", "own", "own, without scontrol"])
def test_a_job_that_cannot_requeue_itself_says_so(slurm, slow, script):
    if script == "submitted":
        words = ["run=a", "steps=300", "slurm.options=--no-requeue"]
        job = slurm.run(*COMMAND, "submit", PLAIN, *words)
    else:
        path = "env PATH=/nowhere" if "without" in script else ""
        command = f"srun {path} {sys.executable} -m samestep train {PLAIN} run=a steps=300"
        job = slurm.run("sbatch", "--parsable", "--no-requeue", "--wrap", command)
    wait_for_training("a", starts=1)
    slurm.run("scancel", "--signal=USR1", job)
    slurm.wait_for(job, "FAILED", restarts=0)
    assert f"Job {job} does not requeue itself: scontrol failed" in log_of(job)


@pytest.mark.slow
def test_a_job_gets_its_settings_and_its_snapshot_whatever_the_users_profile_says(slurm):
    source = "import os\nfrom tasks import Plain\n\nclass Mine(Plain):\n    pass\n\nprint({})\n"
    Path("mine.py").write_text(source.format("'as submitted', os.environ.get('GREETING')"))
    profile = ["SBATCH_EXPORT=NONE", "SBATCH_PARTITION=high", "SBATCH_TIMELIMIT=7"]
    settings = {
        "partition": "low",
        "time": "1h",
        "options": ["--hold"],
        "setup": [f"export GREETING=hello PYTHONPATH={shlex.quote(os.environ['PYTHONPATH'])}"],
    }
    words = ["mine:Mine", "run=runs/12:30", f"slurm={json.dumps(settings)}"]
    job = slurm.run("env", *profile, *COMMAND, "submit", *words).split()[-1]
    assert [slurm.show(job)[key] for key in ("Partition", "TimeLimit")] == ["low", "01:00:00"]
    Path("mine.py").write_text(source.format("'edited later'"))
    slurm.run("scontrol", "release", job)
    slurm.wait_for(job, "COMPLETED", restarts=0)
    assert "as submitted hello" in log_of(job)


@pytest.mark.slow
def test_an_interactive_shell_trains_alone_and_the_jobs_from_it_are_whole(slurm):
    program = shlex.join(COMMAND)
    Path("typed.sh").write_text(
        "set -e\n"
        "[ $SLURM_PROCID = 0 ] || exit 0\n"
        f"{program} train {PLAIN} run=alone < /dev/null\n"
        f"srun --overlap {program} train {PLAIN} run=step\n"
        f"{program} submit {PLAIN} run=job processes=2 slurm.memory=10M > submitted\n"
    )
    shell = "srun --ntasks=2 --mem-per-cpu=1M --pty bash typed.sh"
    slurm.run("script", "--quiet", "--return", "--command", shell)  # Which gives it a terminal.
    slurm.wait_for(Path("submitted").read_text().strip(), "COMPLETED", restarts=0)
    counts = [summary(run)["starts"][0]["processes"] for run in ("alone", "step", "job")]
    assert counts == [1, 2, 2]


def test_a_dry_run_shows_the_script_and_writes_nothing():
    settings = {"gpus": 4, "nodes": 2, "time": "1h30min", "cpus": 8, "options": ["--qos=long"]}
    script = samestep.submit(PLAIN, slurm=settings, dry_run=True)
    for option in (
        "gres=gpu:4",
        "ntasks-per-node=4",
        "nodes=2",
        "time=90",
        "qos=long",
        "signal=USR1@120",
    ):
        assert f"\n#SBATCH --{option}\n" in script
    assert os.listdir() == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"time": "2min"}, "no time to train"),
        ({"account": "a\nrm -rf x"}, "line break"),
        ({"options": ["--qos=a", "rm -rf x"]}, "--name=value"),
    ],
)
def test_a_job_that_could_not_work_is_refused(settings, message):
    with pytest.raises(samestep.InputError, match=message):
        samestep.submit(PLAIN, slurm=settings, dry_run=True)
