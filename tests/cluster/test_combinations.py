"""Seeded combinations of features, each stopped at a random step. `make chaos` draws 200."""

import itertools
import json
import os
import random
from pathlib import Path

import combined
import pytest
from helpers import assert_same_run, cli, last_state, records, saved_steps, summary

import samestep

DRAWS = int(os.environ.get("SAMESTEP_COMBINATIONS", 6))
TASK, STEPS = f"{combined.__file__}:Combined", 12

# The first value of each is the feature's absence.
SETTINGS = {
    "phases": [0, 1, 3],
    "order": ["shuffle", "mixture", "mixture", "lengths", "weights", "stream"],
    "mean": ["samples", "weight", "batch"],
    "frozen": ["none", "always", "thawed"],
    "first_optimizer": ["same", "muon", "own"],
    "sharded": [False, True],
    "shared_statistics": [False, True],
    "bad_step": [0, 1, 6],
    "optimizer.name": ["adamw", "sgd", "lars"],
    "optimizer.passes": [None, 3, 4],
    "optimizer.ema": [None, 0.7],
    "optimizer.sam_rho": [0, 0.05],
    "optimizer.clip_norm": [None, 0.3],
    "microbatch": ["auto", 3, 4],
    "schedule.name": ["cosine", "plateau"],
    "precision": ["fp32", "bf16", "fp16"],
    "evaluate.every": [None, 2, 5],
    "evaluate.at_start": [False, True],
    "evaluate.samples": [None, 8],
    "processes": [1, 2, 2, 3],
    "branch": [False, True],
}
PLATEAU = {"schedule.metric": "min:wobble", "schedule.every": 2, "schedule.patience": 0}


def refusals(draw):
    """What the manual says cannot be combined, as the words that a refusal must hold."""
    passes, optimizer = draw["optimizer.passes"], draw["first_optimizer"]
    found = {
        ("stream", "optimizer.passes"): draw["order"] == "stream" and passes,
        ("optimizer.passes=3", "microbatch=3"): passes == 3 and draw["microbatch"] == 3,
    }
    if draw["sharded"] and draw["processes"] > 1:
        found |= {
            ("modules_to_shard", "optimizer.passes"): passes,
            ("modules_to_shard", "optimizer.sam_rho"): draw["optimizer.sam_rho"],
            ("modules_to_shard", "phases"): draw["phases"],
            ("modules_to_shard", "lars"): draw["optimizer.name"] == "lars",
            ("modules_to_shard", "muon"): optimizer == "muon",
            ("modules_to_shard", "task's optimiser"): optimizer == "own",
        }
    return [words for words, applies in found.items() if applies]


def drawn(number):
    """Most draws that would be refused lose features until they are not."""
    dice = random.Random(number)
    draw = {
        name: absent if dice.random() < 0.55 else dice.choice(others)
        for name, (absent, *others) in SETTINGS.items()
    }
    if draw["sharded"]:
        draw["processes"] = dice.choice([2, 3])
    names = ["phases", "first_optimizer", "microbatch", *(n for n in draw if "optimizer." in n)]
    for name in dice.sample(names, len(names)) if dice.random() < 0.85 else ():
        if len(refusals(without := draw | {name: SETTINGS[name][0]})) < len(refusals(draw)):
            draw = without
    return draw


def words_of(draw):
    settings = {name: value for name, value in draw.items() if name != "branch"}
    settings |= PLATEAU if draw["schedule.name"] == "plateau" else {}
    return [f"{name}={json.dumps(value).strip(chr(34))}" for name, value in settings.items()]


