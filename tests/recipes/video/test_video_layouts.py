import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import samestep
from samestep.recipes.video import Classify, Pretrain, frame_store
from samestep.recipes.video.frame_folders import frame_names
from samestep.recipes.video.frame_store import FrameStore, VideoCatalog
from samestep.recipes.video.layouts import find_videos, list_videos


def put(root, files):
    """Write text files. Listing goes by suffix, so videos need no content."""
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "x")).items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(text if isinstance(text, bytes) else text.encode())


def collect(data, keep_unlabelled=False, **settings):
    return list_videos(Pretrain.Config(data=data, **settings), keep_unlabelled)


def listed(data, **settings):
    found = collect(data, **settings)
    nothing = [None] * len(found)
    columns = zip(found.files, found.labels or nothing, found.splits or nothing, strict=True)
    return {path.name: (label, split) for path, label, split in columns}


UCF101 = {
    "ucfTrainTestlist/classInd.txt": "1 Archery\r\n2 HandstandPushups\r\n",
    "ucfTrainTestlist/trainlist01.txt": (
        "Archery/v_Archery_g08_c01.avi 1\r\nHandstandPushups/v_HandStandPushups_g08_c01.avi 2\r\n"
        "Archery/v_Archery_g09_c01.avi 1\r\n"
    ),
    "ucfTrainTestlist/testlist01.txt": "Archery/v_Archery_g01_c01.avi\r\n\r\n",
    "ucfTrainTestlist/trainlist02.txt": "Archery/v_Archery_g01_c01.avi 1\r\n",
    "ucfTrainTestlist/testlist02.txt": "Archery/v_Archery_g08_c01.avi\r\n",
    "UCF-101/Archery/v_Archery_g01_c01.avi": "x",
    "UCF-101/Archery/v_Archery_g08_c01.mp4": "x",
    "UCF-101/Archery/Thumbs.db": "x",
    "UCF-101/HandstandPushups/v_HandStandPushups_g08_c01.avi": "x",
}
HMDB51 = {
    "testTrainMulti_7030_splits/brush_hair_test_split1.txt": (
        "April_09_[1]_brush_hair_u_nm_0.avi 1 \nMe_&_my_hair!.v2_1.avi 2 \nunused.avi 0 \n"
    ),
    "testTrainMulti_7030_splits/clap_test_split1.txt": "#20_Rhythm_(clap).avi 1 \n",
    "testTrainMulti_7030_splits/._clap_test_split1.txt": b"\0\5\26\7",
    "brush_hair/April_09_[1]_brush_hair_u_nm_0.avi": "x",
    "brush_hair/Me_&_my_hair!.v2_1.avi": "x",
    "brush_hair/unused.avi": "x",
    "clap/#20_Rhythm_(clap).avi": "x",
}


@pytest.mark.parametrize("data", ["ucf", "ucf/UCF-101"])
def test_ucf101_is_read_as_downloaded(data, caplog):
    put("ucf", UCF101)
    assert listed(data) == {
        "v_Archery_g01_c01.avi": ("Archery", "test"),
        "v_Archery_g08_c01.mp4": ("Archery", "train"),
        "v_HandStandPushups_g08_c01.avi": ("HandstandPushups", "train"),
    }
    assert "1 listed videos are missing, such as Archery/v_Archery_g09_c01.avi" in caplog.text
    assert listed(data, official_split=2)["v_Archery_g01_c01.avi"] == ("Archery", "train")
    with pytest.raises(samestep.InputError, match=r"Split 3 .* has no list"):
        listed(data, official_split=3)


def test_hmdb51_is_read_as_downloaded():
    put("hmdb", HMDB51)
    assert listed("hmdb") == {
        "April_09_[1]_brush_hair_u_nm_0.avi": ("brush_hair", "train"),
        "Me_&_my_hair!.v2_1.avi": ("brush_hair", "test"),
        "#20_Rhythm_(clap).avi": ("clap", "train"),
    }


def test_lists_of_another_set_beside_the_data_are_ignored():
    put(".", UCF101 | {"mine/a.mp4": "x", "clap_test_split1.txt": "no tag\n"})
    assert listed("mine") == {"a.mp4": (None, None)}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"clap_test_split1.txt": "a.avi 3\n", "clap/a.avi": "x"}, "does not end in 0"),
        ({"clap_test_split1.txt": "a.avi 1\na.avi 2\n", "clap/a.avi": "x"}, "both train and test"),
        ({"trainlist01.txt": "Run/b.avi 1\n", "Run/a.avi": "x"}, "names no video"),
        (UCF101 | {"testlist01.txt": "\n"}, "testlist01.txt lists no video"),
    ],
)
def test_a_faulty_list_is_refused_with_the_cause(files, message):
    put("data", files)
    with pytest.raises(samestep.InputError, match=message):
        listed("data")


