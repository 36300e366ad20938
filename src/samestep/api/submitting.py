"""`submit`: a run, or a sweep, as a SLURM job."""

import logging
from typing import Any

from samestep.api.opening import open_run, refuse_other_peoples_files
from samestep.api.resolution import Request, TargetLike, expand, layers_of, request
from samestep.cluster import sbatch
from samestep.configuration.config_file import to_yaml
from samestep.configuration.grid import Grid
from samestep.errors import InputError
from samestep.loading.division import require_a_pass_for_each
from samestep.randomness import borrowing_generators
from samestep.reporting.terminal import messages
from samestep.run.files import write_text
from samestep.run.lock import Lock

log = logging.getLogger(__name__)


def submit(
    target: TargetLike,
    /,
    *words: str,
    sweep: Grid | None = None,
    dry_run: bool = False,
    **settings: Any,
) -> str:
    """Submit a job that requeues itself until the run is finished, and return its id.

    sweep: a grid as for `samestep.sweep`, which becomes one job array.
    dry_run: return the script instead, and write nothing.
    """
    with borrowing_generators(), messages():
        layers = layers_of(words, settings)
        requests = expand(target, sweep, layers) if sweep else [request(target, layers)]
        requests = [each.changed(run=each.folder.path) for each in requests]
        first, config = requests[0], requests[0].config
        if not first.target.importable:
            raise InputError(
                "A job must import its task. Move the class to the top level of a file."
            )
        if len({(each.config.slurm, each.config.processes) for each in requests}) > 1:
            raise InputError(
                "The tasks of a job array are alike, so slurm.* and processes cannot be swept."
            )
        tasks = config.slurm.gpus or (1 if config.processes == "auto" else config.processes)
        for each in requests:
            require_a_pass_for_each(tasks * config.slurm.nodes, each.config.optimizer.passes)
        runs = [each.folder.path for each in requests]
        script, options = sbatch.job(config.slurm, first.target.name, runs, tasks)
        if dry_run:
            return script
        for each in requests:
            _prepare(each)
        path = (runs[0].parent if len(runs) > 1 else runs[0]) / "job.sh"
        write_text(path, script)
        job = sbatch.send(path, options)
        log.info(f"Submitted job {job}. `samestep runs {path.parent}` shows how far it is.")
        return job


def _prepare(asked: Request) -> None:
    """Freeze the code and the settings. The data is first looked at by the job."""
    folder, target = asked.folder, asked.target
    refuse_other_peoples_files(folder)
    with Lock(folder.path):
        if folder.exists() and folder.has_trained():
            open_run(asked)  # Refuses other settings now, not after hours in the queue.
        write_text(folder.path / sbatch.SETTINGS_FILE, to_yaml(asked.config, target.reference))
        target.copy_source(folder.code)
