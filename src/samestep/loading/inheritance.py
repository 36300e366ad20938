"""What a forked data worker must not share with the process that started it."""

import os
import sys
from contextlib import suppress

import psutil


def reopen_inherited_files() -> None:
    """Give this process its own position in each file that is open for reading.

    An archive that a dataset opened in `__init__` has one position for all forked workers, so
    each would read where another has just gone. Only Linux forks by default.
    """
    if sys.platform != "linux":
        return
    for file in psutil.Process().open_files():
        if file.mode == "r":
            with suppress(OSError), open(f"/proc/self/fd/{file.fd}", "rb", buffering=0) as own:
                own.seek(file.position)
                os.dup2(own.fileno(), file.fd, inheritable=os.get_inheritable(file.fd))
