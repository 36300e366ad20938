"""Two torchrun nodes, each in a network namespace of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from helpers import assert_same_run, records, saved_steps, start, summary, wait_until
from tasks import BUSY

import samestep

pytestmark = pytest.mark.slow

SETTINGS = ["steps=120", "checkpoint.every=5", "device=cpu"]


def ip(*arguments):
    return subprocess.run(["ip", *arguments], check=True, capture_output=True)


@pytest.fixture
def nodes(needs):
    needs(os.geteuid() == 0 and shutil.which("ip"), "network namespaces need root and iproute2")
    names = [f"samestep-{os.getpid()}-{node}" for node in (0, 1)]
    added = subprocess.run(["ip", "netns", "add", names[0]], capture_output=True)
    needs(added.returncode == 0, "this machine does not allow network namespaces")
    try:
        ip("netns", "add", names[1])
        ip(*f"link add wire netns {names[0]} type veth peer wire netns {names[1]}".split())
        for node, name in enumerate(names):
            ip("-n", name, "address", "add", f"192.0.2.{node + 1}/24", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def torchrun(nodes, node, count, *words):
    return start(
        *[f"--nnodes={count}", "--nproc-per-node=1", "--max-restarts=3", "--rdzv-backend=c10d"],
        "--rdzv-endpoint=192.0.2.1:29400",
        f"--rdzv-conf=is_host={int(node == 0)},last_call_timeout=1",
        f"--local-addr=192.0.2.{node + 1}",
        *["-m", "samestep", "train", BUSY, "run=a", *SETTINGS, *words],
        command=["ip", "netns", "exec", nodes[node], sys.executable, "-m", "torch.distributed.run"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "wire"},
    )


def test_a_job_on_two_nodes_restarts_by_itself_after_a_worker_is_killed(nodes, toy):
    Path("slow").touch()
    toy(SLOW={"from": 7, "while": "slow"})
    agents = [torchrun(nodes, node, "2") for node in (0, 1)]
    try:
        wait_until(lambda: len(records("a")) > 7 and saved_steps("a"), agents[0])
        psutil.Process(agents[1].pid).children()[0].kill()
        os.remove("slow")
        assert [agent.wait(400) for agent in agents] == [0, 0], [a.output() for a in agents]
    finally:
        for agent in agents:
            agent.kill()
    starts = summary("a")["starts"]
    assert len(starts) == 2 and starts[1]["step"] >= 5 and starts[1]["processes"] == 2
    samestep.train(BUSY, *SETTINGS, run="straight", processes=2)
    assert_same_run("straight", "a")


def test_a_node_joins_with_the_same_bits_and_does_not_start_the_run_afresh(nodes, toy, monkeypatch):
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")  # Or no node can join late.
    samestep.train(BUSY, *SETTINGS, run="a", stop_after=2)
    Path("slow").touch()
    toy(SLOW={"from": 7, "while": "slow"})
    words = ["steps=400", "optimizer.passes=4"]
    first = torchrun(nodes, 0, "1:2", *words, "--fresh")
    wait_until(lambda: len(records("a")) > 7, first)
    assert summary("a.old")["step"] == 2
    # The first node restarts its process to let this one in, and torchrun does not count that.
    second = torchrun(nodes, 1, "1:2", *words, "--fresh")

    def starts():
        return summary("a")["starts"] if Path("a/summary.json").exists() else []

    wait_until(lambda: any(start["processes"] == 2 for start in starts()), first)
    assert [start["processes"] for start in starts()] == [1, 2] and starts()[1]["step"] > 7
    assert [path.name for path in Path().glob("a.old*")] == ["a.old"]
    os.remove("slow")
    assert [first.wait(400), second.wait(400)] == [0, 0], first.output()
    assert_same_run(samestep.train(BUSY, *SETTINGS, *words, run="straight").run, "a")
