"""Copies of the metrics log for TensorBoard and Weights & Biases.

metrics.jsonl is the record. A tracker that fails is dropped with a warning, and training goes on.
"""

import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from samestep.errors import missing_extra
from samestep.run.files import write_text
from samestep.run.folder import RunFolder
from samestep.settings import Config

log = logging.getLogger(__name__)

# How long an unreachable server may hold up the start or the end of a run.
PATIENCE_SECONDS = 30


class _Tracker(NamedTuple):
    """An open tracker. `write` takes a step and its metrics, and `close` an exit status."""

    write: Callable[[int, dict[str, float]], None]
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
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides what a killed start logged beyond its last checkpoint.
    writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def write(step: int, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)

    return _Tracker(write, lambda _status: writer.close())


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

    return _Tracker(
        lambda step, metrics: tell(lambda run: run.log({"step": step, **metrics})),
        lambda status: tell(lambda run: run.finish(exit_code=status)),
    )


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
