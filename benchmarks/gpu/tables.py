"""The results as Markdown, for docs/performance.md."""

import statistics
from collections.abc import Mapping, Sequence

from benchmarks.figures import NOT_MEASURED, Spread, table, three_digits
from benchmarks.gpu.results import Row
from benchmarks.plan import RECIPES

OURS = "samestep"
PLAIN = "Plain loop"
LIGHTNING = "Lightning"
FROM_FILES = "samestep, from files"
DETERMINISTIC = "samestep, deterministic"
OURS_COMPILED = "samestep, compiled"
LIGHTNING_COMPILED = "Lightning, compiled"
LIGHTNING_ALIKE = "Lightning, compiled, our layers"
ACCELERATE_ALIKE = "Accelerate, compiled, our layers"

UNCOMPILED = OURS, PLAIN, LIGHTNING, FROM_FILES, DETERMINISTIC
COMPILED = OURS_COMPILED, LIGHTNING_COMPILED, LIGHTNING_ALIKE, ACCELERATE_ALIKE

_OUR_BEST = [OURS, OURS_COMPILED]
# Each is the time of the fastest job in the first list over that of the fastest in the second.
_RATIOS = {
    "Speed against the plain loop, uncompiled": ([PLAIN], [OURS]),
    "Speed against Lightning, both uncompiled": ([LIGHTNING], [OURS]),
    "Speed against the plain loop, at our best": ([PLAIN], _OUR_BEST),
    "Speed against Lightning, both at their best": ([LIGHTNING, LIGHTNING_COMPILED], _OUR_BEST),
    "Speed against the fastest peer with our layers": (
        [LIGHTNING_ALIKE, ACCELERATE_ALIKE],
        _OUR_BEST,
    ),
    "Time when loading from files": ([FROM_FILES], [OURS]),
    "Time with `deterministic=true`": ([DETERMINISTIC], [OURS]),
}
_RAN = "ran"
_SIMULATED = (
    "**Simulated: no GPU ran this, and nothing here is a speed.** The sizes are toys, and "
    f'torch.compile was turned off. "{_RAN}" stands where a GPU gives a figure.'
)


def report(rows: Sequence[Row]) -> str:
    """Figures from different hardware never meet in one table."""
    machines = dict.fromkeys(row.hardware for row in rows)
    return "\n\n".join(_of_a_machine([r for r in rows if r.hardware == each]) for each in machines)


def _of_a_machine(rows: Sequence[Row]) -> str:
    versions = dict.fromkeys(version for row in rows for version in row.versions)
    heading = ", ".join([rows[0].hardware, *versions]) + "."
    if rows[0].simulated:
        heading = f"{_SIMULATED}\n\n{heading}"
    parts = [heading]
    if checks := [[row.name, row.text] for row in rows if row.subject not in RECIPES]:
        parts.append(table([["Check", "Result"], *checks]))
    if steps := {(row.subject, row.name): row for row in rows if row.subject in RECIPES}:
        parts += [_times(steps), _ratios(steps, rows[0].simulated)]
        notes = [[*key, row.text] for key, row in steps.items() if row.text]
        parts += (
            [table([["Recipe", "Job", "What samestep chose, or why there is no figure"], *notes])]
            if notes
            else []
        )
    return "\n\n".join(parts)


def _times(steps: Mapping[tuple[str, str], Row]) -> str:
    def cell(row: Row | None) -> str:
        if row is None or not row.seconds:
            return row.text.partition(" (")[0] if row else NOT_MEASURED
        return _RAN if row.simulated else Spread.of(row.seconds).show("", 1e3)

    lines = [[job, *(cell(steps.get((r, job))) for r in RECIPES)] for job in UNCOMPILED + COMPILED]
    return table([["Step in ms: median (lowest to highest)", *RECIPES], *lines])


def _ratios(steps: Mapping[tuple[str, str], Row], simulated: bool) -> str:
    """A ratio needs every job that it names, since an absent one might have been the fastest."""
    medians = {key: statistics.median(row.seconds) for key, row in steps.items() if row.seconds}

    def ratio(recipe: str, above: list[str], below: list[str]) -> float | None:
        if any((recipe, job) not in medians for job in above + below):
            return None
        slow, fast = (min(medians[recipe, job] for job in jobs) for jobs in (above, below))
        return slow / fast

    def cell(value: float | None) -> str:
        return NOT_MEASURED if value is None else _RAN if simulated else f"{three_digits(value)}×"

    lines = [["Ratio of the medians", *RECIPES, "Geometric mean"]]
    for title, sides in _RATIOS.items():
        values = [ratio(recipe, *sides) for recipe in RECIPES]
        mean = None if None in values else statistics.geometric_mean(values)
        lines.append([title, *map(cell, [*values, mean])])
    return table(lines)
