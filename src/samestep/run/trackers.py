"""Copies of the metrics log, and the samples and histograms, for TensorBoard and Weights & Biases.

metrics.jsonl is the record. A tracker that fails is dropped with a warning, and training goes on.
"""

import html
import logging
import os
import secrets
import tempfile
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from samestep.errors import missing_extra
from samestep.run.files import write_text
from samestep.run.folder import RunFolder
from samestep.run.samples import Picture, Sample, Sound, is_shown, read_sample, sample_files
from samestep.settings import Config

log = logging.getLogger(__name__)

# How long an unreachable server may hold up the start or the end of a run.
PATIENCE_SECONDS = 30
MAX_SAMPLES = 100  # Of one step.
MAX_WARNINGS = 5  # About samples, in one start.


class Histogram(NamedTuple):
    """How many values lie in each bin, from the lowest to the highest."""

    counts: list[int]
    edges: list[float]
    total: float
    sum_of_squares: float


class _Tracker(NamedTuple):
    """An open tracker. The writers take a step first, and `close` takes an exit status."""

    write: Callable[[int, dict[str, float]], None]
    write_sample: Callable[[int, str, Sample], None]
    write_histograms: Callable[[int, Mapping[str, Histogram]], None]
    close: Callable[[int], None]


class Trackers:
    """The trackers that `config.log` asks for, continuing after `step`."""

    def __init__(self, folder: RunFolder, config: Config, step: int) -> None:
        kinds = {"tensorboard": _tensorboard, "wandb": _wandb}
        wanted = [name for name in kinds if getattr(config.log, name)]
        for name in wanted:
            # A library that is installed but fails to import is a failure like any other.
            if find_spec(name) is None:
                raise missing_extra(name, name)
        self._open: dict[str, _Tracker] = {}
        self._warned: set[str] = set()
        for name in wanted:
            with self._guarded(name):
                self._open[name] = kinds[name](folder, config, step)

    def write(self, record: Mapping[str, Any]) -> None:
        """Pass on the numbers of one record of the log, as `train/loss`, `val/accuracy`…"""
        metrics = {
            f"{record['split']}/{key}": float(value)
            for key, value in record.items()
            if key != "step" and isinstance(value, int | float)
        }
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.write(record["step"], metrics)

    def write_histograms(self, step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.write_histograms(step, histograms)

    def write_samples(self, step: int, folder: Path) -> None:
        """Pass on the PNG, WAV and TXT files in and below `folder`, as `samples/NAME`."""
        if not self._open:
            return
        files = [(name, path) for name, path in sample_files(folder).items() if is_shown(path)]
        if len(files) > MAX_SAMPLES:
            self._warn_once(f"Trackers get only the first {MAX_SAMPLES} samples of a step.")
        for name, path in files[:MAX_SAMPLES]:
            for kind, tracker in self._open.items():
                try:
                    tracker.write_sample(step, f"samples/{name}", read_sample(path))
                except Exception as error:  # If the tracker is at fault, its next `write` says so.
                    self._warn_once(f"log.{kind} leaves out the sample {name}: {error}")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(message)
            log.warning(message)

    def __enter__(self) -> "Trackers":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self.close(failed=isinstance(error, Exception))

    def close(self, failed: bool = False) -> None:
        for name in list(self._open):
            with self._guarded(name):
                self._open.pop(name).close(int(failed))

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            log.warning(
                f"log.{name} failed and is off until the next start ({type(error).__name__}: "
                f"{error}). Training is not affected, and metrics.jsonl has every metric."
            )
            if tracker := self._open.pop(name, None):
                with suppress(Exception):
                    tracker.close(0)


def _tensorboard(folder: RunFolder, config: Config, step: int) -> _Tracker:
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.text.summary_v2 import text_pb
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides what a killed start logged beyond its last checkpoint.
    writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    def write_sample(step: int, name: str, sample: Sample) -> None:
        # The files go in as they are. `add_image` and `add_audio` would need them decoded.
        summary = Summary()
        if isinstance(sample, Picture):
            size = {"width": sample.width, "height": sample.height}
            summary.value.add(tag=name, image={"encoded_image_string": sample.png, **size})
        elif isinstance(sample, Sound):
            audio = {"encoded_audio_string": sample.wav, "content_type": "audio/wav"}
            summary.value.add(tag=name, audio=audio)
        else:  # TensorBoard reads text as Markdown, in which an indented block stays as it is.
            summary = text_pb(name, textwrap.indent(sample, "    "))
        assert writer.file_writer
        writer.file_writer.add_summary(summary, step)

    def write_histograms(step: int, histograms: Mapping[str, Histogram]) -> None:
        for name, (counts, edges, total, squares) in histograms.items():
            summary = edges[0], edges[-1], sum(counts), total, squares
            writer.add_histogram_raw(name, *summary, edges[1:], counts, step)

    return _Tracker(write, write_sample, write_histograms, lambda _status: writer.close())


def _wandb(folder: RunFolder, config: Config, step: int) -> _Tracker:
    import wandb

    run = _wandb_run(folder, config)

    def tell(message: Callable[[Any], None]) -> None:
        nonlocal run
        try:
            message(run)
        except ConnectionError:
            # SLURM sends SIGTERM to every process. W&B's service cannot be made to ignore it, and
            # leaves the run as failed, so a new one has to take the rest and the true outcome.
            for clean_up in (run.finish, wandb.teardown):
                with suppress(ConnectionError, SystemExit):
                    clean_up()
            message(run := _wandb_run(folder, config))

    def write_sample(step: int, name: str, sample: Sample) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            tell(lambda run: run.log({"step": step, name: _wandb_media(sample, Path(scratch))}))

    def write_histograms(step: int, histograms: Mapping[str, Histogram]) -> None:
        row = {k: wandb.Histogram(np_histogram=(h.counts, h.edges)) for k, h in histograms.items()}
        tell(lambda run: run.log({"step": step, **row}))

    return _Tracker(
        lambda step, metrics: tell(lambda run: run.log({"step": step, **metrics})),
        write_sample,
        write_histograms,
        lambda status: tell(lambda run: run.finish(exit_code=status)),
    )


def _wandb_media(sample: Sample, scratch: Path) -> Any:
    import wandb

    if isinstance(sample, Picture):
        (path := scratch / "sample.png").write_bytes(sample.png)
        return wandb.Image(str(path))
    if isinstance(sample, Sound):
        (path := scratch / "sample.wav").write_bytes(sample.wav)
        return wandb.Audio(str(path))
    text = f'<meta charset="utf-8"><pre style="white-space: pre-wrap">\n{html.escape(sample)}</pre>'
    return wandb.Html(text, inject=False)


def _wandb_run(folder: RunFolder, config: Config) -> Any:
    import wandb

    saved_id = folder.path / "wandb" / "id.txt"
    if not saved_id.exists():
        saved_id.parent.mkdir(exist_ok=True)
        write_text(saved_id, secrets.token_hex(8))
    named = config.log.wandb if isinstance(config.log.wandb, str) else None
    run = wandb.init(
        project=named or os.environ.get("WANDB_PROJECT") or "samestep",
        name=folder.path.name,
        id=saved_id.read_text().strip(),
        resume="allow",
        dir=folder.path,
        config=config.model_dump(mode="json"),
        allow_val_change=True,
        # A run that the caller has open, in a notebook for example, is left alone.
        reinit="create_new",
        settings=wandb.Settings(
            console="off",
            quiet=True,
            login_timeout=PATIENCE_SECONDS,
            init_timeout=PATIENCE_SECONDS,
            finish_timeout=PATIENCE_SECONDS,
        ),
    )
    # W&B drops rows whose own step goes backwards, as ours does after a crash. So ours is an
    # ordinary field, which the charts use as their axis.
    run.define_metric("step")
    run.define_metric("*", step_metric="step")
    return run
