import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import yaml
from PIL import Image

from samestep.run.folder import Record, RunFolder, Summary
from samestep.run.steps import step_path


@pytest.fixture
def make_run():
    """A function that writes a run folder with the given figures below `runs/`."""

    def make(name, task="toy", settings=(), records=(), choices=(), origin=None, **summary):
        folder = RunFolder(Path("runs", name))
        folder.path.mkdir(parents=True)
        requested = {"seed": 0, "optimizer.lr": 0.1} | dict(settings)
        evaluate = {"best": "max:accuracy", "every": "10%"}
        folder.config.write_text(yaml.safe_dump({"task": task, "evaluate": evaluate, **requested}))
        record = Record(task=task, requested=requested, choices=dict(choices), origin=origin)
        folder.write_record(record)
        folder.write_summary(Summary(**{"status": "finished", "step": 10, "steps": 10} | summary))
        folder.metrics.write_text("".join(json.dumps(record) + "\n" for record in records))
        return folder

    return make


@pytest.fixture
def make_samples():
    """A function that writes a step's samples, from a dict of names and contents.

    A content is bytes, a picture's size, or soundfile's name for the format of a second's tone.
    """

    def make(run, step, files):
        (folder := step_path(RunFolder(Path(run)).samples, step)).mkdir(parents=True)
        for name, content in files.items():
            (path := folder / name).parent.mkdir(exist_ok=True)
            if isinstance(content, bytes):
                path.write_bytes(content)
            elif isinstance(content, tuple):
                Image.effect_noise(content, 100).save(path, "png")
            else:
                soundfile.write(path, np.sin(np.arange(8000) / 5) / 2, 8000, content, format="WAV")
        return folder

    return make
