import json
import os
import signal
import sys
from pathlib import Path

import pytest

# Tests run side by side and start processes of their own; spinning thread pools would fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Importing Lightning sets this, and every later command would then need a new interpreter.
os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["PYTHONPATH"] = os.pathsep.join(
    os.path.abspath(entry)
    for entry in [Path(__file__).parent, *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if entry
)
if sys.platform == "linux":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import devices
import warm
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

DATA = Path(os.environ.get("SAMESTEP_TEST_DATA", "../shared/data")).absolute()


DEVICE = pytest.StashKey[devices.Device]()
SERVER = pytest.StashKey[warm.Server]()


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="give each command a new interpreter")


def pytest_configure(config):
    # A shell's background job inherits an ignored Ctrl-C, and would pass that on to its commands.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.stash[DEVICE] = devices.set_up(config.option.markexpr)

    import torch

    # PyTorch lists the functions that `with torch.device(...)` redirects once, on first use. If
    # that is while transformers loads a model, the list has a stand-in for linspace, and later
    # tests fail.
    with torch.device("meta"):
        torch.empty(0)

    # CUDA does not survive a fork.
    if sys.platform == "linux" and not config.option.cold and not torch.cuda.is_available():
        config.stash[SERVER] = server = warm.Server()
        config.add_cleanup(server.close)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    cold = item.get_closest_marker("cold") or item.get_closest_marker("gpu")
    with warm.starts(None if cold else item.config.stash.get(SERVER, None)):
        return (yield)


def pytest_report_header(config):
    return f"GPU: {config.stash[DEVICE].description}"


@pytest.fixture(autouse=True)
def device_for_gpu_tests(request, needs):
    if request.node.get_closest_marker("gpu"):
        device = request.config.stash[DEVICE]
        if device.kind == "hidden":
            pytest.skip(device.description)
        needs(device.kind != "missing", device.description)


@pytest.fixture
def simulation(request, device_for_gpu_tests):
    """The `simulated_gpu` module, for a test that needs its switches."""
    if request.config.stash[DEVICE].kind != "simulated":
        pytest.skip("needs the simulated device: set SAMESTEP_SIMULATE_GPU=1")
    import simulated_gpu

    yield simulated_gpu
    simulated_gpu.limit_memory()
    simulated_gpu.slow_replays()
    simulated_gpu.computing(True)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["SAMESTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def nobody_left_behind():
    """Ends what `helpers.start` began, if the test failed before that ended."""
    import helpers

    earlier = len(helpers.STARTED)
    yield
    while len(helpers.STARTED) > earlier:
        helpers.kill_with_descendants(helpers.STARTED.pop())


@pytest.fixture(scope="session")
def real_data():
    """The folder of real sample data, which is not part of the project."""
    if not DATA.is_dir():
        pytest.skip("no real sample data: point SAMESTEP_TEST_DATA at its folder")
    return DATA.resolve()


@pytest.fixture(scope="session")
def needs():
    """`needs(present, reason)` skips a test. In CI, which installs everything, it fails it."""

    def check(present, reason):
        if not present:
            (pytest.fail if os.environ.get("SAMESTEP_TEST_STRICT") else pytest.skip)(reason)

    return check


@pytest.fixture
def toy(monkeypatch):
    """`toy(NAN=[3])` sets the switches of tests/tasks.py, and clears those set before."""

    def set_switches(**switches):
        for name in [name for name in os.environ if name.startswith("TOY_")]:
            monkeypatch.delenv(name)
        for name, value in switches.items():
            monkeypatch.setenv(f"TOY_{name}", json.dumps(value))

    return set_switches


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `samestep ARGUMENTS` in this process, and returns its status, output and errors."""
    from samestep.cli import main
    from samestep.processes import STOP_SIGNALS

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["samestep", *map(str, arguments)])
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        with pytest.raises(SystemExit) as ending:
            main()
        for number, handler in handlers.items():  # A command that has trained ignores them.
            signal.signal(number, handler)
        return ending.value.code or 0, *capsys.readouterr()

    return run
