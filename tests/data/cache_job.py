"""A job that prepares the files named on its command line, each of which holds a number.

It notes each file that it decodes in `decoded`, and waits at file N while `hold-N` exists. Then it
keeps its results while `train` exists, and at last has a newly spawned worker read them.
"""

import logging
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np

from samestep import locks
from samestep.data import prepare
from samestep.data.cache import shards


def wait_while(name):
    while os.path.exists(name):
        time.sleep(0.01)


def decode(path):
    with open("decoded", "a") as file:
        file.write(f"{path.name}\n")
    wait_while(f"hold-{path.name}")
    return np.full(1000, int(path.read_text()))


def check(prepared, names):
    assert [int(array[-1]) for array in prepared] == list(map(int, names))


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    shards.SECONDS_BETWEEN_COMMITS, locks.HEARTBEAT_SECONDS = 0, 0.05
    names = sys.argv[1:]
    prepared = prepare([Path("data", name) for name in names], decode, name="test", workers=1)
    print("prepared", flush=True)
    if os.path.exists("train"):
        wait_while("train")
        worker = multiprocessing.get_context("spawn").Process(target=check, args=(prepared, names))
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    check(prepared, names)
