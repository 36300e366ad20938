"""Writes tar files for the tests of `Shards`."""

import io
import tarfile
from pathlib import Path


def write_tar(path, members, format=tarfile.PAX_FORMAT, mode="w"):
    """`members` are names with their bytes, or `TarInfo`s without content."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                info = tarfile.TarInfo(member[0])
                info.size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))
    return Path(path)


def write_numbers(folder, counts):
    """Shards 000.tar and so on, in which sample n holds the text of n."""
    start = 0
    for shard, count in enumerate(counts):
        numbers, start = range(start, start + count), start + count
        write_tar(Path(folder, f"{shard:03}.tar"), [(f"{n}.txt", b"%d" % n) for n in numbers])
    return Path(folder)


def number_in(sample):
    return int(sample["txt"])
