"""The recipes on the tuned path: bf16, pinned prefetch, and the whole step as one graph."""

from pathlib import Path

import pytest
import soundfile
import torch
from devices import EXACT, assert_only_copies_surround_a_replay
from helpers import assert_same_run, losses, summary
from torch.utils._pytree import tree_leaves

import samestep

pytestmark = pytest.mark.gpu

RECIPES = ["audio", "audio.classify", "mri", "video", "video.classify", "hand", "grounding"]
# These runs stop before their first validation, which takes minutes on the simulated device.
BRIEF = [*EXACT, "workers=1", "log.every=1", "evaluate.every=null", "evaluate.batch_size=2"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_is_captured_equals_its_eager_step_and_resumes_bit_for_bit(recipe):
    samestep.demo(recipe, *BRIEF, run="eager", cuda_graph=False, stop_after=4)
    samestep.demo(recipe, *BRIEF, run="graph", cuda_graph=True, stop_after=2)
    samestep.demo(recipe, *BRIEF, run="graph", cuda_graph=True, stop_after=4)
    assert [start["step"] for start in summary("graph")["starts"]] == [0, 2]
    assert (len(losses("graph")), summary("graph")["skipped_steps"]) == (4, 0)
    assert_same_run("eager", "graph")


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_sends_only_its_batch_and_one_small_copy_each_way(recipe, simulation):
    with simulation.recording() as calls:
        run = samestep.demo(recipe, *BRIEF, cuda_graph=True, stop_after=3).run
    task = samestep.load(run, "last")
    batch = task.collate([task.dataset("train")[0]] * task.config.batch_size)
    sizes = [leaf.nbytes for leaf in tree_leaves(batch) if isinstance(leaf, torch.Tensor)]
    assert_only_copies_surround_a_replay(calls, sizes)


@pytest.mark.parametrize(
    "words",
    [
        "audio.classify multilabel=true",
        "audio.classify events",
        "mri model.name=cnn model.width=8 grid_size=16 augment.rotation=5 augment.mirror=true",
    ],
)
def test_the_other_questions_are_captured_and_evaluated(words):
    recipe, *words = words.split()
    train = samestep.demo
    if words == ["events"]:
        for name in "ab":
            soundfile.write(f"{name}.wav", torch.arange(32000.0).sin().numpy(), 16000)
        Path("t.csv").write_text("path,start,end,split\na.wav,0,1,train\nb.wav,1,2,val\n")
        train, words = samestep.train, ["preset=demo", "data=t.csv"]
    for run, graph in (("eager", False), ("graph", True)):
        brief = {"run": run, "cuda_graph": graph, "steps": 3, "batch_size": 4, "workers": 0}
        assert train(recipe, *EXACT, *words, "evaluate.every=null", **brief).metrics["loss"] > 0
    assert_same_run("eager", "graph")
