"""What a step with several phases reports: its result, and its errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from samestep.engine.step.result import StepResult
from samestep.errors import InputError
from samestep.optim.groups import Phase


def joined(results: dict[Phase, StepResult]) -> StepResult:
    """The step's loss is that of the first phase that every step has."""
    ran = list(results.values())
    if Phase() in results:
        return ran[0]
    main = next((result for phase, result in results.items() if phase.every == 1), ran[0])
    named = {str(phase.name): result for phase, result in results.items()}
    return main._replace(applied=ran[-1].applied, metrics={}, phases=named)


def unknown_phase(phase: Phase, sign: str) -> InputError:
    return InputError(
        f"The task does not seem to know the phase {phase.name!r}: {sign}. Give it the same name "
        "in parameter_groups(), forward() and loss(), and do not detach what it trains."
    )


@contextmanager
def explained(phase: Phase) -> Iterator[None]:
    """Around a phase's passes. These two errors are what a table or a chain of `if` gives."""
    try:
        yield
    except Exception as error:
        if phase.name is None:
            raise
        is_missing = isinstance(error, KeyError) and error.args == (phase.name,)
        if is_missing or isinstance(error, UnboundLocalError):
            raise unknown_phase(phase, f"it raised {type(error).__name__}: {error}") from error
        error.add_note(f"This was in the phase {phase.name!r}.")
        raise
