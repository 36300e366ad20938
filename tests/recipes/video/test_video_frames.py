"""Which frames a video gives: by time where its rate varies, and at one scale in a folder."""

import av
import numpy as np
import pytest
from PIL import Image

from samestep.data import Collection, Files, prepare
from samestep.recipes.video import frame_store
from samestep.recipes.video.frame_store import FrameStore, VideoCatalog, frame_reader, open_video

SIZE = (16, 16)


def write_clock(path, moments):
    """A frame at each of `moments`, in thirtieths of a second, as bright as twice its moment."""
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=30, width=16, height=16, options={"qp": "0"})
        for moment in moments:
            frame = av.VideoFrame.from_ndarray(np.full((16, 16, 3), 2 * moment, np.uint8), "rgb24")
            frame.pts = moment
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def brightness(reader):
    return reader.read(np.arange(reader.frames)).mean((1, 2, 3))


@pytest.fixture(params=["cached", "on demand", "predicted"])
def read(request, tmp_path, monkeypatch):
    """The brightness of each frame, by each of the ways in which frames are read."""

    def read(name, fps=None):
        if request.param == "predicted":
            return brightness(frame_reader(open_video(tmp_path / name), SIZE, fps))
        if request.param == "on demand":
            monkeypatch.setattr(frame_store, "MAX_CACHED_BYTES", 0)
        catalog = VideoCatalog(Collection(Files(tmp_path, [name])), fps)
        found = brightness(FrameStore(catalog, SIZE)[0])
        assert catalog.frames.tolist() == [len(found)]
        return found

    return read


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_varying_rate_is_converted_by_time(tmp_path, read, name):
    write_clock(tmp_path / name, [*range(30), *range(30, 120, 15), 119])
    showing = [moment if moment < 30 else moment // 15 * 15 for moment in range(0, 120, 5)]
    assert read(name, fps=6) / 2 == pytest.approx(showing, abs=1)


def test_a_varying_rate_is_named_if_it_is_kept(tmp_path, caplog):
    write_clock(tmp_path / "varying.mp4", [*range(10), 40, 70])
    write_clock(tmp_path / "one dropped.mp4", [*range(10), *range(11, 20)])
    files = Collection(Files(tmp_path, ["one dropped.mp4", "varying.mp4"]))
    VideoCatalog(files, 5).warn_of_varying_rates()
    assert not caplog.text
    VideoCatalog(files, None).warn_of_varying_rates()
    assert "motion is uneven: varying.mp4. fps=" in caplog.text


def test_frames_of_deep_grey_share_the_scale_of_their_bit_depth(tmp_path, read):
    (tmp_path / "frames").mkdir()
    for number, level in enumerate([255, 256, 4095, 1024]):
        Image.fromarray(np.full(SIZE, level, np.uint16)).save(tmp_path / f"frames/{number}.png")
    assert read("frames").tolist() == [16, 16, 255, 64]


def test_of_the_first_releases_cache_only_what_it_read_rightly_is_used(tmp_path):
    write_clock(tmp_path / "steady.mp4", range(12))
    write_clock(tmp_path / "varying.mp4", [*range(10), 40, 70])
    files, old = Files(tmp_path, ["steady.mp4", "varying.mp4"]), np.zeros((1, 16, 16, 3), np.uint8)
    settings = {"version": 1, "size": SIZE, "fps": 5}
    prepare(files, lambda path: (old, {"aspect": 1}), name="video", settings=settings)
    store = FrameStore(VideoCatalog(Collection(files), 5), SIZE)
    assert [store[index].frames for index in (0, 1)] == [1, 12]
