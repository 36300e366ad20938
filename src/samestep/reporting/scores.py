"""Names with a slash: `web/loss` is a set's or a phase's score, and `recall/dog` a breakdown."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

MAX_SHOWN = 40  # Of the scores that get a column, a card or a chart each.


def sets_in(names: Collection[str]) -> list[str]:
    """The named sets and phases: each X, itself no score, with `X/loss` or `X/` a plain score."""
    known = {"loss", *names}
    halves = (name.rpartition("/") for name in names)
    return list(dict.fromkeys(x for x, _, end in halves if x and end in known and x not in known))


def without_breakdowns(names: Collection[str]) -> list[str]:
    """Breakdowns are named `SCORE/PART` or `SET/SCORE/PART`, and may run to thousands."""
    owners = {"", *sets_in(names)}
    return [name for name in names if name.rpartition("/")[0] in owners]


def without_bounds(names: Iterable[str]) -> list[str]:
    """`auc_low` and `auc_high` beside `auc` are its interval, not scores of their own."""
    distinct = dict.fromkeys(names).keys()
    pairs = ({f"{name}_low", f"{name}_high"} for name in distinct)
    bounds = {bound for pair in pairs if pair <= distinct for bound in pair}
    return [name for name in distinct if name not in bounds]


def foremost(names: Sequence[str]) -> list[str]:
    """At most `MAX_SHOWN` names: the first, the scores, and the breakdowns that fit whole."""
    sets, scores = set(sets_in(names)), dict.fromkeys([*names[:1], *without_breakdowns(names)])
    breakdowns = defaultdict(list)
    for name in names:
        if name not in scores:
            parts = name.split("/")
            breakdowns[tuple(parts[: 2 if parts[0] in sets else 1])].append(name)
    chosen = set(list(scores)[:MAX_SHOWN])
    for members in breakdowns.values():
        if len(chosen) + len(members) <= MAX_SHOWN:
            chosen.update(members)
    return [name for name in names if name in chosen]
