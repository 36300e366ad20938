import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_a_loop_variable_that_launched_processes_cannot_see_is_named():
    Path("folds.py").write_text(
        "import samestep, tasks\n"
        "class Fold(tasks.Plain):\n"
        "    def dataset(self, split):\n"
        "        return tasks.Points(16, fold)\n"
        "for fold in range(2):\n"
        "    samestep.train(Fold, run=f'fold{fold}', steps=1, processes=fold + 1)\n"
    )
    done = subprocess.run([sys.executable, "folds.py"], capture_output=True, text=True, check=True)
    assert done.stderr.count("find other values of fold than") == 1
