"""The engine's settings. A task's `Config` adds its own and overrides these defaults."""

import copy
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    WrapValidator,
)
from pydantic.fields import FieldInfo

from samestep import durations

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass as _ModelType
else:
    _ModelType = type(pydantic.BaseModel)


class Free:
    """The mark of a setting that does not change what is computed.

    Write `Annotated[bool, samestep.Free]`. Such a setting may change at a resume, and does not
    enter the name of the default run folder.
    """


def _duration(value: Any) -> Any:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    durations.to_steps(value, 1, 1)
    return value


def _interval(value: Any) -> Any:
    if durations.to_steps(value := _duration(value), 1, 1) == 0:
        raise ValueError("an interval must be longer than zero")
    return value


def _time(value: Any) -> Any:
    if durations.to_seconds(str(value)) <= 0:
        raise ValueError("a time must be longer than zero")
    return value


def _interval_or_time(value: Any) -> Any:
    return _time(value) if durations.is_time(value) else _interval(value)


class Unasked(str):
    """The default of `evaluate.best`, as opposed to the same text given by the user."""


def _criterion(given: Any, as_text: Callable[[Any], str]) -> str:
    value = given if isinstance(given, Unasked) else as_text(given)
    if not re.fullmatch(r"last|(min|max):.+", value):
        raise ValueError("write max:SCORE, min:SCORE or last, as in max:accuracy")
    return value


def _score(value: str) -> str:
    if not re.fullmatch(r"(min|max):.+", value):
        raise ValueError("write max:SCORE or min:SCORE, as in min:loss")
    return value


def _device(value: str) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", value):
        raise ValueError("write auto, cpu, cuda, cuda:N or mps")
    return value


Duration = Annotated[int | str, BeforeValidator(_duration)]
Interval = Annotated[int | str, BeforeValidator(_interval)]
Time = Annotated[str, BeforeValidator(_time)]
Share = Annotated[float, pydantic.Field(ge=0, le=1)]
Decay = Annotated[float, pydantic.Field(ge=0, lt=1)]
Auto = Literal["auto"]


class _OverridesDefaults(_ModelType):
    """The metaclass that lets a subclass give an inherited setting a new default.

    `batch_size: int = 256`, `steps = 500` and `optimizer = {"lr": 0.1}` all work, and the setting
    keeps its checks and its text.
    """

    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any], **kw: Any) -> Any:
        inherited: dict[str, FieldInfo] = {}
        for base in reversed(bases):
            inherited |= getattr(base, "model_fields", {})
        engine = globals()["Config"].model_fields if "steps" in inherited else {}
        defaults = {}
        for key in [key for key in body if key in inherited]:
            value = body[key]
            keeps_type = key in engine or key not in _annotated_names(body)
            if isinstance(value, Mapping) and isinstance(inherited[key].default, Group):
                value, keeps_type = inherited[key].default.replace(**value), True
            if keeps_type and not isinstance(value, FieldInfo):
                defaults[key] = value
                # Redeclaring `steps: int` must not lose `| None`, nor `workers: int` its mark.
                body["__annotations__"] = body.get("__annotations__", {}) | {
                    key: inherited[key].annotation
                }
                body[key] = value
        for given, other in (("steps", "epochs"), ("epochs", "steps")):
            if engine and defaults.get(given) is not None and other not in defaults:
                defaults[other] = None
        model: Any = super().__new__(cls, name, bases, body, **kw)
        for key, value in defaults.items():
            field = model.model_fields[key] = copy.copy(inherited[key])
            field.default, field.default_factory = value, None
            if isinstance(value, Group):
                field.annotation = type(value)
        if defaults:
            model.model_rebuild(force=True, raise_errors=False)
        return model


def _annotated_names(body: dict[str, Any]) -> Any:
    if annotate := body.get("__annotate_func__"):  # Python 3.14 evaluates annotations lazily
        body["__annotations__"] = annotate(1)
    return body.get("__annotations__", {})


