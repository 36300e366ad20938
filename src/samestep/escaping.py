"""Keeps the control characters of users' text from acting on the terminal."""

import logging
import re
from typing import Any

# C0 but for tab and newline; DEL and C1; the marks that reorder a line; bytes that were not UTF-8.
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: object) -> str:
    r"""`text` with its control characters spelt out, as in `\x1b`. Tabs and newlines stay.

    For printing a file's name or a cell. `InputError` and samestep's own messages need none.
    """
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text))


def escape_log_messages() -> None:
    """Make samestep's records printable at birth, since any handler may show them."""
    create = logging.getLogRecordFactory()

    def create_printable(*args: Any, **kwargs: Any) -> logging.LogRecord:
        record = create(*args, **kwargs)
        if str(record.name).partition(".")[0] == "samestep":
            message = record.getMessage()
            if (safe := printable(message)) != message:
                record.msg, record.args = safe, ()
        return record

    logging.setLogRecordFactory(create_printable)
