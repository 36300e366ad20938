"""Writes and submits the script of a SLURM job."""

import logging
import math
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from samestep.cluster.slurm import SUBMITTED_VARIABLE
from samestep.durations import to_seconds
from samestep.errors import InputError
from samestep.processes import STOPPED
from samestep.settings import SlurmSettings

log = logging.getLogger(__name__)

SETTINGS_FILE = "job.yaml"

# SLURM may warn up to a minute early, and counts limits in whole minutes.
_SHORTEST_WORK_SECONDS = 60

# SIGTERM stays untrapped. scancel sends it to this shell too, which then ends before it can
# requeue; a preemption sends it to the tasks alone, which save and exit with STOPPED.
_BODY = """
runs=({runs})
run=${{runs[${{SLURM_ARRAY_TASK_ID:-0}}]}}
job=${{SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}}${{SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}}
export SLURM_EXPORT_ENV=ALL  # Or srun would follow the job's --export, and drop what is set here.
{setup}
export {submitted}=1 PYTHONPATH=$run/code${{PYTHONPATH:+:$PYTHONPATH}} PYTHONDONTWRITEBYTECODE=1
saved() {{ ls "$run/checkpoints" 2>/dev/null | grep '^step-' | tail -n 1; }}
stays() {{ echo "Job $job does not requeue itself: $1. To continue: samestep submit $run" >&2; }}

before=$(saved)
srun {srun}{python} -P {program} train "$run/{settings}"
status=$?
if [ $status = {stopped} ]; then
    if [ "$(saved)" = "$before" ]; then
        stays "it stopped without a new checkpoint"
    else
        scontrol requeue "$job" || stays "scontrol failed"
    fi
fi
exit $status
"""

# PYTHONPATH has no way to name a folder with a colon.
_WITH_SNAPSHOT_FIRST = (
    "-c 'import sys; sys.path.insert(0, sys.argv.pop(1)); from samestep.cli import main; main()' "
    '"$run/code"'
)

# These say how to reach the cluster. Inside a job, SLURM's other variables describe that job.
_OF_THE_CLUSTER = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_SACK")


class Job(NamedTuple):
    """A script, and the sbatch options that its header holds."""

    script: str
    options: list[str]


def job(settings: SlurmSettings, name: str, runs: Sequence[Path], tasks_per_node: int) -> Job:
    """One job for one run, or an array with a task for each of several."""
    limit, warning = math.ceil(to_seconds(settings.time) / 60), round(to_seconds(settings.warning))
    if limit * 60 - warning <= _SHORTEST_WORK_SECONDS:
        raise InputError(
            f"slurm.warning={settings.warning} leaves no time to train in slurm.time="
            f"{settings.time}, since SLURM may warn a minute early. Ask for more time."
        )
    if settings.gpus and not settings.cpus and not any("cpus" in o for o in settings.options):
        log.warning(
            "slurm.gpus comes without slurm.cpus. Many clusters then give each GPU one core, which "
            "leaves none to load its data. Add slurm.cpus=8, say."
        )
    logs = runs[0] / "slurm-%j.log" if len(runs) == 1 else runs[0].parent / "slurm-%A_%a.log"
    options = {
        "job-name": name,
        "output": f"{str(logs.parent).replace('%', '%%')}/{logs.name}",
        "open-mode": "append",
        "time": limit,
        "signal": f"USR1@{warning}",
        "nodes": settings.nodes,
        "ntasks-per-node": tasks_per_node,
        "gres": f"gpu:{settings.gpus}" if settings.gpus else None,
        "cpus-per-task": settings.cpus,
        "mem": settings.memory,
        "partition": settings.partition,
        "account": settings.account,
        "array": f"0-{len(runs) - 1}" if len(runs) > 1 else None,
    }
    given = [f"--{key}={value}" for key, value in options.items() if value is not None]
    given = ["--requeue", *given, *settings.options]
    header = "".join(f"#SBATCH {_directive(option)}\n" for option in given)
    body = _BODY.format(
        runs=" ".join(shlex.quote(str(run)) for run in runs),
        setup="\n".join(settings.setup),
        submitted=SUBMITTED_VARIABLE,
        srun=f"--cpus-per-task={settings.cpus} " if settings.cpus else "",
        python=shlex.quote(sys.executable),
        program=_WITH_SNAPSHOT_FIRST if any(":" in str(run) for run in runs) else "-m samestep",
        settings=SETTINGS_FILE,
        stopped=STOPPED,
    )
    return Job(f"#!/bin/bash\n{header}{body}", given)


def _directive(option: str) -> str:
    """One option, quoted as sbatch reads a #SBATCH line, which is not as a shell would."""
    flag, equals, value = option.partition("=")
    if not (flag.startswith("-") and flag.replace("-", "").isalnum()):
        raise InputError(f"slurm.options takes one option each, as --name=value, not {option!r}.")
    if not value.isprintable():
        raise InputError(
            f"The value of {flag} holds a line break or a control character; remove it."
        )
    if value and shlex.quote(value) != value:
        value = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    return flag + equals + value


def send(path: Path, options: Sequence[str]) -> str:
    """Submit a script, and return the job's id.

    Its `options` are given again, because the user's SBATCH_* variables beat a script's header.
    """
    try:
        sent = subprocess.run(
            ["sbatch", "--parsable", *options, path],
            env=_outside_any_job(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
    except FileNotFoundError:
        raise InputError(
            "There is no sbatch on this machine. Submit from a login node of the cluster, or add "
            "--dry-run to see the script."
        ) from None
    if sent.returncode:
        raise InputError(
            f"SLURM refused the job: {sent.stderr.strip()}. Check the slurm.* settings."
        )
    return sent.stdout.strip().partition(";")[0]


def _outside_any_job() -> dict[str, str]:
    """A new job inherits this environment, and its srun would take an old job's for options."""
    of_a_job = ("SLURM_", "SLURMD_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(of_a_job) or name.startswith(_OF_THE_CLUSTER)
    }
