import csv
import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from samestep import InputError
from samestep.data import Files, Strings, cache_folder, find_files, fingerprint
from samestep.data import files as finder


def test_files_are_found_in_order_without_clutter(tree):
    wanted = ["B.WAV", "a b/é.wav", "a/1.flac", "z.wav"]
    tree(*reversed(wanted), ".DS_Store", "a/._1.flac", "__MACOSX/a/1.flac", ".git/x", "Thumbs.db")
    files = find_files("data")
    assert files.names == wanted
    assert list(files) == [Path("data", name) for name in wanted]
    assert files.sizes.tolist() == [12] * 4


def test_content_tells_media_with_odd_suffixes_from_stray_files(tree):
    tree("no suffix", "misnamed.txt", "misnamed.jpg")
    tree("unknown.xyz", content=b"\x01\x02\x03\xff")
    tree("damaged.wav", "README.md", "LICENSE", content="Données\n".encode("cp1252"))
    tree("notes.txt", content="notes".encode("utf-16"))
    tree("cover.jpg", content=b"\xff\xd8\xff\xe0\0\x10JFIF")
    tree("labels.xlsx", content=b"PK\x03\x04\x14\0")
    tree("paper.pdf", content=b"%PDF-1.4\n\x01")
    tree("empty", content=b"")
    audio = ["damaged.wav", "misnamed.jpg", "misnamed.txt", "no suffix", "unknown.xyz"]
    assert find_files("data", "audio").names == audio
    assert find_files("data", "video").names == ["unknown.xyz"]


@pytest.mark.parametrize("kind", ["audio", "video", "image"])
def test_real_media_are_found_with_and_without_their_suffixes(real_data, tree, kind):
    folder = real_data / "odd" / kind
    with open(folder / "expected.csv", newline="") as file:
        expected = sorted({row["file"] for row in csv.DictReader(file)})
    assert set(expected) <= set(find_files(folder, kind).names)
    assert not [n for n in find_files(folder, kind).names if n.endswith((".md", ".csv", ".txt"))]
    for number, name in enumerate(expected):
        tree(f"{number}.dat", content=(folder / name).read_bytes()[:2000])
    assert len(find_files("data", kind)) == len(expected)


def test_links_are_followed_once_and_loops_are_reported(tree, caplog):
    data = tree("set/a/1.wav", "outside/2.wav", "sibling.wav") / "set"
    (data / "linked").symlink_to("../outside")
    (data / "3.wav").symlink_to("a/1.wav")
    (data / "0 again").symlink_to("a")
    (data / "a/loop").symlink_to("..")
    (data / "a/up").symlink_to("../..")
    (data / "self").symlink_to("self")
    (data / "gone.wav").symlink_to("nowhere")
    assert find_files(data).names == ["3.wav", "a/1.wav", "linked/2.wav"]
    assert "lead nowhere: gone.wav, self" in caplog.text
    assert "0 again/, a/loop/, a/up/" in caplog.text


def test_order_and_fingerprint_do_not_depend_on_how_accents_are_stored(tree):
    names = ["f.wav", "é.wav"]
    tree(*(f"{form}/{unicodedata.normalize(form, n)}" for n in names for form in ("NFC", "NFD")))
    assert find_files("data/NFC").fingerprint == find_files("data/NFD").fingerprint
    assert all(path.exists() for path in find_files("data/NFD"))


def test_the_fingerprint_follows_names_and_sizes_but_not_the_place(tree):
    before = find_files(tree("a.wav", "b.wav")).fingerprint
    assert find_files(shutil.copytree("data", "moved")).fingerprint == before
    os.rename("moved/b.wav", "moved/c.wav")
    tree("b.wav", content=b"other")
    assert len({before, find_files("moved").fingerprint, find_files("data").fingerprint}) == 3


def test_fingerprints_keep_their_parts_apart():
    assert fingerprint(Strings(["a", "b"])) == fingerprint(["a", "b"])
    arrays = [[np.zeros(4)], [np.zeros((2, 2))], [np.zeros(4, int)]]
    cases = [[["a", "b"]], [["ab"]], ["a", "b"], [1, 2], [12], *arrays]
    assert len({fingerprint(*parts) for parts in cases}) == len(cases)


def test_several_inputs_keep_their_order_and_a_missing_one_stays_listed(tree):
    tree("a/1.wav", "a/2.wav", "x.md", content=b"text")
    files = find_files(["data/x.md", "data/a", "gone.wav", "data/a/1.wav"], "audio")
    assert files.names == ["data/x.md", "data/a/1.wav", "data/a/2.wav", "gone.wav"]
    assert files.sizes.tolist() == [4, 4, 4, -1]


def test_finding_nothing_is_an_error(tree):
    with pytest.raises(InputError, match="data does not exist"):
        find_files("data")
    with pytest.raises(InputError, match="no video files in data"):
        find_files(tree("a.wav"), "video")


def test_a_cached_listing_reads_only_the_folders_that_changed(tree, monkeypatch):
    tree("a/1.wav", "b/2.wav", "c/3.wav")
    for folder in ("", "a", "b", "c"):
        os.utime(Path("data", folder), (0, 0))
    scanned, scandir = [], os.scandir
    monkeypatch.setattr(finder, "CACHED_FROM_FILES", 3)
    monkeypatch.setattr(os, "scandir", lambda at: scanned.append(Path(at).name) or scandir(at))
    first = find_files("data")
    scanned.clear()
    assert find_files("data").fingerprint == first.fingerprint
    assert scanned == []

    tree("b/4.wav")
    os.remove("data/c/3.wav")
    assert find_files("data").names == ["a/1.wav", "b/2.wav", "b/4.wav"]
    assert scanned == ["b", "c"]

    (saved,) = (cache_folder() / "listings").iterdir()
    saved.write_text(saved.read_text().replace("1.wav", "9.wav"))
    assert find_files("data").names[0] == "a/1.wav"


def test_packed_strings_behave_as_a_list():
    items = ["", "é", "a\0b", os.fsdecode(b"\xff"), "last"]
    packed = Strings(items)
    assert (list(packed), packed[-1], packed[np.int64(1)]) == (items, "last", "é")
    assert packed[1::2] == items[1::2]
    assert packed.take([4, 0, -1]) == ["last", "", "last"]
    assert packed.take(np.arange(5) == 1) == ["é"]
    assert Files(".", items).take([]).names == []
    with pytest.raises(IndexError):
        packed[5]
