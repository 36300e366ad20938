import codecs
import json
import os

import pytest

from samestep import InputError
from samestep.data import read_json, read_jsonl, read_lines, read_text

TEXT = "café – 5 €\nzwölf\n"
SAVED_AS = {
    "utf-8": TEXT.encode(),
    "utf-8 with a mark": TEXT.encode("utf-8-sig"),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16, big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf-16 without a mark": "cafe\nzwölf\n".encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "windows": TEXT.replace("\n", "\r\n").encode("cp1252"),
    "old mac line ends": TEXT.replace("\n", "\r").encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_is_the_same_however_it_was_saved(file, form):
    file.write_bytes(SAVED_AS[form])
    assert read_text(file) == ("cafe\nzwölf\n" if "without" in form else TEXT)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode() + "é".encode("cp1252"), "mixes encodings"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
        (b"RIFF\0\0\0\0WAVE", "binary data"),
    ],
)
def test_text_that_would_be_misread_is_refused(file, data, cause):
    file.write_bytes(data)
    with pytest.raises(InputError, match=cause):
        read_text(file)


def test_the_limit_is_exact(file):
    file.write_text("12345")
    assert read_text(file, limit=5) == "12345"
    with pytest.raises(InputError, match="5 bytes, more than the limit of 4"):
        read_text(file, limit=4)


def test_what_is_not_a_file_is_named(file, tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_text(file)
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
    if hasattr(os, "mkfifo"):
        os.mkfifo(file)
        with pytest.raises(InputError, match="pipe"):
            read_text(file)


def test_a_split_list_from_windows_gives_plain_entries(file):
    file.write_bytes("Run\\é.avi 1 \r\n\r\n  Walk\\007.avi 2".encode("utf-16"))
    assert read_lines(file) == ["Run/é.avi 1", "Walk/007.avi 2"]


def test_jsonl_lines_keep_their_numbers_and_end_only_at_line_ends(file):
    file.write_text('{"a": "x\u2028y"}\r\n\r\n[1e-3]', "utf-8-sig", newline="")
    assert list(read_jsonl(file)) == [(1, {"a": "x\u2028y"}), (3, [0.001])]


def test_bad_json_is_named_by_line(file):
    file.write_text('{"a": 1}\n\n{"a": }\n')
    with pytest.raises(InputError, match="line 3, column 7"):
        list(read_jsonl(file))
    file.write_text('{\n"a": 1,\n"b" 2}')
    with pytest.raises(InputError, match="line 3"):
        read_json(file)


def test_a_repeated_key_is_refused(file):
    file.write_text('{"a": {"id": 1, "id": 2}}')
    with pytest.raises(InputError, match="'id' stands twice"):
        read_json(file)


def test_json_may_nest_100_deep_and_brackets_in_strings_do_not_count(file):
    text = "[" * 100 + json.dumps('\\"' + "[" * 500) + "]" * 100
    file.write_text(text)
    assert read_json(file) == json.loads(text)
    file.write_text(f"[{text}]")
    with pytest.raises(InputError, match="100 levels"):
        read_json(file)
