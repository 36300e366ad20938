"""Helpers that turn a user's files into a dataset. None of them imports torch.

    songs = read_collection("songs/", "audio").hold_out(0.2, seed=0)
    train = songs.split("train")
    targets = train.targets(songs.classes)
    waves = prepare(train.files, decode, name="songs", settings={"rate": 16000})

Bad input raises `samestep.InputError`. What is skipped is named in a logged warning.
"""

from samestep.atomic import replacing
from samestep.data.cache import Prepared, prepare
from samestep.data.cells import is_missing
from samestep.data.collection import Collection
from samestep.data.files import Files, cache_folder, find_files
from samestep.data.layouts import read_collection
from samestep.data.messages import progress
from samestep.data.sampling.folds import fold
from samestep.data.sampling.lengths import by_length
from samestep.data.sampling.mixtures import mix
from samestep.data.sampling.packs import pack
from samestep.data.shards import Shards
from samestep.data.strings import Strings, fingerprint
from samestep.data.table_rows import TableRows
from samestep.data.tables import Table, read_table, write_csv
from samestep.data.text import read_json, read_jsonl, read_lines, read_text
from samestep.escaping import printable

__all__ = [
    "Collection",
    "Files",
    "Prepared",
    "Shards",
    "Strings",
    "Table",
    "TableRows",
    "by_length",
    "cache_folder",
    "find_files",
    "fingerprint",
    "fold",
    "is_missing",
    "mix",
    "pack",
    "prepare",
    "printable",
    "progress",
    "read_collection",
    "read_json",
    "read_jsonl",
    "read_lines",
    "read_table",
    "read_text",
    "replacing",
    "write_csv",
]
