import numpy as np
import pytest
import soundfile


@pytest.fixture(scope="session")
def tones(tmp_path_factory):
    """train/ and val/ with the classes low, middle and high, in one, two and three windows."""
    root, rng = tmp_path_factory.mktemp("tones"), np.random.default_rng(0)
    for split, count in (("train", 8), ("val", 3)):
        for name, hertz in (("low", 300), ("middle", 1000), ("high", 3000)):
            (root / split / name).mkdir(parents=True)
            for number in range(count):
                t = np.arange(int(8000 * (0.5, 1.3, 2.2)[number % 3])) / 8000
                tone = 0.3 * np.sin(2 * np.pi * hertz * rng.uniform(0.9, 1.1) * t)
                sound = tone + rng.normal(0, 0.02, len(t))
                soundfile.write(root / split / name / f"{number}.wav", sound, 8000)
    return root


@pytest.fixture(scope="session")
def tiny(tones):
    """Settings under which either task takes a step in milliseconds."""
    return {
        "data": tones,
        "preset": "small",
        "channels": 4,
        "width": 16,
        "batch_size": 8,
        "steps": 6,
        "workers": 0,
        "evaluate": {"every": None},
    }
