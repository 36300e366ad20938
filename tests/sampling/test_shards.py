import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
import pytest
from shard_files import number_in, write_numbers, write_tar

from samestep import InputError
from samestep.data import Shards, shards


def entry(name, kind, target=""):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, target
    return info


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_the_samples_are_those_of_the_webdataset_library(format):
    webdataset = pytest.importorskip("webdataset")
    long = "deep/" * 40 + "n" * 120
    names = ["a.jpg", "a.seg.PNG", "README", "a.cls", "v1.2/b.txt", "v1.2/b.left.txt", "./c.txt"]
    names += [f"{long}.txt", f"{long}.json", "été.txt", ".hidden", "d/._e.txt", "d/e.txt", "f."]
    names += ["__meta__", "__index__/x.txt", "g/__h__.txt", "v1.2/plain", "a.again"]
    members = [(name, name.encode() * 40 * number) for number, name in enumerate(names)]
    members[4:4] = [entry("v1.2", tarfile.DIRTYPE), entry("a.link", tarfile.SYMTYPE, "a.jpg")]
    paths = [write_tar("0.tar", members, format), write_tar("1.tar", [("a.next", b"1")], format)]
    theirs = list(webdataset.WebDataset(list(map(str, paths)), shardshuffle=False))
    for sample in theirs:
        del sample["__url__"], sample["__local_path__"]
    assert list(Shards(paths)) == theirs and len(theirs) == 11


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("web", range(12)),
        (Path("web/003.tar"), [3]),
        (["web/002.tar", Path("web/000.tar")], [2, 0]),
        ("web/00[1-3].tar", [1, 2, 3]),
        ("**/01?.tar", [10, 11]),
        ("web/{008..010}.tar", [8, 9, 10]),
        (Path("web/0{0,1}{1..0}.tar"), [1, 0, 11, 10]),
        ("~/web/004.tar", [4]),
    ],
)
def test_shards_are_named_as_in_a_shell(path, expected, monkeypatch):
    monkeypatch.setenv("HOME", os.getcwd())
    write_numbers("web", [1] * 12)
    for other in ("sizes.json", "._000.tar", "000.tar.gz"):
        Path("web", other).write_text("no shard")
    assert list(Shards(path, number_in)) == list(expected)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("empty", "no .tar files in empty"),
        ("web/{000..002}.tar", "no web/002.tar"),
        ("web/x*.tar", r"no web/x\*.tar"),
        (None, "got None"),
        ("lin*.tar", "No such file.*link.tar"),
        ("pipe:cat web/000.tar", "only files"),
        ("packed", "compressed"),
        ("disguised.tar", "compressed"),
        ("twice.tar", "holds a.TXT twice"),
        ("plain.tar", "no samples"),
        (["web", "joined.tar"], "joined.tar is cut short, damaged"),
    ],
)
def test_what_is_no_set_of_shards_is_refused(path, message):
    Path("empty").mkdir()
    Path("link.tar").symlink_to("nowhere")
    first = (write_numbers("web", [1, 1]) / "000.tar").read_bytes()
    Path("joined.tar").write_bytes(first + first)
    write_tar("packed/0.tar.gz", [("a.txt", b"")], mode="w:gz")
    write_tar("disguised.tar", [("a.txt", b"")], mode="w:xz")
    write_tar("twice.tar", [("a.txt", b""), ("a.TXT", b"")])
    write_tar("plain.tar", [("README", b"")])
    with pytest.raises(InputError, match=message):
        Shards(path)


def test_a_tar_is_refused_once_wherever_it_was_cut(caplog):
    whole = write_tar("whole.tar", [("a.txt", b"x" * 600), ("b" * 200 + ".txt", b"y")]).read_bytes()
    end = len(whole.rstrip(b"\0")) + 511 + 1024
    cuts = [whole[:length] for length in range(0, end, 256)]
    for cut in [*cuts, whole[:1536] + bytes(2**22), whole[:1536] + b"?" + whole[1537:]]:
        Path("cut.tar").write_bytes(cut)
        with pytest.raises(InputError, match=r"cut\.tar is cut short"):
            Shards(["whole.tar", "cut.tar"])
    assert "cut short" not in caplog.text
    Path("cut.tar").write_bytes(whole[:end])
    assert len(Shards("cut.tar")) == 2


def test_files_of_one_sample_that_lie_apart_are_named(caplog):
    Shards(write_tar("0.tar", [("a.jpg", b""), ("b.jpg", b""), ("a.cls", b"")]))
    assert "--sort=name" in caplog.text


def test_only_a_shard_that_changed_is_gone_through_again(monkeypatch):
    before = Shards(write_numbers("web", [2, 2]), number_in)
    assert list(before) == [0, 1, 2, 3]
    read, samples_in = [], shards.samples_in
    monkeypatch.setattr(shards, "samples_in", lambda path: read.append(path) or samples_in(path))
    write_tar("web/001.tar", [("long.txt", b"0" * 20_000 + b"7")])
    after = Shards("web")
    assert [path.name for path in read] == ["001.tar"]
    assert after[-1]["txt"].endswith(b"07") and after.fingerprint != before.fingerprint
    with pytest.raises(InputError, match=r"001\.tar has changed"):
        before[2]


def test_the_fingerprint_survives_a_move_and_a_sample_names_its_place():
    fingerprint = Shards(write_numbers("web", [2, 0, 2])).fingerprint
    moved = pickle.loads(pickle.dumps(Shards(shutil.move("web", "moved"))))
    assert moved.fingerprint == fingerprint
    assert moved.source(2) == f"{Path('moved/002.tar').absolute()}:2"


def test_an_epoch_has_each_sample_once_and_reads_a_few_shards_at_a_time():
    counts = np.random.default_rng(0).integers(20, 60, 30)
    dataset, shard_of = Shards(write_numbers("web", counts)), np.repeat(np.arange(30), counts)
    epochs = dataset.index_at(np.arange(2 * len(dataset)), 0).reshape(2, -1)
    for epoch in epochs:
        assert sorted(epoch) == list(range(len(dataset)))
        left, begun = Counter(shard_of), set()
        for shard in shard_of[epoch]:
            left[shard] -= 1
            begun.add(shard)
            assert sum(left[each] > 0 for each in begun) <= 8
        assert len(set(shard_of[epoch[:30]])) >= 5
    assert set(shard_of[epochs[0, :100]]) != set(shard_of[epochs[1, :100]])


def test_few_files_stay_open():
    dataset = Shards(write_numbers("web", [1] * 150), number_in)
    assert list(dataset) == list(range(150))
    assert sum(file.path.endswith(".tar") for file in psutil.Process().open_files()) <= 64


def test_the_helpers_work_without_importing_torch():
    write_numbers("web", [3, 3])
    program = (
        "import sys; from samestep.data import *\n"
        "data = by_length(mix([pack(Shards('web'), [1] * 6, 2), [[7]] * 4], [1, 1]), [1] * 8, 2)\n"
        "train, _ = fold(data, 0, 2)\n"
        "[train[index] for index in train.index_at(range(9), 0)], train.fingerprint\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
