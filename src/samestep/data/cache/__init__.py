"""The prepared cache: slow work on a file is done once, and its result is memory-mapped.

prepared   `prepare`, and the `Prepared` that it returns
shards     the files that hold the results
sharing    how jobs divide the work, and say what they still read
pruning    the size of all that is cached, and the removal of what is unused
"""

from samestep.data.cache.prepared import Prepared, prepare

__all__ = ["Prepared", "prepare"]
