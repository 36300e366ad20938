"""`store=packed` gives nearly the frames of the files, in little space, and trains like any run."""

import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly
from PIL import Image
from torch.nn import functional

import samestep
from samestep.data import Collection, Files, cache_folder
from samestep.engine import reporter
from samestep.recipes.video import Pretrain, augment, frame_store, packing
from samestep.recipes.video.frame_store import FrameStore, PackedStore, VideoCatalog

SIZE = (48, 36)
FINE = {"codec": "libx264", "options": {"crf": "14"}}
TINY = {"preset": "demo", "batch_size": 4, "clips": 2, "evaluate": {"samples": 4}}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMESTEP_CACHE", str(tmp_path / "cache"))


def scenery(count, seed=0):
    """On the move, at 96×72. As in nature, brightness has finer detail than colour."""
    generator = torch.Generator().manual_seed(seed)
    layers = (torch.rand(1, *shape, generator=generator) for shape in ((3, 2, 5), (1, 6, 16)))
    scene = sum(functional.interpolate(x, (72, 96 + 3 * count), mode="bicubic") for x in layers)
    scene = (128 * scene[0]).clamp(0, 255).byte().permute(1, 2, 0).numpy()
    return np.stack([scene[:, 3 * t : 3 * t + 96] for t in range(count)])


def stores(*names, size=SIZE, fps=None):
    catalog = VideoCatalog(Collection(Files(Path(), names)), fps)
    return FrameStore(catalog, size), PackedStore(catalog, size)


def as_rgb(frames, mirrored=False):
    window, box = torch.from_numpy(np.array(frames))[None], torch.tensor([[0.1, 0.0, 0.9, 1.0]])
    return augment.resize(window, box, 32, torch.tensor([mirrored]))


def assert_alike(plain, packed, indices):
    assert (packed.frames, packed.aspect) == (plain.frames, plain.aspect)
    error = 255 * (as_rgb(packed.read(indices), True) - as_rgb(plain.read(indices), True))
    assert error.square().mean((0, 1, 3, 4)).sqrt().max() < 6  # Neighbours differ by about 10.
    assert error.mean((0, 2, 3, 4)).abs().max() < 2  # No cast of colour.


def packed_bytes():
    return sum(file.stat().st_size for file in cache_folder().glob("prepared/packed*/*.*"))


@pytest.mark.parametrize("fps", [None, 10, 40])
def test_packed_frames_are_those_of_the_file_in_half_the_bytes(write_video, fps):
    source = write_video(Path("a.mp4"), scenery(50), **FINE)
    plain, packed = (store[0] for store in stores("a.mp4", fps=fps))
    everything = np.arange(plain.frames)
    assert_alike(plain, packed, everything)
    assert 2 * packed.read(everything).nbytes == plain.read(everything).nbytes
    assert 1000 < packed_bytes() <= 2 * source.stat().st_size
    for indices in np.random.default_rng(0).integers(plain.frames, size=(10, 6)):
        assert np.array_equal(packed.read(indices), packed.read(everything)[indices])


def test_planes_become_the_colours_that_ffmpeg_gives():
    colours = np.random.default_rng(0).integers(256, size=(40, 1, 1, 3), dtype=np.uint8)
    planes = packing.to_planes(np.tile(colours, (1, 8, 8, 1)))
    theirs = [av.VideoFrame.from_ndarray(x, "yuv420p").to_ndarray(format="rgb24") for x in planes]
    ours = 255 * as_rgb(planes)[0, :, :, 0, 0].T.numpy()
    assert np.abs(ours - colours[:, 0, 0]).max() < 2.5
    assert np.abs(ours - np.stack(theirs)[:, 0, 0]).max() < 3.5


def test_turned_videos_folders_of_frames_and_odd_sizes_are_packed(write_video):
    turn = lambda stream: stream.set_display_rotation(90)  # noqa: E731
    write_video(Path("turned.mp4"), scenery(20), configure=turn, **FINE)
    Path("folder").mkdir()
    for number, frame in enumerate(scenery(20)):
        Image.fromarray(frame).save(f"folder/{number}.png")
    plain, packed = stores("turned.mp4", "folder", size=(47, 35))
    assert packed[0].aspect < 1 and packed[0].read.func is packed[1].read.func is packing.unpack
    for index in (0, 1):
        assert_alike(plain[index], packed[index], np.arange(20))


