"""What a running job needs from SLURM."""

import logging
import os
import re
import socket
import subprocess

import psutil

from samestep.processes import stop_signals_blocked

log = logging.getLogger(__name__)

SUBMITTED_VARIABLE = "SAMESTEP_SUBMITTED"  # Set by the script that `submit` writes.


def _scontrol(*arguments: str) -> subprocess.CompletedProcess[str]:
    try:
        with stop_signals_blocked():  # A requeue sends SIGTERM to scontrol too.
            command = ["scontrol", *arguments]
            return subprocess.run(command, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(arguments, 1, "", str(error))


def node_address() -> str:
    """The name under which other nodes reach this one."""
    shown = _scontrol("show", "node", os.environ.get("SLURMD_NODENAME", socket.gethostname()))
    found = re.search(r"NodeAddr=(\S+)", shown.stdout)
    return found[1] if found else socket.gethostname()


def in_interactive_shell() -> bool:
    """Whether this process comes from the shell of `srun --pty bash`, and so is not a task.

    The steps started from that shell inherit its variable, but their tasks have no terminal.
    """
    task = int(os.environ.get("SLURM_TASK_PID", 0))
    if "SLURM_PTY_PORT" not in os.environ or task == os.getpid():
        return False
    try:
        return psutil.Process(task).terminal() is not None
    except psutil.Error:  # A container hides it.
        return os.isatty(0)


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
    if "SLURM_JOB_ID" not in env or SUBMITTED_VARIABLE in env or "SIGUSR1" not in received:
        return
    job = env["SLURM_JOB_ID"]
    if "SLURM_ARRAY_TASK_ID" in env:  # One task's own id names the whole array.
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    if obstacle := _requeue(job, received, progressed):
        log.warning(f"Job {job} does not requeue itself: {obstacle}. Submit it again to continue.")


def _requeue(job: str, received: set[str], progressed: bool) -> str | None:
    """Returns what stood in the way."""
    if received & {"SIGTERM", "SIGINT"}:
        return "it was also told to end, perhaps by scancel"
    if not progressed:
        return "no step was taken before the warning"
    answer = _scontrol("show", "job", job)
    if not answer.returncode:
        if "JobState=RUNNING" not in answer.stdout:
            return "SLURM is ending it"
        log.info(f"Requeueing job {job}.")
        answer = _scontrol("requeue", job)
    return f"scontrol failed ({answer.stderr.strip()})" if answer.returncode else None