def interrupt(draw, words, dice, toy):
    """Leaves the run `stopped` part of the way, and returns the step that it has saved."""
    how, step = dice.choice(["stop_after", "SIGTERM", "SIGKILL"]), dice.randrange(1, STEPS)
    if how == "SIGTERM":  # In step 1 it would come in the rehearsal, before there is a checkpoint.
        step = max(step, 2)
    elif how == "SIGKILL":  # Late enough for a save to have finished, since each awaits the last.
        step, words = max(step, 5), [*words, "checkpoint.every=2"]
    every = 2 if draw["schedule.name"] == "plateau" else draw["evaluate.every"] or STEPS
    in_validation = step % every == 0 and dice.random() < 0.7
    print(f"{how} in {'the validation of ' * in_validation}step {step}")
    toy(END=how != "stop_after" and [how, step, not in_validation])
    stop = [f"stop_after={step}"] if how == "stop_after" else []
    ended = cli("train", TASK, *words, *stop, "run=stopped")
    assert (ended.returncode == 75) == (how != "SIGKILL"), ended.stderr
    saved = saved_steps("stopped")[-1]
    assert saved < step if how == "SIGKILL" else saved == step
    return saved


@pytest.mark.slow
@pytest.mark.parametrize("number", range(DRAWS))
def test_a_combination_resumes_with_the_same_bits_or_is_refused_by_name(number, toy):
    draw, dice = drawn(number), random.Random(f"interruption {number}")
    words = words_of(draw)
    print(*words)

    straight = cli("train", TASK, *words, "workers=0", "run=straight")
    if expected := refusals(draw):
        assert straight.returncode == 2 and "Traceback" not in straight.stderr, straight.stderr
        assert any(all(word in straight.stderr for word in pair) for pair in expected)
        assert not records("straight")
        return
    assert straight.returncode == 0, straight.stderr
    assert summary("straight")["skipped_steps"] == bool(draw["bad_step"])

    saved = interrupt(draw, [*words, "workers=0"], dice, toy)
    toy(INIT=99)
    changes = [] if draw["order"] == "stream" else [f"workers={dice.randrange(2)}"]
    if draw["optimizer.passes"] and not draw["sharded"]:
        changes.append(f"processes={dice.randrange(1, 4)}")
    run = "branch" if draw["branch"] else "stopped"
    command = ["branch", "stopped", "run=branch"] if draw["branch"] else ["train", "stopped"]
    print(*command, *changes)
    resumed = cli(*command, *changes)
    assert resumed.returncode == 0, resumed.stderr

    assert summary(run)["starts"][-1]["step"] == saved
    assert last_state(run)
    assert_same_run("straight", run)
    assert [r["lr"] for r in records(run)] == [r["lr"] for r in records("straight")]
    for key in ("step", "best_step", "val", "skipped_steps"):
        assert summary(run)[key] == summary("straight")[key]
    assert manifest(run).get("frozen") == manifest("straight").get("frozen")


def manifest(run):
    return json.loads(max(Path(run, "checkpoints").glob("step-*/manifest.json")).read_text())


def test_200_draws_train_every_pair_of_features_that_is_not_refused():
    absent = {name: values[0] for name, values in SETTINGS.items()}
    trained = [draw for draw in map(drawn, range(200)) if not refusals(draw)]
    for one, other in itertools.combinations(SETTINGS, 2):
        pair = {one: SETTINGS[one][1], other: SETTINGS[other][1]}
        if not refusals(absent | pair | {"processes": 2}):
            assert any(d[one] != absent[one] and d[other] != absent[other] for d in trained), pair


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(DRAWS // 3))
def test_on_a_gpu_a_combination_resumes_with_the_bits_of_its_eager_steps(number, toy):
    alone = (drawn(n) | {"processes": 1} for n in itertools.count())
    draw = next(itertools.islice(itertools.filterfalse(refusals, alone), number, None))
    words = [*words_of(draw), "device=cuda", "deterministic=true", "compile=false", "workers=0"]
    print(*words)
    samestep.train(TASK, *words, run="eager", cuda_graph=False)
    samestep.train(
        TASK, *words, run="stopped", stop_after=random.Random(number).randrange(1, STEPS)
    )
    toy(INIT=99)
    run = samestep.branch("stopped", run="branch") if draw["branch"] else samestep.train("stopped")
    assert_same_run("eager", run.run)
