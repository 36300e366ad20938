"""Starts `python -m samestep…` as a fork of a server that has imported PyTorch already.

Importing PyTorch takes longer than most tests' training. Inside `starts()`, `subprocess.Popen`
asks the server for such a command, whoever calls it: a test, or samestep's launcher. The result is
a real child of the caller, with the arguments, environment, folder, streams, session and signal
mask that were asked for. It imports samestep afresh.

The server forks twice and the process in the middle exits, while the caller is what Linux calls a
subreaper. That makes the caller the new process's parent.

A fork differs from a new interpreter in three ways. All forks share one hash seed. /proc shows the
server's command line and environment. And it ends once its threads and exit handlers have, without
unloading its modules. A test to which that matters is marked `cold`. Other commands, and anything
that a fork cannot honour, get a new interpreter by themselves.
"""

import atexit
import ctypes
import gc
import importlib
import inspect
import os
import pickle
import re
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from typing import NamedTuple

LIBRARIES = ["torch", "torch._dynamo", "torch.distributed.elastic.multiprocessing"]
READ_AT_START = re.compile(r"(OMP|MKL|OPENBLAS|LD|LC|CUDA|TORCH|PYTORCH)_|PYTHON(?!PATH)|LANG")
PR_SET_CHILD_SUBREAPER = 36

# Popen's one step that makes the process. Pipes, waiting and signalling remain its own.
execute_child = subprocess.Popen._execute_child


class Request(NamedTuple):
    module: str
    arguments: list[str]
    path: list[str]
    environment: dict[str, str]
    folder: str
    new_session: bool
    blocked: set[int]


def request_for(options):
    """What Popen was asked for, or None if that needs a new interpreter."""
    special = ("executable", "preexec_fn", "pass_fds", "shell", "uid", "gid", "gids")
    if any(map(options.get, special)) or not isinstance(options["args"], list | tuple):
        return None
    if options["umask"] != -1 or options["process_group"] != -1:
        return None
    words = list(map(os.fsdecode, options["args"]))
    folder = os.path.abspath(options["cwd"] or ".")
    match words:
        case [sys.executable, "-m", module, *arguments]:
            path = [folder]
        case [sys.executable, "-P", "-m", module, *arguments]:
            path = []
        case _:
            return None
    environment = dict(os.environ if options["env"] is None else options["env"])
    entries = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    path += [os.path.join(folder, entry) for entry in entries]
    hooks = [os.path.join(entry, "sitecustomize.py") for entry in path if entry not in sys.path]
    if module.partition(".")[0] != "samestep" or any(map(os.path.exists, hooks)):
        return None
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    return Request(
        module, arguments, path, environment, folder, options["start_new_session"], blocked
    )


def read_at_start(environment):
    return {name: value for name, value in environment.items() if READ_AT_START.match(name)}


def set_subreaper(on):
    if ctypes.CDLL(None, use_errno=True).prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(on)):
        raise OSError(ctypes.get_errno(), "This kernel has no subreapers. Use pytest --cold.")


def connected_pair():
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class Server:
    """The caller's handle on a server, which starts on first use and ends with its connection."""

    def __init__(self):
        self.owner, self.environment = os.getpid(), dict(os.environ)
        self.connection = self.wait = None
        self.forks_left = float("inf")

    def can_fork(self, request):
        alike = read_at_start(request.environment) == read_at_start(self.environment)
        return alike and self.forks_left and self.owner == os.getpid()

    def fork(self, request, streams):
        """Returns the id of the new process, once that is in its session and is our child."""
        if self.connection is None:
            self.connection, theirs = connected_pair()
            with theirs:
                command = [sys.executable, "-P", __file__]
                self.wait = subprocess.Popen(command, stdin=theirs, env=self.environment).wait
        reading, writing = os.pipe()
        set_subreaper(True)
        try:
            with open(reading) as reply:
                with open(writing):
                    message = pickle.dumps(tuple(request))
                    socket.send_fds(self.connection, [message], [*streams, writing])
                answer = reply.read()
        finally:
            set_subreaper(False)
        assert answer, "the server in tests/warm.py started no process"
        self.forks_left -= 1
        if not self.forks_left:
            self.close()
        return int(answer)

    def close(self):
        if self.connection is not None:
            self.connection.shutdown(socket.SHUT_RDWR)  # Data workers hold copies of it.
            self.connection.close()
            self.wait()
            self.connection = None


@contextmanager
def starts(server):
    """Inside this block, `server` starts what it can. With None, every start is cold."""

    def execute(process, *given):
        options = inspect.signature(execute_child).bind(process, *given).arguments
        if not ((request := request_for(options)) and server.can_fork(request)):
            return execute_child(process, *given)
        ends = [options[name] for name in ("p2cread", "c2pwrite", "errwrite")]
        streams = [number if end == -1 else end for number, end in enumerate(ends)]
        process.pid, process._child_created = server.fork(request, streams), True
        pipes = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
        process._close_pipe_fds(*(options[name] for name in pipes))

    before = subprocess.Popen._execute_child
    subprocess.Popen._execute_child = execute if server else execute_child
    try:
        yield
    finally:
        subprocess.Popen._execute_child = before


# The rest runs in the server and its forks.


def serve(connection):
    """Returns only in a new process, with the request that it is to run."""
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    while True:
        message, files, _, _ = socket.recv_fds(connection, 1 << 20, 4)
        if not message:
            os._exit(0)
        if not (middle := os.fork()):
            break
        os.waitpid(middle, 0)
        for file in files:
            os.close(file)
    middle = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == middle:
        time.sleep(0.001)
    connection.close()
    request, (*streams, reply) = Request(*pickle.loads(message)), files
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    if request.new_session:
        os.setsid()
    os.chdir(request.folder)
    os.environ.clear()
    os.environ.update(request.environment)
    with open(reply, "w") as file:
        print(os.getpid(), file=file)
    return request


def run(request):
    sys.path[:0] = request.path
    sys.argv[1:] = request.arguments
    sys.stdout.reconfigure(line_buffering=os.isatty(1))
    tempfile.tempdir = None
    # A new interpreter's generators are unseeded, and Python's own is reseeded by the fork.
    sys.modules["torch"].default_generator.seed()
    importlib.import_module("numpy.random").seed()
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked)
    runpy.run_module(request.module, run_name="__main__", alter_sys=True)


def leave(ending):
    """Skips the unloading of modules, which for PyTorch takes longer than a short run."""
    if isinstance(status := ending.get("status"), int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)


def main():
    ending = {}
    atexit.register(leave, ending)  # Registered first, it runs after all other exit handlers.
    gc.disable()
    for name in LIBRARIES:
        importlib.import_module(name)
    gc.freeze()  # Or each fork's collector would write to every page, and so copy it.
    gc.enable()
    request, server = serve(socket.socket(fileno=os.dup(0))), None
    counts = [word[10:] for word in request.arguments if re.fullmatch(r"processes=\d+", word)]
    if counts and (ranks := int(counts[-1])) > 1:
        # Only a descendant can give a launcher children. This one is gone once they have started.
        ours, theirs = connected_pair()
        if spare := os.fork():
            theirs.close()
            server = Server()
            server.connection, server.forks_left = ours, ranks
            server.wait = lambda: os.waitpid(spare, 0)
        else:
            ours.close()
            request = serve(theirs)
    try:
        with starts(server):
            run(request)
        ending["status"] = 0
    except SystemExit as leaving:
        ending["status"] = leaving.code or 0
        raise


if __name__ == "__main__":
    main()
