"""Which way the ranks of a run share its steps."""

from samestep.cluster.world import World
from samestep.engine.state import State
from samestep.engine.step.ddp import Overlapped
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.passes import FixedPasses
from samestep.loading.order import BatchSplit


def parallel_of(state: State, world: World, split: BatchSplit) -> Parallel:
    if split.passes:
        return FixedPasses(state, world, split)
    return (Parallel if world.size == 1 else Overlapped)(state, world, split)