KINETICS = {
    "annotations/train.csv": (
        "label,youtube_id,time_start,time_end,split,is_cc\n"
        '"petting animal (not cat)",a_b_c-d_e_f,7,17,train,0\nyoga,-0123456789,100,110,train,0\n'
        "yoga,not_fetched,0,10,train,0\n"
    ),
    "annotations/val.csv": "label,youtube_id,time_start,time_end\nyoga,00000000007,0,10\n",
    "annotations/test.csv": "youtube_id,time_start,time_end,split\nttttttttttt,0,10,test\n",
    "train/a_b_c-d_e_f_000007_000017.mp4": "x",
    "train/-0123456789_000100_000110.mp4": "x",
    "train/without_row_000000_000010.mp4": "x",
    "val/00000000007_000000_000010.mp4": "x",
    "test/ttttttttttt_000000_000010.mp4": "x",
}


def test_kinetics_is_read_as_downloaded(caplog):
    put("k400", KINETICS)
    assert listed("k400") == {
        "a_b_c-d_e_f_000007_000017.mp4": ("petting animal (not cat)", "train"),
        "-0123456789_000100_000110.mp4": ("yoga", "train"),
        "00000000007_000000_000010.mp4": ("yoga", "val"),
    }
    assert "1 of 5 files have no row in k400/annotations/" in caplog.text
    assert listed("k400", keep_unlabelled=True)["without_row_000000_000010.mp4"] == ("", "train")


@pytest.mark.parametrize("files", [UCF101, HMDB51, KINETICS], ids=["ucf101", "hmdb51", "kinetics"])
def test_damaged_lists_are_read_or_refused(files, tmp_path):
    generator, refused = random.Random(0), 0
    for attempt in range(40):
        name = generator.choice([n for n in files if n.endswith(("1.txt", ".csv"))])
        text = bytearray(files[name] if isinstance(files[name], bytes) else files[name].encode())
        for _ in range(generator.randint(1, 6)):
            text[generator.randrange(len(text))] = generator.choice(b'\0\n ,"/.x9\xff')
        put(f"{attempt}/data", files | {name: bytes(text)})
        try:
            assert len(collect(f"{attempt}/data")) > 0
        except samestep.InputError:
            refused += 1
    assert 0 < refused < 40


def test_class_folders_may_hold_links_stray_files_and_any_suffix(tmp_path, write_video):
    real = write_video(tmp_path / "elsewhere/real.mp4")
    strays = ["notes.txt", "._a.mp4", "a_1.jpg", "a_2.jpg"]
    put("k/train_video/run", ["a.mp4", *strays])
    put("k/val_video/run", ["b.MOV"])
    os.symlink(tmp_path / "elsewhere", "k/train_video/air drumming")
    shutil.copy(real, "k/val_video/run/c.dat")
    assert listed("k") == {
        "a.mp4": ("run", "train"),
        "real.mp4": ("air drumming", "train"),
        "b.MOV": ("run", "val"),
        "c.dat": ("run", "val"),
    }


def test_a_table_may_list_videos_and_frame_folders():
    put("d", ["a.mp4", "b/1.png", "b/2.png"])
    put("d", {"labels.csv": "video;action;who;split\na.mp4;run;x;train\nb;sit;y;val\n"})
    assert listed("d/labels.csv", label="action") == {
        "a.mp4": ("run", "train"),
        "b": ("sit", "val"),
    }


def test_frames_are_the_longest_numbered_series_in_numeric_order():
    flow = [f"flow_x_{i}.jpg" for i in range(5)]
    names = ["v2_10.jpg", "v2_9.jpg", "v2_11.JPG", "cover.jpg", "._v2_1.jpg", "n_frames", *flow]
    assert frame_names(names) == ["v2_9.jpg", "v2_10.jpg", "v2_11.JPG"]
    assert frame_names(["10.png", "9.png", "100.png"]) == ["9.png", "10.png", "100.png"]
    assert frame_names(["cover1.jpg", "poster2.jpg"]) == []


