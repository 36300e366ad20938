import json

import numpy as np
import pytest

from samestep.recipes.grounding.demo import write_relations


@pytest.fixture(scope="session")
def relations(tmp_path_factory):
    """A little of the demo's data. Tests must not change it."""
    folder = tmp_path_factory.mktemp("relations")
    write_relations(folder, {"train": 24, "val": 7, "test": 5})
    return folder


@pytest.fixture
def small_folder(tmp_path):
    """A data folder written without the recipe's own writers, and ways to change it."""

    class SmallFolder:
        path = tmp_path / "data"

        def __init__(self):
            (self.path / "clips").mkdir(parents=True)
            self.queries = [self.query(name) for name in "abc"]
            for name in "abc":
                self.write_clip(name)
            self.write()

        def query(self, clip):
            box = {"frame": 1, "box": [100, 50, 200, 150]}
            return {
                "id": f"q{clip}",
                "clip": clip,
                "split": "train",
                "tokens": ["then", "a", "man", "waves"],
                "roles": [
                    {"role": "ARG0", "tokens": [1, 2], "lemma": "man", "boxes": [box]},
                    {"role": "V", "tokens": [3], "lemma": "wave", "boxes": []},
                ],
            }

        def write(self):
            text = "".join(json.dumps(query) + "\n" for query in self.queries)
            (self.path / "queries.jsonl").write_text(text)

        def write_clip(self, name, **changes):
            arrays = {
                "boxes": np.tile([[0, 0, 50, 50], [100, 50, 200, 150], [0, 0, 0, 0]], (2, 1, 1)),
                "features": np.full((2, 3, 5), ord(name), np.float16),
                "scene": np.ones((2, 6)),
                "valid": np.tile([True, True, False], (2, 1)),
                "size": (360, 810),
                "times": (0.5, 1.5),
            } | changes
            kept = {key: value for key, value in arrays.items() if value is not None}
            np.savez(self.path / "clips" / f"{name}.npz", **kept)

    return SmallFolder()
