"""The errors that are shown as one message, without a traceback."""

from importlib import import_module
from typing import Any

from samestep.escaping import printable


def _printable_message(error: Exception) -> str:
    return printable(Exception.__str__(error))


class InputError(ValueError):
    """The user's input is wrong. The message names the cause and the fix. Exit status 2."""

    __str__ = _printable_message


class RunError(RuntimeError):
    """The run cannot go on, for a known cause such as a full disk. Exit status 1."""

    __str__ = _printable_message


def require(module: str, extra: str) -> Any:
    """Import an optional library, or say which of samestep's extras installs it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(error.name or module, extra) from error


def missing_extra(module: str, extra: str) -> InputError:
    return InputError(
        f"This needs the package '{module.partition('.')[0]}', which is not installed. "
        f"Install samestep's '{extra}' extra: run pip install \".[{extra}]\" in its checkout, "
        f"or add [{extra}] to the command that installed it."
    )
