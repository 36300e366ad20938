"""Who computes which rows of a batch. Pure arithmetic."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from samestep.errors import InputError

Span = tuple[int, int]


def split(span: Span, parts: int, group_size: int = 1) -> list[Span]:
    """Cut a span into at most `parts` pieces of whole groups, as evenly as possible."""
    groups = (span[1] - span[0]) // group_size
    parts = min(parts, groups)
    sizes = [(groups // parts + (i < groups % parts)) * group_size for i in range(parts)]
    return list(pairwise(accumulate(sizes, initial=span[0])))


def pass_size(batch_size: int, passes: int, group_size: int) -> int:
    """The samples in the largest of so many passes."""
    return -(-batch_size // group_size // passes) * group_size


def require_a_pass_for_each(processes: int, passes: int | None) -> None:
    if passes is not None and passes < processes:
        raise InputError(
            f"optimizer.passes={passes} leaves some of the {processes} processes without work. Use "
            f"at most {passes}, or start a run with more passes."
        )


@dataclass(frozen=True)
class BatchSplit:
    """The division of a global batch's rows among ranks, and within each into microbatches.

    With `passes`, the batch is cut into that many microbatches, and the ranks take turns.
    """

    batch_size: int
    group_size: int = 1
    processes: int = 1
    microbatch: int | None = None
    passes: int | None = None

    def __post_init__(self) -> None:
        kept = f"The task keeps groups of {self.group_size} samples together"
        if self.batch_size % self.group_size:
            raise InputError(f"{kept}, so batch_size={self.batch_size} must be a multiple of that.")
        if self.microbatch is not None and self.microbatch < self.group_size:
            raise InputError(f"{kept}, so microbatch={self.microbatch} must be at least that.")
        if self.passes:
            self._check_passes(self.passes)
        if self.batch_size // self.group_size < self.processes:
            raise InputError(
                f"batch_size={self.batch_size} leaves some of the {self.processes} processes "
                f"without samples. Set batch_size={self.processes * self.group_size} or more, "
                "or use fewer processes."
            )

    def _check_passes(self, passes: int) -> None:
        if passes > (groups := self.batch_size // self.group_size):
            raise InputError(
                f"batch_size={self.batch_size} cannot be cut into optimizer.passes={passes}"
                f"{f' with groups of {self.group_size}' if self.group_size > 1 else ''}. Set "
                f"optimizer.passes={groups} or less."
            )
        require_a_pass_for_each(self.processes, passes)
        if (size := pass_size(self.batch_size, passes, self.group_size)) > (
            self.microbatch or size
        ):
            raise InputError(
                f"optimizer.passes={passes} makes passes of {size} samples, more than "
                f"microbatch={self.microbatch}. Raise one of the two."
            )

    def of_ranks(self) -> list[Span]:
        return split((0, self.batch_size), self.processes, self.group_size)

    @property
    def is_even(self) -> bool:
        """Whether all ranks make the same number of passes."""
        return len({len(self.of_microbatches(rank)) for rank in range(self.processes)}) == 1

    def of_microbatches(self, rank: int) -> list[Span]:
        """Every rank makes as many passes as the one with the most rows, where it can."""
        if self.passes:
            return split((0, self.batch_size), self.passes, self.group_size)[rank :: self.processes]
        shares = self.of_ranks()
        largest = shares[0][1] // self.group_size
        most = largest if self.microbatch is None else self.microbatch // self.group_size
        return split(shares[rank], -(-largest // most), self.group_size)
