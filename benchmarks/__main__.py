"""Measure samestep beside a plain loop, Lightning and Accelerate on the CPU, and print tables."""

import argparse
import json
import logging
import os
import sys
import time
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks import (
    engine,
    feeding,
    figures,
    kills,
    machine,
    processes,
    recipes,
    sampling,
    scale_out,
    video_decoding,
)
from benchmarks.internals import TRAINING_MODULE
from benchmarks.jobs import PEERS
from benchmarks.plan import RECIPES, Plan

log = logging.getLogger("benchmarks")

MEASURES = {
    "feeding": feeding.feeding,
    "decoding": video_decoding.decoding,
    "shards": sampling.shards,
    "small": recipes.small,
    "busy": recipes.busy,
    "passes": scale_out.passes,
    "exchange": scale_out.exchange,
    "tiny": engine.tiny,
    "checkpoint": engine.checkpoint,
    "resume": engine.resume,
    "scaling": engine.scaling,
    "help": engine.help_text,
    "kill": kills.kill,
}
_OF_A_RECIPE = ("feeding", "decoding", "small", "passes")


def main() -> int:
    names, plan, out = _parse()
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)
    slow = ["timm"] if "hand" in plan.recipes else []
    # A peer would else start CUDA to save its generator and, without a driver, take slower steps.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    peers = [f"benchmarks.peers.{peer}" for peer in PEERS]
    processes.preload("torch._dynamo", TRAINING_MODULE, "benchmarks.workloads", *slow, *peers)
    sections = {}
    for name in names:
        started = time.monotonic()
        with processes.scratch() as folder:
            try:
                sections[name] = MEASURES[name](folder, plan)
            except processes.Failed as failure:
                log.warning("%s: %s", name, failure.details)
                failed = processes.any_fault([failure])
                sections[name] = figures.Section({name: failure.reason}, failed=failed)
        log.info("%s took %.0f s", name, time.monotonic() - started)
    setting = _setting(plan)
    print(setting, figures.report(list(sections.values())), sep="\n\n")
    if out is not None:
        measures = {name: asdict(section) for name, section in sections.items()}
        out.write_text(json.dumps({"setting": setting, "measures": measures}, indent=1) + "\n")
    return int(any(section.failed for section in sections.values()))


def _parse() -> tuple[list[str], Plan, Path | None]:
    listed = (f"  {name:12}{measure.__doc__.splitlines()[0]}" for name, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["measures:", *listed]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("measures", nargs="*", metavar="MEASURE", help="default: all, or all of a --recipe")
    add("--recipe", action="append", choices=RECIPES, help="only this one; may be repeated")
    add("--data", type=Path, help="that recipe's data, in place of generated files")
    add("--rounds", type=int, help="how often each job is timed (9)")
    add("--json", type=Path, metavar="FILE", help="also write each round's figures")
    add("--quick", action="store_true", help="toy sizes, only to see that everything runs")
    given = parser.parse_args()
    if "gpu" in given.measures:
        parser.error("the GPU has a command of its own: make gpu, or python -m benchmarks.gpu")
    if unknown := [name for name in given.measures if name not in MEASURES]:
        parser.error(f"there is no measure {unknown[0]}; choose from {', '.join(MEASURES)}")
    if given.rounds is not None and given.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if given.data is not None and len(given.recipe or ()) != 1:
        parser.error("--data needs one --recipe")
    for path in filter(None, (given.data, given.json and given.json.parent)):
        if not path.exists():
            parser.error(f"{path} does not exist")
    plan = Plan(
        recipes=tuple(dict.fromkeys(given.recipe or RECIPES)),
        rounds=given.rounds or (1 if given.quick else 9),
        data=given.data and given.data.absolute(),
        quick=given.quick,
    )
    names = [name for name in MEASURES if name in _OF_A_RECIPE or not given.recipe]
    if "video" not in plan.recipes:
        names.remove("decoding")
    return list(dict.fromkeys(given.measures)) or names, plan, given.json


def _setting(plan: Plan) -> str:
    versions = machine.versions("samestep", "torch", "lightning", "accelerate")
    return (
        f"{machine.processor()}, {torch.get_num_threads()} thread(s); "
        f"{', '.join(versions)}. "
        f"The median of {plan.rounds} round(s), with the lowest and the highest."
        + (" These are toy sizes (--quick): no figure means anything." if plan.quick else "")
    )


if __name__ == "__main__":
    sys.exit(main())
