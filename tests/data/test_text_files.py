import codecs
import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
    "ended by Ctrl-Z": TEXT.encode("cp1252") + b"\x1a",
    "old mac line ends": TEXT.replace("\n", "\r").encode(),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("form", SAVED_AS)
def test_text_is_the_same_however_it_was_saved(file, form):
    file.write_bytes(SAVED_AS[form])
    assert read_text(file) == ("cafe\nzwölf\n" if "without" in form else TEXT)


UNLIKE_PROSE = {
    "empty": "",
    "one word": "niños",
    "one word and a line end": "niño\n",
    "one accented name": "path,label\na.wav,José\nb.wav,Ann\n",
    "units": "1;2,5;°C\n" * 40,
    "numbers": "id,x,y\n" + "0,0.0,0.0\n" * 500,
    "brackets": '{"a":[[1,2],{}],"é":[]}',
    "a declaration in a cell": "note\ncharset=windows-1252\nMüller\n",
    "colour codes": "path,label\na.wav,\x1b[32mcat\x1b[0m\n",
    "the start of a binary format": "ID3,label\nMZ01.wav,Müller\n",
    "a pair of bytes that is valid UTF-8": "„groß“ für Jörg\n",
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_text_need_not_look_like_prose(file, encoding):
    for name, text in UNLIKE_PROSE.items():
        file.write_bytes(text.encode(encoding))
        assert read_text(file) == text, name


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_at_the_end_of_12_mb_is_read(file, encoding):
    file.write_bytes(b"a.wav,1\n" * 1_500_000 + "b.wav,é\n".encode(encoding))
    assert read_text(file)[-16:] == "a.wav,1\nb.wav,é\n"


@pytest.mark.parametrize("encoding", ENCODINGS[:-1])
def test_other_scripts_are_read(file, encoding):
    text = "猫/a.wav;كلب\nb.wav;собака 🐕\n"
    file.write_bytes(text.encode(encoding))
    assert read_text(file) == text


@given(
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="\ufeff"))
)
def test_valid_utf_8_is_never_taken_for_anything_else(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "utf-8.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (TEXT.encode() + "é".encode("cp1252"), "damaged"),
        (TEXT.encode() + "José\n".encode("cp1252"), "mixes encodings"),
        (TEXT.encode("utf-16")[:-1], "damaged"),
        (b"\xef\xbb\xbfcaf\xe9", "damaged"),
        (b"caf\x81", "unknown encoding"),
        (b"a.wav\0b.wav\0", "binary data"),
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
