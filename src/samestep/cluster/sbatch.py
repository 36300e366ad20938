"""Writes and submits the script of a SLURM job."""

import logging
import math
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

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
{setup}
export {submitted}=1 PYTHONPATH=$run/code${{PYTHONPATH:+:$PYTHONPATH}} PYTHONDONTWRITEBYTECODE=1
saved() {{ ls "$run/checkpoints" 2>/dev/null | grep '^step-' | tail -n 1; }}

before=$(saved)
srun {srun}{python} -P -m samestep train "$run/{settings}"
status=$?
if [ $status = {stopped} ] && [ "$(saved)" != "$before" ]; then
    scontrol requeue "$job"
fi
exit $status
"""


def script(settings: SlurmSettings, name: str, runs: Sequence[Path], tasks_per_node: int) -> str:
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
    header = [
        f"#SBATCH {_directive(option)}" for option in ["--requeue", *given, *settings.options]
    ]
    return (
        "\n".join(["#!/bin/bash", *header])
        + "\n"
        + _BODY.format(
            runs=" ".join(shlex.quote(str(run)) for run in runs),
            setup="\n".join(settings.setup),
            submitted=SUBMITTED_VARIABLE,
            srun=f"--cpus-per-task={settings.cpus} " if settings.cpus else "",
            python=shlex.quote(sys.executable),
            settings=SETTINGS_FILE,
            stopped=STOPPED,
        )
    )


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


def send(path: Path) -> str:
    """Submit a script, and return the job's id."""
    try:
        sent = subprocess.run(["sbatch", "--parsable", path], capture_output=True, text=True)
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
