"""The recipes on the tuned path: bf16, pinned prefetch, and the whole step as one graph."""

import pytest
from helpers import assert_same_run

import samestep

pytestmark = pytest.mark.gpu

EXACT = ["device=cuda", "processes=1", "deterministic=true", "compile=false"]


@pytest.mark.parametrize(
    "recipe", ["audio", "audio.classify", "mri", "video", "video.classify", "hand", "grounding"]
)
def test_every_recipe_is_captured_and_resumes_bit_for_bit(recipe):
    words = [
        *EXACT,
        "steps=6",
        "log.every=1",
        "evaluate.every=null",
        "workers=1",
    ]
    samestep.demo(recipe, *words, run="eager", cuda_graph=False)
    samestep.demo(recipe, *words, run="graph", cuda_graph=True, stop_after=3)
    samestep.demo(recipe, *words, run="graph", cuda_graph=True)
    assert_same_run("eager", "graph")
