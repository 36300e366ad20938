"""The layout of a run folder, and its small files. Does not import torch."""

import json
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import pydantic

from samestep.errors import InputError
from samestep.run.files import read_json, unused_name, write_json, writing

FORMAT = 2
"""The newest that can be read. A file says 1 unless it needs more."""

Status = Literal["running", "stopped", "finished", "failed"]
Stored = TypeVar("Stored", bound=pydantic.BaseModel)


def check_format(found: Any, path: Path) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise InputError(
            f"{path} has format {found}, but this samestep reads up to format {FORMAT}. "
            "Upgrade samestep to open it."
        )


class Origin(pydantic.BaseModel):
    """The checkpoint that a branch goes on from."""

    run: str
    step: int


class _Choices(pydantic.BaseModel):
    """What a start takes over from an earlier one, and so must not be nonsense."""

    hardware: str = pydantic.Field("1 × ", pattern=r"^[1-9]\d* × ")
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    workers: pydantic.NonNegativeInt = 0
    microbatch: pydantic.PositiveInt | None = None
    threads: pydantic.PositiveInt = 1
    deterministic: bool = False
    compile: bool | None = None


def _checked(choices: dict[str, Any]) -> dict[str, Any]:
    _Choices.model_validate(choices, strict=True)
    return choices


Choices = Annotated[dict[str, Any], pydantic.AfterValidator(_checked)]


class Record(pydantic.BaseModel):
    """run.json: what a resume compares and reuses."""

    format: int = 1
    task: str
    """A recipe's name, `module:Class` or `/path/file.py:Class`."""
    requested: dict[str, Any]
    """As they were before the task's `resolve`: the computed settings, and any that it changed."""
    samples: int | None = None
    fingerprint: str | None = None
    tables: tuple[str, str, bool] | None = None
    """For training data from Hugging Face: its `loading.hugging_face.Tables`."""
    validation: tuple[int, str | None] | None = None
    """The length and the fingerprint of the validation data."""
    definitions: dict[str, str] = {}
    """Digests of what defined the task at first, besides its files."""
    choices: Choices = {}
    """How the latest start was carried out, and on which hardware."""
    auto: dict[str, Choices] | None = None
    """Those of the `choices` that `auto` made, by hardware. samestep 0.1 did not record them."""
    keep_every: int | None = None
    """`checkpoint.keep_every` of the latest start, in steps."""
    decay_start: int | None = None
    """The step after which the latest start's `schedule.decay` begins."""
    kept: list[int] = []
    """The checkpoints that earlier starts have kept permanently."""
    origin: Origin | None = None
    imported: str | None = None
    """The file that the run was made from. It has weights, and no training to go on with."""
    first_weights: dict[str, str] | None = None
    """Digests of the buffers and frozen parameters at step 0. samestep 0.1 did not record them."""


class Start(pydantic.BaseModel):
    """One start of a run: the first, or a resume."""

    time: str
    step: int
    hardware: str
    processes: int
    workers: int


class BadSample(pydantic.BaseModel):
    """A sample that could not be read."""

    index: int
    source: str | None
    cause: str


class Summary(pydantic.BaseModel):
    """summary.json: where the run stands."""

    status: Status = "running"
    step: int = 0
    steps: int | None = None
    """The planned length."""
    skipped_steps: int = 0
    best_step: int | None = None
    val: dict[str, float] = {}
    """The validation scores of the best step."""
    bad_samples: list[BadSample] = []
    """Training samples that were replaced."""
    left_out: list[BadSample] = []
    """Validation samples that could not be read."""
    starts: list[Start] = []
    seconds: dict[str, float] = {}
    """Over all starts: setup, data (waiting for it), step, evaluate, checkpoint."""
    if_slow: str | None = None
    """The training set's own advice for a run that waits for data."""
    error: str | None = None


def _inside(name: str) -> cached_property[Path]:
    return cached_property(lambda folder: folder.path / name)


@dataclass(frozen=True)
class RunFolder:
    """A run's folder, and the paths of what it holds."""

    path: Path

    config = _inside("config.yaml")
    record = _inside("run.json")
    summary = _inside("summary.json")
    metrics = _inside("metrics.jsonl")
    log = _inside("log.txt")
    checkpoints = _inside("checkpoints")
    code = _inside("code")
    predictions = _inside("predictions")
    scores = _inside("scores")
    pictures = _inside("pictures")
    samples = _inside("samples")
    account = _inside("data-account.txt")
    report = _inside("report.html")

    def pictures_of(self, split: str, variant: str = "") -> Path:
        return self.pictures / variant / ("" if split == "val" else split)

    def exists(self) -> bool:
        return self.config.is_file() and self.record.is_file()

    def has_trained(self) -> bool:
        """Whether there is anything in it to lose."""
        logged = self.metrics.is_file() and self.metrics.stat().st_size > 0
        return logged or any(self.checkpoints.glob("*step-*"))

    def require(self) -> "RunFolder":
        if not self.exists():
            found = "lacks config.yaml or run.json" if self.path.is_dir() else "is not a folder"
            raise InputError(
                f"There is no run at {self.path}: it {found}. `samestep runs` lists the runs."
            )
        return self

    def refuse_if_imported(self) -> None:
        if self.read_record().imported:
            raise InputError(
                f"{self.path} was imported, so it has weights but no training to go on with. To "
                f"fine-tune them, train in another folder with init_from={self.path}."
            )

    def read_record(self) -> Record:
        return _read(self.record, Record, "Put it back from a copy")

    def write_record(self, record: Record) -> None:
        write_json(self.record, record.model_dump())

    def read_summary(self) -> Summary:
        if not self.summary.exists():
            return Summary()
        return _read(self.summary, Summary, "Delete it, and training rebuilds it")

    def write_summary(self, summary: Summary) -> None:
        write_json(self.summary, summary.model_dump())

    def move_aside(self, needed: Iterable[Path]) -> Path:
        """Make room for a fresh run. Whatever holds a `needed` path is copied back."""
        aside = unused_name(self.path.with_name(f"{self.path.name}.old"))
        inside = {p.relative_to(self.path).parts[0] for p in needed if self.path in p.parents}
        with writing(aside):
            self.path.rename(aside)
            shutil.rmtree(aside / ".lock", ignore_errors=True)
            self.path.mkdir()
            for name in inside:
                if (aside / name).is_dir():
                    shutil.copytree(aside / name, self.path / name, symlinks=True)
                elif (aside / name).exists():
                    shutil.copy2(aside / name, self.path / name)
        return aside


def _read(path: Path, kind: type[Stored], fix: str) -> Stored:
    try:
        value = read_json(path)
    except InputError as error:
        raise InputError(f"{error} {fix}.") from error
    if isinstance(value, dict):
        check_format(value.get("format"), path.parent)
    try:
        json.dumps(value, allow_nan=False)  # What is read must be fit to be written back.
        return kind.model_validate(value)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged ({where}: {first['msg']}). {fix}.") from error
    except ValueError as error:
        raise InputError(f"{path} is damaged (a number is not finite). {fix}.") from error
