"""What a table says of each file, beyond its label, group, split and fold."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy

from samestep.data.cells import is_missing
from samestep.data.strings import Indices, Strings
from samestep.data.tables import Table


class TableRows:
    """For each file of a collection, the rows of a table that name it."""

    def __init__(
        self, table: Table, rows: Iterable[Sequence[int]], used: Mapping[str, str]
    ) -> None:
        """`rows` has the numbers of each file's rows, from 0."""
        self.table = table
        """All rows, of these files and of others."""
        self.used = dict(used)
        """The columns that were found for "path", "label", "group", "split", "fold", "start"
        and "end"."""
        self._rows = Strings(" ".join(map(str, own)) for own in rows)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, name: str) -> list[str]:
        """Each file's cell in a column: that of its first row, or "" where it is missing."""
        column = self.table[name]
        cells = (column[int(own.partition(" ")[0])] if own else "" for own in self._rows)
        return ["" if is_missing(cell) else cell for cell in cells]

    @property
    def others(self) -> list[str]:
        """The columns that are not `used`."""
        taken = {None, *map(self.table.find, self.used.values())}
        names = (self.table.find(name) for name in self.table.columns if name)
        return [name for name in dict.fromkeys(names) if name and name not in taken]

    def of(self, index: int) -> list[int]:
        """The numbers of one file's rows."""
        return list(map(int, self._rows[index].split()))

    def take(self, indices: Indices) -> "TableRows":
        """Those of the files at `indices`, in that order."""
        part = copy(self)
        part._rows = self._rows.take(indices)
        return part
