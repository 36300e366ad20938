"""Large and damaged input: a clear error or a result, in bounded memory."""

import contextlib
import io
import random
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest

from samestep import InputError
from samestep.data import read_collection, read_json, read_jsonl, read_lines, read_table

linux = pytest.mark.skipif(sys.platform != "linux", reason="measures memory as Linux does")

TABLE = 'Title\npath,label,split,fold,age\nx/a.wav,"cat, big",train,1,3.5\ny/é.wav,dog,val,2,4\n'
JSON = '{"a": [1, 2.5e3, {"b": null}], "c": "é\\n"}'
PIECES = [bytes([byte]) for byte in b'",;\t\n\r\0\\/[{.~\xff\x81'] + [b"9" * 5000, b"\xff\xfe"]


def damaged(data, rng):
    for _ in range(rng.randint(1, 4)):
        at, length = rng.randint(0, len(data)), rng.choice([0, 1, 1, 5, len(data)])
        new = rng.choice([b"", rng.randbytes(2), rng.choice(PIECES), data[at : at + 20] * 2])
        data = data[:at] + new + data[at + length :]
    return data


def workbook(edit=lambda name, data: data):
    book, plain, edited = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (["path", "label", "age"], ["x/a.wav", "cat", 3.5], ["y/é.wav", "dog", 4]):
        book.active.append(row)
    book.save(plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(edited, "w") as target:
        for name in source.namelist():
            if name != "docProps/core.xml":  # It holds the time of saving.
                part = edit(name, source.read(name))
                target.writestr(zipfile.ZipInfo(name), part, zipfile.ZIP_DEFLATED)
    return edited.getvalue()


def use_table(path):
    read_collection(path, "audio").hold_out().split("train")
    read_table(path).numbers("age")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("read", "sound"),
    [
        (use_table, TABLE.encode()),
        (use_table, TABLE.replace(",", "\t").encode("utf-16")),
        (use_table, workbook()),
        (read_json, JSON.encode()),
        (lambda path: list(read_jsonl(path)), f"{JSON}\n{JSON}\n".encode()),
        (read_lines, "x\\a.wav 1\r\n".encode("utf-16")),
    ],
    ids=["csv", "utf-16 tsv", "xlsx", "json", "jsonl", "list"],
)
def test_damaged_input_gives_a_result_or_an_error_that_names_the_file(tree, read, sound):
    path = tree("x/a.wav", "y/é.wav") / "input"
    path.write_bytes(sound)
    read(path)
    refusals = []
    for seed in range(300):
        path.write_bytes(damaged(sound, random.Random(seed)))
        try:
            read(path)
        except InputError as error:
            refusals.append(str(error))
    assert refusals
    assert all("input" in message and len(message) < 3000 for message in refusals)


@pytest.mark.slow
def test_a_workbook_that_is_damaged_inside_its_archive_raises_nothing_else(tree):
    path = tree("x/a.wav", "y/é.wav") / "input"
    read = 0
    for seed in range(100):
        rng = random.Random(seed)
        path.write_bytes(
            workbook(lambda _, data, rng=rng: damaged(data, rng) if rng.random() < 0.2 else data)
        )
        with contextlib.suppress(InputError):
            use_table(path)
            read += 1
    assert 0 < read < 100


def sparse(path):
    with open(path, "wb") as file:
        file.truncate(20 * 2**30)


def archive_of_zeros(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for part in range(33):
            archive.writestr(str(part), bytes(2**24))


def far_row(path):
    path.write_bytes(workbook(lambda _, data: data.replace(b'row r="3"', b'row r="4000000000"')))


@pytest.mark.slow
@linux
@pytest.mark.parametrize(
    ("reader", "write", "cause"),
    [
        ("read_table", sparse, "more than the limit"),
        ("read_json", sparse, "more than the limit"),
        ("read_table", lambda path: path.write_text("a,b\n" * 6_000_000), "6,000,000 lines"),
        ("read_lines", lambda path: path.write_text("a\n" * 6_000_000), "6,000,000 lines"),
        ("read_table", lambda path: path.write_text("a," * 20_000_000), "a line of over"),
        ("read_table", lambda path: path.write_text("a," * 20_000), "20,001 columns"),
        ("read_table", lambda p: p.write_text("a," * 10_000 + "\n1,2" * 20_000), "cells"),
        ("read_table", archive_of_zeros, "unpacks to"),
        ("read_table", far_row, "more rows or columns"),
        ("read_json", lambda path: path.write_text("[" * 10_000_000), "100 levels"),
    ],
)
def test_input_past_a_limit_is_refused_within_500_mb(run_python, reader, write, cause):
    write(Path("big"))
    code = f"try: {reader}('big', ['a']) \nexcept ValueError as error: print(error)"
    try:
        output = run_python(code if reader == "read_table" else code.replace(", ['a']", ""), 500)
    finally:
        Path("big").unlink()
    assert cause in output


@pytest.mark.slow
@linux
def test_a_million_rows_load_within_500_mb(run_python):
    lines = (f"clips/{i}.wav,class {i % 400},train\n" for i in range(1_000_000))
    Path("big.csv").write_text("path,label,split\n" + "".join(lines))
    code = "table = read_table('big.csv'); print(len(table), table['path'][-1])"
    assert run_python(code, megabytes=500) == "1000000 clips/999999.wav"


FORKED_READER = """
import os, psutil

def growth(strings):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    before = psutil.Process().memory_full_info().uss
    for index in range(len(strings)):
        strings[index]
    os._exit(max(0, psutil.Process().memory_full_info().uss - before) >> 20)

names = [f"recordings/speaker/{i:07}.wav" for i in range(1_000_000)]
print(growth(names), growth(Strings(names)))
"""


@pytest.mark.slow
@linux
def test_a_forked_worker_copies_a_list_of_strings_but_not_packed_ones(run_python):
    listed, packed = map(int, run_python(FORKED_READER).split())
    assert listed > 50
    assert packed < 3


def test_the_helpers_do_not_import_torch(run_python):
    assert run_python("import sys; print('torch' in sys.modules)") == "False"
