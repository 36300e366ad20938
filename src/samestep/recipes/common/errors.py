"""Turning a library's failure on a user's file into an `InputError`."""

from collections.abc import Iterator
from contextlib import contextmanager

import samestep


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
