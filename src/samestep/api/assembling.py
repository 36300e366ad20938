"""A run folder that is made without training, as a branch or an import. It appears whole."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager

from samestep.api.resolution import Request
from samestep.atomic import partial_name
from samestep.configuration.config_file import to_yaml
from samestep.run.files import staging, write_text, writing
from samestep.run.folder import Record, RunFolder, Summary


@contextmanager
def assembling(folder: RunFolder) -> Iterator[RunFolder]:
    """Yield a hidden folder, which becomes the absent or empty `folder` if the block succeeds."""
    with writing(folder.path):
        folder.path.parent.mkdir(parents=True, exist_ok=True)
        with staging(folder.path.with_name(partial_name())) as path:
            yield (staged := RunFolder(path))
            if not folder.path.exists():
                path.rename(folder.path)
                return
            # An empty folder may be a link, a mount or the working folder. run.json makes it a run.
            for entry in sorted(path.iterdir(), key=staged.record.__eq__):
                shutil.move(entry, folder.path)


def describe_run(folder: RunFolder, asked: Request, record: Record, summary: Summary) -> None:
    """Write all that a run has beside its checkpoints and metrics."""
    folder.write_record(record)
    folder.write_summary(summary)
    write_text(folder.config, to_yaml(asked.config.replace(run=None), asked.target.reference))
    asked.target.copy_source(folder.code)
