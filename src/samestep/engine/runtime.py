"""What each `auto` setting means on this machine, and the process-wide switches that follow."""

import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep._torch import Convolution, default_compile_cache
from samestep.allocator import freed_memory
from samestep.cluster.rendezvous import own_cores
from samestep.cluster.world import World
from samestep.engine.devices import device_name, pick_device
from samestep.engine.sharding.units import modules_of
from samestep.engine.spinning import cores_shared
from samestep.loading.division import pass_size
from samestep.processes import raise_open_file_limit
from samestep.run.folder import Record
from samestep.settings import Config
from samestep.task import Task

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_RECORDED = ("precision", "workers", "microbatch", "deterministic", "compile")
_COMPILE_CACHE, _CUBLAS_WORKSPACE = "TORCHINDUCTOR_CACHE_DIR", "CUBLAS_WORKSPACE_CONFIG"


@dataclass(frozen=True)
class Runtime:
    """The way in which a run is carried out: its device, and a value for each `auto` setting.

    The rehearsal returns a copy with `microbatch`, `compile` and `graph` settled.
    """

    device: torch.device
    processes: int
    precision: str
    workers: int
    deterministic: bool
    microbatch: int | None
    channels_last: bool
    compile: bool | None
    graph: bool = False
    passes: int | None = None
    sharded: bool = False
    threads: int | None = None
    """Of a CPU whose rounding must not change. None leaves them as they are."""

    @property
    def hardware(self) -> str:
        return hardware_of(self.processes, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision == "fp32":
            return nullcontext()
        # Its cache of cast weights ends with the block, so a captured graph makes its own.
        return torch.autocast(self.device.type, _HALVES[self.precision])

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Set the process-wide switches, and put them back at the end of the block."""
        raise_open_file_limit()
        with ExitStack() as stack:
            for name in (_COMPILE_CACHE, _CUBLAS_WORKSPACE):
                stack.callback(_set_variable, name, os.environ.get(name))
            if self.threads is not None:
                stack.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self.threads)
            if self.device.type == "cpu" or not self.workers:
                stack.enter_context(freed_memory(kept=not self.sharded))
            if self.device.type == "cpu":
                stack.enter_context(cores_shared())
            elif self.device.type == "cuda":
                if self.deterministic:
                    os.environ.setdefault(_CUBLAS_WORKSPACE, ":4096:8")
                torch.cuda.set_device(self.device)
                cudnn, before = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
                stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
                stack.callback(torch.use_deterministic_algorithms, before)
                cudnn.benchmark = not self.deterministic
                torch.use_deterministic_algorithms(self.deterministic)
            yield

    def note_in(self, record: Record, config: Config) -> None:
        names = ("hardware", *_RECORDED, "channels_last", *(["threads"] if self.threads else []))
        record.choices = {name: getattr(self, name) for name in names}
        note_auto_choices(record, config)

    def __str__(self) -> str:
        switches = ("sharded", "deterministic", "channels_last", "compile")
        return ", ".join(
            [
                self.precision,
                f"{self.workers} data workers",
                *([f"{self.passes} passes"] if self.passes else []),
                *([f"microbatch {self.microbatch}"] if self.microbatch else []),
                *(name for name in switches if getattr(self, name)),
                *(["cuda_graph"] if self.graph else []),
            ]
        )


def hardware_of(processes: int, device: torch.device) -> str:
    return f"{processes} × {device_name(device)}"


def note_auto_choices(record: Record, config: Config) -> None:
    """Where `config` gave the value, what `auto` had chosen before stays on record."""
    auto, hardware = record.auto or {}, str(record.choices.get("hardware"))
    given = {name for name in _RECORDED if getattr(config, name) != "auto"}
    if chosen := {name: value for name, value in record.choices.items() if name not in given}:
        auto = auto | {hardware: auto.get(hardware, {}) | chosen}
    record.auto = auto


def earlier_choices(
    record: Record, config: Config, processes: int, device: torch.device
) -> dict[str, Any]:
    """What `auto` chose on this hardware. With `passes`, what rounds is as in the latest start."""
    hardware, latest = hardware_of(processes, device), record.choices
    chosen = (record.auto or {}).get(hardware, {})
    if not config.optimizer.passes:
        return chosen
    is_alike = latest.get("hardware") == hardware_of(recorded_processes(latest), device)
    kept = {
        name: latest[name] for name in ("channels_last", "threads") if is_alike and name in latest
    }
    own = {"workers": chosen["workers"]} if "workers" in chosen else {}
    return {"hardware": hardware} | own | kept


def choose_runtime(
    task: Task, device: torch.device, world: World, recorded: Mapping[str, Any]
) -> Runtime:
    """`recorded` holds an earlier start's choices, which stand if the hardware is the same."""
    config, on_gpu = task.config, device.type == "cuda"
    cores = own_cores()
    half = "bf16" if on_gpu and torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    runtime = Runtime(
        device=device,
        processes=world.size,
        precision=half if on_gpu else "fp32",
        # On a CPU, every core that loads data is a core that does not train.
        workers=min(cores - 1, 12) if device.type != "cpu" else min(cores // 4, 4),
        deterministic=device.type == "cpu",
        microbatch=None,
        channels_last=task.channels_last and _can_take_channels_last(task, device),
        compile=None if on_gpu else False,
    )
    if passes := config.optimizer.passes:  # No choice may depend on timing, or on the ranks.
        threads = torch.get_num_threads() if device.type == "cpu" else None
        runtime = replace(
            runtime, passes=passes, deterministic=True, compile=False, threads=threads
        )
    if world.size > 1 and modules_of(task):
        runtime = replace(runtime, sharded=True, channels_last=False, compile=False)
    values = {}
    if recorded.get("hardware") == runtime.hardware:
        values = {name: recorded[name] for name in _RECORDED if name in recorded}
        values["channels_last"] = runtime.channels_last and recorded.get("channels_last", True)
        values["threads"] = runtime.threads and recorded.get("threads", runtime.threads)
        values["workers"] = min(recorded.get("workers", runtime.workers), cores)
    values |= {name: value for name in _RECORDED if (value := getattr(config, name)) != "auto"}
    if passes:
        size = pass_size(config.batch_size, passes, task.group_size)
        values["microbatch"] = size if config.microbatch == "auto" else min(size, config.microbatch)
    return replace(runtime, **values)


def recorded_processes(recorded: Mapping[str, Any]) -> int:
    """The record keeps their number as part of its `hardware`."""
    return int(recorded.get("hardware", "1").partition(" × ")[0])


def single_process_runtime(task: Task, recorded: Mapping[str, Any]) -> Runtime:
    """With a run's `recorded` choices, if it trained on this kind of device."""
    as_recorded = World(size=recorded_processes(recorded))
    runtime = choose_runtime(task, pick_device(task.config), as_recorded, recorded)
    return replace(runtime, processes=1, sharded=False)


def _can_take_channels_last(task: nn.Module, device: torch.device) -> bool:
    """In that layout, oneDNN corrupts memory in the backward pass of a strided 1×1 convolution
    whose channels do not fill a vector (uxlfoundation/oneDNN#6035)."""
    if device.type != "cpu":
        return device.type != "mps"
    lanes = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8
    layers = (module for module in task.modules() if isinstance(module, nn.Conv2d | nn.Conv3d))
    return not any(
        max(layer.kernel_size) == 1 < max(layer.stride) and layer.in_channels < lanes
        for layer in layers
    )


def set_memory_format(task: nn.Module, channels_last: bool) -> None:
    """Lay out the convolutions' weights, which their outputs then follow."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for module in task.modules():
        if isinstance(module, Convolution):
            own = dict(module.named_parameters(recurse=False))
            if (weight := own.get("weight")) is not None:
                wanted = formats.get(weight.ndim) if channels_last else None
                laid_out = torch.empty_like(weight, memory_format=wanted or torch.contiguous_format)
                weight.data = laid_out.copy_(weight.detach())


def needs_plain_layout(error: BaseException) -> bool:
    """Whether a `view` or a custom kernel has failed on a channels-last tensor."""
    words = ("view size is not compatible", "contiguous")
    return isinstance(error, RuntimeError) and any(word in str(error) for word in words)


def keep_compiled_code_in(cache: Path) -> None:
    """In the run folder, where a requeued job finds it from any node, unless the user chose."""
    # PyTorch sets the variable to its default on import.
    default = default_compile_cache()
    if Path(os.environ.get(_COMPILE_CACHE, default)) == Path(default):
        os.environ[_COMPILE_CACHE] = str(cache)


def _set_variable(name: str, value: str | None) -> None:
    os.environ.pop(name, None)
    if value is not None:
        os.environ[name] = value
