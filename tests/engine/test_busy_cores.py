"""Threads sleep between operations while other processes need the cores, and compute the same."""

import os
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from helpers import wait_until

from samestep.engine import spinning

pytestmark = pytest.mark.skipif(
    not psutil.LINUX or len(os.sched_getaffinity(0)) < 2, reason="needs Linux and two cores"
)


@pytest.fixture(autouse=True)
def all_cores(monkeypatch):
    for name in ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(spinning, "_ROUND_SECONDS", 0.05)
    before = torch.get_num_threads()
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    yield
    torch.set_num_threads(before)
    wait_until(lambda: not is_running("core watch"), seconds=30)


def is_running(name):
    return any(thread.name == name for thread in threading.enumerate())


def compute_until(condition):
    numbers, deadline = torch.rand(10**6), time.monotonic() + 30
    expected = numbers.sum()
    while not condition():
        assert numbers.sum() == expected and time.monotonic() < deadline
    assert numbers.sum() == expected


def test_a_busy_process_is_noticed():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            with spinning.cores_shared():
                compute_until(lambda: is_running("idle team"))
        finally:
            busy.kill()


def test_threads_sleep_while_the_cores_are_crowded_and_no_longer(monkeypatch):
    crowded = threading.Event()

    def readings(_threads, done):
        while not done.wait(0.01):
            yield crowded.is_set()

    monkeypatch.setattr(spinning, "_crowding", readings)
    own, numbers = psutil.Process(), torch.rand(10**5)
    with spinning.cores_shared():
        numbers.sum()
        usual = own.num_threads()
        crowded.set()
        compute_until(lambda: own.num_threads() > usual + torch.get_num_threads())
        before = sleeps_of_others()
        for _ in range(200):
            numbers.sum()
            sum(range(20_000))  # Much shorter than a thread would spin.
        assert sleeps_of_others() - before >= 100
        crowded.clear()
        compute_until(lambda: own.num_threads() <= usual)


def sleeps_of_others():
    """Of the threads that are not Python's."""
    pythons = {thread.native_id for thread in threading.enumerate()}
    others = (thread.id for thread in psutil.Process().threads() if thread.id not in pythons)
    return sum(psutil.Process(thread).num_ctx_switches().voluntary for thread in others)


def test_a_users_own_choice_stands(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    with spinning.cores_shared():
        assert not is_running("core watch")
