"""What a running job needs from SLURM."""

import logging
import os
import re
import socket
import subprocess

log = logging.getLogger(__name__)

SUBMITTED_VARIABLE = "SAMESTEP_SUBMITTED"  # Set by the script that `submit` writes.


def _scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(arguments, 1, "", str(error))


def node_address() -> str:
    """The name under which other nodes reach this one."""
    shown = _scontrol("show", "node", os.environ.get("SLURMD_NODENAME", socket.gethostname()))
    found = re.search(r"NodeAddr=(\S+)", shown.stdout)
    return found[1] if found else socket.gethostname()


def tasks_on_this_node() -> int:
    """From a list such as `2(x3),1`: two tasks on each of three nodes, then one."""
    listed = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ["SLURM_STEP_TASKS_PER_NODE"])
    counts = [int(tasks) for tasks, nodes in listed for _ in range(int(nodes or 1))]
    return counts[int(os.environ["SLURM_NODEID"])]


def cores_per_task(tasks: int) -> int | None:
    """As asked for, or else an equal share of what the node's `tasks` were given."""
    if "SLURM_CPUS_PER_TASK" in os.environ:
        return int(os.environ["SLURM_CPUS_PER_TASK"])
    on_node = os.environ.get("SLURM_CPUS_ON_NODE")
    return None if on_node is None else max(1, int(on_node) // tasks)


def requeue_after_warning(received: set[str], progressed: bool) -> None:
    """Put a job from the user's own script back in the queue, once SIGUSR1 has made it save."""
    env = os.environ
    if "SLURM_JOB_ID" not in env or SUBMITTED_VARIABLE in env or received != {"SIGUSR1"}:
        return  # A SIGTERM may come from scancel, and requeueing would revive the job.
    if not progressed:
        log.warning("No step was taken before the warning, so the job is not requeued.")
        return
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:  # One task's own id names the whole array.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    if "JobState=RUNNING" in _scontrol("show", "job", job).stdout:
        log.info(f"Requeueing job {job}.")
        if (requeued := _scontrol("requeue", job)).returncode:
            log.warning(f"Job {job} could not be requeued: {requeued.stderr.strip()}")
