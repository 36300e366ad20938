"""Which way the ranks of a run share its steps."""

from samestep.cluster.world import World
from samestep.engine.sharding.model import ShardedModel
from samestep.engine.state import State
from samestep.engine.step.ddp import Overlapped
from samestep.engine.step.fsdp import Sharded
from samestep.engine.step.parallel import Parallel
from samestep.engine.step.passes import FixedPasses
from samestep.loading.division import BatchSplit


def parallel_of(
    state: State, world: World, split: BatchSplit, sharded: ShardedModel | None = None
) -> Parallel:
    if sharded is not None:
        return Sharded(state, world, split, sharded)
    if split.passes:
        return FixedPasses(state, world, split)
    return (Parallel if world.size == 1 else Overlapped)(state, world, split)