def test_keyframes_and_quality_give_way_to_the_space():
    frames, room, found = scenery(64), 10**6, []
    while len((result := packing.pack(lambda: frames, room))[0]):
        found.append(result[1]["interval"])
        assert result[0].nbytes <= 2 * room
        assert packing.unpack(*result, (96, 72), np.array([63, 17])).shape == (2, 108, 96)
        room = result[0].nbytes // 2
    assert found == [8, 16, 16, 32]


def test_a_video_that_does_not_fit_is_named_and_read_from_its_file(write_video, caplog):
    write_video(Path("coarse.mp4"), scenery(50), codec="libx264", options={"crf": "48"})
    plain, packed = stores("coarse.mp4", size=(384, 288))
    packed.name_unpacked()
    assert "cannot be packed in 2 times their size" in caplog.text and "coarse.mp4" in caplog.text
    assert_alike(plain[0], packed[0], np.array([49, 3, 3]))
    assert packed_bytes() < 500


def test_packing_again_gives_the_same_bits_and_only_new_videos_are_packed(write_video, monkeypatch):
    for seed, name in enumerate(("a.mp4", "b.mp4")):
        write_video(Path(name), scenery(20, seed), **FINE)
    first = stores("a.mp4")[1][0].read(np.arange(20))
    shutil.copy("a.mp4", "copy.mp4")
    calls, pack = [], packing.pack
    monkeypatch.setattr(packing, "pack", lambda *given: calls.append(given) or pack(*given))
    _, store = stores("a.mp4", "b.mp4", "copy.mp4")
    assert len(calls) == 2 and np.array_equal(store[2].read(np.arange(20)), first)


def test_a_video_that_fails_while_it_is_packed_is_named_and_left_out(write_video, caplog):
    Path("folder").mkdir()
    for number, frame in enumerate(scenery(5)):
        Image.fromarray(frame).save(f"folder/{number}.png")
    Path("folder/3.png").write_text("no picture")
    write_video(Path("a.mp4"), scenery(20), **FINE)
    _, store = stores("folder", "a.mp4")
    assert list(store.collection.files.names) == ["a.mp4"] and store[0].frames == 20
    assert "3.png" in caplog.text


def test_a_pyav_without_the_encoder_is_refused_with_the_fix(write_video, monkeypatch):
    write_video(Path("a.mp4"))
    monkeypatch.setattr(av, "codecs_available", av.codecs_available - {"libx264"})
    with pytest.raises(samestep.InputError, match=r"needs the encoder libx264.*store=plain"):
        stores("a.mp4")


@pytest.fixture
def videos(write_video):
    for seed in range(8):
        write_video(Path(f"videos/{'ab'[seed % 2]}/{seed}.mp4"), scenery(24, seed), **FINE)
    return Path("videos")


@pytest.mark.slow
@pytest.mark.parametrize("target", ["video", "video.classify"])
def test_a_packed_run_resumes_exactly_and_predicts_from_plain_files(videos, target):
    assert_resumes_exactly(target, data=videos, store="packed", **TINY)
    (run,) = Path().glob("*/resumed")
    samestep.predict(run, [videos], out=(out := Path("out.npz" if target == "video" else "o.csv")))
    assert out.stat().st_size


@pytest.mark.slow
def test_a_run_that_waits_for_uncached_videos_points_to_packing(videos, monkeypatch, caplog):
    monkeypatch.setattr(reporter, "_STARVED_SECONDS", 0)
    monkeypatch.setattr(reporter, "NOTABLE_SHARE", 0)
    settings = TINY | {"data": videos, "steps": 4, "stop_after": 3}
    samestep.train(Pretrain, run="cached", **settings)
    monkeypatch.setattr(frame_store, "MAX_CACHED_BYTES", 0)
    samestep.train(Pretrain, run="packed", store="packed", **settings)
    assert "waits for data" not in caplog.text
    samestep.train(Pretrain, run="plain", **settings)
    assert caplog.text.count("% of the time. A new run with store=packed") == 1