def test_a_frame_folder_is_one_video(numbered_frames, monkeypatch):
    frames = numbered_frames(12)
    for folder in ("d/run/a", "d/sit/b"):
        Path(folder).mkdir(parents=True)
        for number, frame in enumerate(frames):
            Image.fromarray(frame).save(f"{folder}/frame_{number}.png")
    assert listed("d") == {"a": ("run", None), "b": ("sit", None)}
    inputs = [Path("d/run/a"), Path("d/sit")]
    assert list(find_videos(inputs)) == [Path("d/run/a"), Path("d/sit/b")]
    for limit in (2**30, 0):
        monkeypatch.setattr(frame_store, "MAX_CACHED_BYTES", limit)
        source = FrameStore(VideoCatalog(collect("d"), fps=25), (64, 48))[1]
        assert (source.frames, source.aspect) == (12, 64 / 48)
        assert np.array_equal(source.read(np.array([11, 2, 2])), frames[[11, 2, 2]])


def test_cached_frames_equal_those_decoded_on_demand(write_video, numbered_frames, monkeypatch):
    write_video(Path("d/a.mp4"), 30, "libx264", fps=30)
    write_video(Path("d/b.avi"), numbered_frames(10, width=32, height=64), "libx264", fps=10)
    catalog = VideoCatalog(collect("d"), fps=15)
    cached = pickle.loads(pickle.dumps(FrameStore(catalog, (24, 20))))
    monkeypatch.setattr(frame_store, "MAX_CACHED_BYTES", 0)
    direct = pickle.loads(pickle.dumps(FrameStore(catalog, (24, 20))))
    indices = np.array([14, 0, 7])
    for index, aspect, originals in ((0, 4 / 3, [28, 0, 14]), (1, 1 / 2, [9, 0, 4])):
        assert cached[index][:2] == direct[index][:2] == (15, aspect)
        frames = direct[index].read(indices)
        assert np.array_equal(frames, cached[index].read(indices))
        assert np.round((frames[:, :, 2].mean((1, 2)) - 9) / 4).tolist() == originals
    shutil.rmtree("d")
    assert cached[0].read(indices).shape == (3, 20, 24, 3)


def test_each_video_is_examined_once(write_video, monkeypatch):
    for name in "abc":
        write_video(Path(f"d/{name}.mp4"))
    VideoCatalog(collect("d"), None)
    write_video(Path("d/b.mp4"), 20)
    probed, probe = [], frame_store.probe
    monkeypatch.setattr(frame_store, "probe", lambda path: probed.append(path.name) or probe(path))
    catalog = VideoCatalog(collect("d"), None)
    catalog.open(2, (8, 8)).read(np.arange(3))
    assert catalog.frames.tolist() == [12, 20, 12]
    assert probed == ["b.mp4"]


def test_broken_and_short_videos_are_reported_and_the_batch_fits_the_rest(write_video, caplog):
    for number, frames in enumerate([40, 40, 40, 40, 3]):
        write_video(Path(f"d/train/{number}.mp4"), frames)
    write_video(Path("d/val/v.mp4"))
    put("d/train", {"broken.mp4": "x" * 100})
    config = Pretrain.resolve(Pretrain.Config(data="d", backbone="tiny", norm_groups=2), None)
    assert "broken.mp4 is damaged" in caplog.text
    assert "1 of 5 training videos are shorter than a window of 32" in caplog.text
    assert (config.batch_size, config.decode_size) == (4, (64, 48))
    assert len(Pretrain(config).dataset("train")) == 5


def test_a_test_split_is_scored_but_never_chooses_the_checkpoint(write_video):
    for name in ("train/a/1", "train/a/2", "train/b/1", "train/b/2", "test/a/3"):
        write_video(Path(f"d/{name}.mp4"))
    config = Classify.resolve(Classify.Config(data="d", backbone="tiny"), None)
    task = Classify(config)
    assert config.evaluate.best == "last"
    assert len(task.dataset("train")) == 4
    assert task.dataset("val").source(0) == task.dataset("test").source(0) == "d/test/a/3.mp4"


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        (Classify, {}, "two or more classes"),
        (Pretrain, {}, "has 4 readable training video.*at least 8"),
        (Pretrain, {"batch_size": 12}, "multiple of 8"),
        (Pretrain, {"norm_groups": 1, "queue_size": 2}, "queue_size=2 cannot hold"),
    ],
)
def test_settings_that_do_not_suit_the_data_are_refused(task, settings, message, write_video):
    for number in range(5):
        write_video(Path(f"d/{number}.mp4"), 4)
    with pytest.raises(samestep.InputError, match=message):
        task.resolve(task.Config(data="d", backbone="tiny", **settings), None)