class Group(pydantic.BaseModel, metaclass=_OverridesDefaults):
    """A frozen group of settings, addressed as `group.key`. Groups merge key by key."""

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        validate_default=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        allow_inf_nan=False,
    )

    def replace(self, **changes: Any) -> Any:
        """A checked copy with these settings changed. A dict changes keys inside a group."""
        return self.model_validate(merge(dict(self), changes))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _merge_groups_with_their_defaults(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        groups = {
            key: field.default
            for key, field in cls.model_fields.items()
            if isinstance(field.default, Group) and isinstance(given.get(key), Mapping)
        }
        return merge(groups, given, lengths=issubclass(cls, globals().get("Config", ())))


def merge(base: Mapping[str, Any], layer: Mapping[str, Any], lengths: bool = True) -> dict:
    """Lay `layer` over `base`, key by key. Of `steps` and `epochs`, the one given last wins."""
    merged = dict(base)
    for key, value in layer.items():
        old = merged.get(key)
        if isinstance(value, Mapping) and isinstance(old, Mapping | Group):
            value = merge(dict(old), value, lengths=False)
        merged[key] = value
        if lengths and key in ("steps", "epochs") and value is not None:
            merged["epochs" if key == "steps" else "steps"] = None
    return merged


class OptimizerSettings(Group):
    """The optimiser and its update."""

    name: Literal["adamw", "adam", "sgd", "lars"] = "adamw"
    """adamw decays the weights apart from the gradient; the others add the decay to it."""
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate."""
    weight_decay: NonNegativeFloat = 0.0
    """By default only tensors of two or more dimensions decay."""
    momentum: Decay = 0.9
    """For sgd and lars."""
    nesterov: bool = False
    """For sgd and lars: Nesterov's form of momentum."""
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    """For adamw and adam."""
    eps: PositiveFloat = 1e-8
    """For adamw and adam."""
    trust: PositiveFloat = 0.001
    """The trust coefficient of lars."""
    clip_norm: PositiveFloat | None = None
    """The largest norm of the whole gradient. null is no clipping."""
    sam_rho: NonNegativeFloat = 0.0
    """The radius of sharpness-aware minimisation, around any optimiser. 0 is off."""
    ema: Decay | None = None
    """The decay of a moving average of the weights, which evaluation and export then use."""
    reference_batch: PositiveInt | None = None
    """When set, the learning rate is lr × batch_size / reference_batch."""
    passes: PositiveInt | None = None
    """Always cut the batch into this many passes, and add them in order. The run then has the
    same bits on any number of processes up to that many."""


class ScheduleSettings(Group):
    """The learning rate over the run."""

    name: Literal["cosine", "linear", "step", "constant", "plateau"] = "cosine"
    """How the learning rate falls after the warm-up."""
    warmup: Duration = 0
    """How long the learning rate rises linearly to its peak."""
    start: Share = 0.0
    """Where the warm-up starts, as a share of the peak."""
    floor: Share = 0.0
    """Where cosine and linear end, and plateau stops falling, as a share of the peak."""
    decay: Interval | None = None
    """For cosine and linear: hold the peak, and fall only over this last part of the run. The
    checkpoint where that begins is kept."""
    milestones: tuple[Duration, ...] = ("50%", "75%")
    """For step: after each of these, the learning rate is multiplied by factor."""
    factor: PositiveFloat = 0.1
    """For step and plateau."""
    metric: Annotated[str, AfterValidator(_score)] = "min:loss"
    """For plateau: the validation score that should improve, as min:SCORE or max:SCORE."""
    every: Interval = "1ep"
    """For plateau: how often that score is measured, on all the validation data."""
    patience: NonNegativeInt = 10
    """For plateau: how many measurements in a row may fail to improve. The next lowers the rate."""

    @pydantic.model_validator(mode="after")
    def _decays_in_a_shape(self) -> "ScheduleSettings":
        if self.decay is not None and self.name not in ("cosine", "linear"):
            raise ValueError("schedule.decay needs schedule.name=cosine or linear, for its shape")
        return self


class CheckpointSettings(Group):
    """When checkpoints are saved, and which are kept."""

    every: Annotated[int | str, BeforeValidator(_interval_or_time)] = "10min"
    """A duration or a time. A run also saves when it stops, ends or reaches a new best."""
    keep: PositiveInt = 2
    """How many of the newest checkpoints stay. The best one always does."""
    keep_every: Interval | None = None
    """Also save at each multiple of this duration, and keep those permanently."""


class EvaluationSettings(Group):
    """When a run validates, and how its best weights are chosen."""

    every: Interval | None = "10%"
    """How often to validate. The last step always is; null means only then."""
    at_start: bool = False
    """Also validate before step 1, as a baseline. Those weights do not compete for the best."""
    best: Annotated[str, WrapValidator(_criterion), PlainSerializer(str)] = Unasked("min:loss")
    """max:SCORE, min:SCORE or last. Where no validation gives a loss, the last weights are taken;
    if you give min:loss or a patience yourself, those with the lowest training loss."""
    samples: PositiveInt | None = None
    """While training, validate on at most this many evenly spaced samples. The end uses all."""
    patience: PositiveInt | None = None
    """Finish early after this many validations in a row without a new best."""
    batch_size: PositiveInt | None = None
    """Samples in an evaluation batch. null is the training batch_size."""


class LogSettings(Group):
    """Where metrics are written, and how often."""

    every: Interval = 10
    """How often a training step is written to metrics.jsonl."""
    tensorboard: bool = False
    """Write TensorBoard events to the run's tensorboard/ folder."""
    wandb: bool | str = False
    """Log to Weights & Biases: true, or the name of a project."""
    histograms: pydantic.StrictBool | Interval = False
    """How often TensorBoard and W&B get a histogram of each trained tensor and of its gradient.
    true is every 5% of the run."""
    profile: bool = False
    """Write a PyTorch profiler trace of a few steps to the run's profile.json."""


class FaultSettings(Group):
    """How many faults a run tolerates."""

    bad_samples: NonNegativeInt = 0
    """How many distinct unreadable training samples are replaced by others."""
    bad_steps: PositiveInt = 10
    """This many non-finite steps in a row fail the run."""
    timeout: Time = "10min"
    """A process that stops answering, or waits for a batch, for this long ends the job."""


class SlurmSettings(Group):
    """What `submit` asks of SLURM."""

    partition: str | None = None
    """null is the cluster's default."""
    account: str | None = None
    """The account to charge."""
    time: Time = "4h"
    """The limit of one allocation. The job requeues itself until the run is finished."""
    warning: Time = "2min"
    """How long before the limit the job is told to save."""
    nodes: PositiveInt = 1
    """How many machines."""
    gpus: NonNegativeInt = 0
    """GPUs on each node. Each gets one process."""
    cpus: PositiveInt | None = None
    """CPU cores for each process. Set it with gpus, so that the data workers have cores."""
    memory: str | None = None
    """Memory on each node, as sbatch takes it: 64G."""
    setup: tuple[str, ...] = ()
    """Shell lines that run before training, such as module load cuda."""
    options: tuple[str, ...] = ()
    """More sbatch options, such as --qos=long."""


class Config(Group):
    """Every setting of a run. Subclass it as `Config` inside a task."""

    preset: Annotated[str | None, Free] = None
    """One of the task's named sets of settings."""
    seed: NonNegativeInt = 0
    """Decides the initial weights, the data order, the augmentations and dropout."""
    batch_size: PositiveInt = 32
    """Samples in a step, over all processes. An epoch drops its incomplete last batch."""
    steps: PositiveInt | None = None
    """The length of the run. Of steps and epochs, the one given last wins."""
    epochs: PositiveInt | PositiveFloat | None = 10
    """The length of the run, in passes over the training data."""
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    init_from: Path | None = None
    """Start from these weights: a run folder, a checkpoint, safetensors or a PyTorch file."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """auto is bf16 on a GPU that has it, fp16 on an older one, and fp32 elsewhere."""

    run: Annotated[Path | None, Free] = None
    """The run folder. null is runs/<task>-<hash of what is computed>."""
    processes: Annotated[PositiveInt | Auto, Free] = "auto"
    """Training processes on this machine. auto is one for each GPU, but no more than the batch
    can be divided among. A demo takes one."""
    workers: Annotated[NonNegativeInt | Auto, Free] = "auto"
    """Data-loading workers for each process."""
    microbatch: Annotated[PositiveInt | Auto, Free] = "auto"
    """The most samples in one forward pass. auto halves it when memory runs out."""
    device: Annotated[str, AfterValidator(_device), Free] = "auto"
    """auto, cpu, cuda, cuda:N or mps. auto is cuda where there is a GPU, else cpu. If PyTorch
    cannot use the GPU, auto warns and takes the cpu."""
    deterministic: Annotated[bool | Auto, Free] = "auto"
    """Use only repeatable kernels. An exact resume on a GPU needs true; auto is false there,
    unless the run has optimizer.passes."""
    compile: Annotated[bool | Auto, Free] = "auto"
    """Use torch.compile. auto does on a GPU, when the run is long enough to repay it, unless it
    has optimizer.passes or is sharded."""
    cuda_graph: Annotated[bool | Auto, Free] = "auto"
    """Run the whole step as one CUDA graph. auto falls back, with the reason, where it cannot."""
    stop_after: Annotated[Interval | None, Free] = None
    """Stop, resumably, once this step is done. Not remembered by the run."""
    time_limit: Annotated[Time | None, Free] = None
    """Stop, resumably, before this time is up. Not remembered by the run."""
    checkpoint: Annotated[CheckpointSettings, Free] = CheckpointSettings()
    evaluate: Annotated[EvaluationSettings, Free] = EvaluationSettings()
    log: Annotated[LogSettings, Free] = LogSettings()
    faults: Annotated[FaultSettings, Free] = FaultSettings()
    slurm: Annotated[SlurmSettings, Free] = SlurmSettings()

    @pydantic.model_validator(mode="after")
    def _has_a_length(self) -> "Config":
        if self.steps is None and self.epochs is None:
            raise ValueError("the run has no length; set steps or epochs")
        return self


def flatten(group: Group, *, computed_only: bool = False) -> dict[str, Any]:
    """Settings by dotted key. With `computed_only`, those marked `Free` are left out."""
    flat: dict[str, Any] = {}
    for key, field in type(group).model_fields.items():
        if computed_only and Free in field.metadata:
            continue
        value = getattr(group, key)
        if isinstance(value, Group):
            inner = flatten(value, computed_only=computed_only)
            flat |= {f"{key}.{name}": item for name, item in inner.items()}
        else:
            flat[key] = value
    return flat
