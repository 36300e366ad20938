"""The `samestep` command. Nothing here imports torch until a command needs it."""

import os
import sys
import traceback

from samestep.errors import InputError, RunError
from samestep.escaping import printable
from samestep.processes import STOPPED


def main() -> None:
    from samestep.cli.commands import application

    try:
        application(sys.argv[1:])(prog_name="samestep")
    except (InputError, RunError) as error:
        print(f"Error: {error}", file=sys.stderr)
        _leave(2 if isinstance(error, InputError) else 1)
    except SystemExit as ending:
        sys.exit(STOPPED if ending.code == 130 else ending.code)  # Typer's status for Ctrl-C.
    except Exception:
        if (trace := traceback.format_exc()) == printable(trace):
            sys.excepthook(*sys.exc_info())  # type: ignore[arg-type]
        else:
            print(printable(trace), end="", file=sys.stderr)
        _leave(1)


def _leave(status: int) -> None:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)  # A process group with work in flight would hang the interpreter's exit.
    sys.exit(status)
