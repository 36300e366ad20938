"""Wording what is wrong with a user's files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import samestep


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")


@contextmanager
def as_input_error(problem: str, fix: str, *unless: type[Exception]) -> Iterator[None]:
    """Report any error, except those of the types `unless`, as "`problem` (cause). `fix`".

    Parsers, decompressors and download clients share no narrower base class of errors.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, (samestep.InputError, samestep.RunError, *unless)):
            raise
        cause = " ".join(str(error).split())[:300].rstrip(".:")
        if type(error) is not ValueError:
            cause = f"{type(error).__name__}: {cause}".removesuffix(": ")
        raise samestep.InputError(f"{problem} ({cause}). {fix}") from error
