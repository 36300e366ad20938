"""Whether a dataset is still the one that a run has trained on."""

import logging
from typing import Any

from samestep.data.sampling.views import fingerprint_of, identity_of
from samestep.loading.hugging_face import Tables, tables_in
from samestep.loading.splits import Sets, is_stream
from samestep.run.folder import Record

log = logging.getLogger(__name__)


def note_training_data(record: Record, dataset: Any) -> str | None:
    """Put the dataset in the record. Returns how it differs from the one there, if it does."""
    samples, fingerprint = record.samples, record.fingerprint
    known = None if record.tables is None else Tables(*record.tables)
    if is_stream(dataset):  # Whatever length it claims, nothing is counted by it.
        record.samples, record.fingerprint, tables = 0, fingerprint_of(dataset), None
    else:
        record.samples, record.fingerprint = identity_of(dataset)
        tables = tables_in(dataset, known)
    record.tables = tables
    if samples != record.samples:
        return f"it had {samples} samples and now has {record.samples}"
    if fingerprint != record.fingerprint:
        return "its fingerprint differs, so a file or a label is not as it was"
    if known is None or tables is None or known == tables:
        return None
    if known.rows != tables.rows:
        return "its _fingerprint differs, and so do its rows"
    if not tables.is_whole:
        log.warning(
            "The training data has another _fingerprint than before. It is taken to be the same "
            "data, since the rows that were compared are, but it is too large to compare them all."
        )
    return None


def validation_identity(sets: Sets) -> tuple[int, str | None]:
    """The number of samples, and a fingerprint."""
    own = {name: identity_of(dataset) for name, dataset in sets.items()}
    return own.get("") or (sum(count for count, _ in own.values()), str(own) if own else None)
