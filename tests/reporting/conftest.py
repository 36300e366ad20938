import json
from pathlib import Path

import pytest
import yaml

from samestep.run.folder import Record, RunFolder, Summary


@pytest.fixture
def make_run():
    """A function that writes a run folder with the given figures below `runs/`."""

    def make(name, task="toy", settings=(), records=(), choices=(), **summary):
        folder = RunFolder(Path("runs", name))
        folder.path.mkdir(parents=True)
        requested = {"seed": 0, "optimizer.lr": 0.1} | dict(settings)
        evaluate = {"best": "max:accuracy", "every": "10%"}
        folder.config.write_text(yaml.safe_dump({"task": task, "evaluate": evaluate, **requested}))
        folder.write_record(Record(task=task, requested=requested, choices=dict(choices)))
        folder.write_summary(Summary(**{"status": "finished", "step": 10, "steps": 10} | summary))
        folder.metrics.write_text("".join(json.dumps(record) + "\n" for record in records))
        return folder

    return make
