import csv
import json
import pickle
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from av.video.reformatter import VideoReformatter

import samestep
from samestep.recipes.common.media import video as module
from samestep.recipes.common.media.video import Video, probe

X264 = {"g": "12", "x264-params": "bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"g": "12", "x264-params": "bframes=3:b-adapt=0:scenecut=0:open-gop=1"}
X265 = {"x265-params": "keyint=12:log-level=none:pools=none:frame-threads=1"}
FORMS = {
    "h264.mp4": ("libx264", X264),
    "open-gop.mp4": ("libx264", OPEN_GOP),
    "h264.mkv": ("libx264", X264),
    "h264.ts": ("libx264", X264),
    "h264.avi": ("libx264", X264),
    "h264.flv": ("libx264", X264),
    "raw.h264": ("libx264", X264),
    "hevc.mp4": ("libx265", X265),
    "vp9.webm": ("libvpx-vp9", {"g": "12", "cpu-used": "8"}),
    "xvid.avi": ("mpeg4", {"g": "12", "bf": "2"}),
    "mpeg2.mpg": ("mpeg2video", {"g": "12", "bf": "2"}),
    "windows.wmv": ("wmv2", {"g": "12"}),
}


def full_decode(path, width=None, height=None):
    with av.open(str(path)) as container:
        scaler = VideoReformatter()
        frames = container.decode(video=0)
        return np.stack([scaler.reformat(f, width, height, "rgb24").to_ndarray() for f in frames])


@pytest.fixture
def decoded_frames(monkeypatch):
    """The stamps of the frames that the seeking decoder produces."""
    seen, decode = [], module._decode_needed

    def spy(*arguments):
        for frame in decode(*arguments):
            seen.append(frame.pts)
            yield frame

    monkeypatch.setattr(module, "_decode_needed", spy)
    return seen


@pytest.mark.slow
def test_every_odd_file_decodes_as_its_table_says(real_data):
    folder = real_data / "odd/video"
    with open(folder / "expected.csv") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 17
    for row in rows:
        path, expected = folder / row["file"], [int(row[k]) for k in ("frames", "width", "height")]
        if expected[0] == 0:
            with pytest.raises(samestep.InputError, match=f"{path.name} has no pictures.*sound"):
                probe(path)
            continue
        video = probe(path)
        assert [video.frames, video.width, video.height] == expected, path.name
        assert video.read([0]).shape == (1, video.height, video.width, 3)

        truth = np.rot90(full_decode(path, 32, 32), int(row["rotation_ccw"]) // 90, (1, 2))
        truth = truth[:, :, ::-1] if "reflect" in path.name else truth
        some = [video.frames - 1, 1, video.frames // 2, 1]
        assert np.array_equal(video.read(some, (32, 32)), truth[some]), path.name


@pytest.mark.parametrize("name", FORMS)
def test_chosen_frames_equal_those_of_a_full_decode(name, tmp_path, write_video):
    codec, options = FORMS[name]
    path = write_video(tmp_path / name, 50, codec, options=options)
    video, truth = probe(path), full_decode(path)
    assert (video.frames, video.width, video.height) == (50, 64, 48)
    assert video.fps == pytest.approx(25, rel=0.03)
    packed, facts = video.pack()
    restored = Video.unpack(path, packed, json.loads(json.dumps(facts)))
    generator = np.random.default_rng(0)
    choices = [generator.integers(0, 50, size) for size in (1, 1, 2, 3, 5, 9)]
    for indices in [*choices, np.arange(50), np.arange(10, 30), [49]]:
        assert np.array_equal(video.read(indices), truth[indices]), indices
        assert np.array_equal(restored.read(indices), truth[indices]), indices


def test_only_frames_that_a_window_depends_on_are_decoded(tmp_path, write_video, decoded_frames):
    video = probe(write_video(tmp_path / "a.mp4", 120, "libx264", options=X264))
    video.read([10, 106])
    # Two runs of 11 frames from their keyframes, less the B-frames that nothing refers to.
    assert 2 <= len(decoded_frames) <= 16


def test_stamps_that_do_not_match_the_file_fall_back_to_counting(tmp_path, write_video):
    path = write_video(tmp_path / "a.mp4", 40, "libx264", options=X264)
    video = probe(path)
    video._stamps[20:] += 1
    assert np.array_equal(video.read([5, 30, 39]), full_decode(path)[[5, 30, 39]])


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_the_display_matrix_is_honoured(degrees, mirrored, tmp_path, write_video):
    def tag(stream):
        stream.set_display_rotation(degrees, hflip=mirrored)

    path = write_video(tmp_path / "a.mp4", 2, configure=tag)
    truth = np.rot90(full_decode(path), degrees // 90, (1, 2))
    video = probe(path)
    assert np.array_equal(video.read([0, 1]), truth[:, :, ::-1] if mirrored else truth)
    assert video.read([0], size=(20, 10)).shape == (1, 10, 20, 3)


def test_wide_pixels_become_square(tmp_path, write_video):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    video = probe(write_video(tmp_path / "a.mp4", 2, configure=widen))
    assert video.read([0]).shape == (1, 48, 128, 3)


@pytest.mark.parametrize("name", ["clip", "clip.dat", "clip.txt", "a: 100%d é.AVI", "pipe:0"])
def test_a_video_is_read_whatever_its_name(name, tmp_path, write_video):
    shutil.copy(write_video(tmp_path / "a.mp4", 5), tmp_path / name)
    video = pickle.loads(pickle.dumps(probe(Path(name))))
    assert np.array_equal(video.read(range(5)), full_decode(tmp_path / "a.mp4"))
    assert video.times == pytest.approx([0, 0.04, 0.08, 0.12, 0.16])


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("empty.mp4", b"", "is empty"),
        ("page.mp4", b"<html>Not found</html>", "damaged or is not a video"),
        ("notes.txt", b"Filmed on a Tuesday.\n" * 200, "has no pictures"),
        ("absent.mp4", None, "cannot be opened"),
    ],
)
def test_what_is_no_video_is_refused_by_name_and_cause(name, content, cause, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(samestep.InputError, match=f"{name}.*{cause}"):
        probe(tmp_path / name)


def test_sizes_over_the_limits_are_refused(tmp_path, write_video, monkeypatch):
    (tmp_path / "huge.y4m").write_bytes(b"YUV4MPEG2 W10000 H10000 F25:1 C420\nFRAME\n")
    with pytest.raises(samestep.InputError, match=r"huge\.y4m is 10000×10000, over the limit"):
        probe(tmp_path / "huge.y4m")
    monkeypatch.setattr(module, "MAX_FRAMES", 10)
    with pytest.raises(samestep.InputError, match="over 10 frames"):
        probe(write_video(tmp_path / "long.mp4", 20))


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "xvid.avi"])
def test_a_damaged_file_is_read_repeatably_or_refused(name, tmp_path, write_video):
    codec, options = FORMS[name]
    sound = write_video(tmp_path / name, 30, codec, options=options).read_bytes()
    generator, refused = np.random.default_rng(0), 0
    for attempt in range(60):
        data = np.frombuffer(sound, np.uint8).copy()
        if attempt % 3 == 0:
            data = data[: int(len(data) * generator.random() ** 3)]
        else:
            data[generator.integers(len(data), size=attempt)] = generator.integers(
                256, size=attempt
            )
        path = tmp_path / f"{attempt}-{name}"
        path.write_bytes(data.tobytes())
        try:
            video = probe(path)
            indices = [0, video.frames // 2, video.frames - 1]
            assert np.array_equal(video.read(indices, (16, 16)), video.read(indices, (16, 16)))
        except samestep.InputError as error:
            assert path.name in str(error)
            refused += 1
    assert 0 < refused < 60


def with_matrix(number):
    return lambda stream: setattr(stream.codec_context, "colorspace", number)


def test_a_reserved_colour_matrix_is_read_as_bt601(tmp_path, write_video):
    path = write_video(tmp_path / "usual.webm", 2, "libvpx-vp9", configure=with_matrix(5))
    # In VP9, three bits after a keyframe's sync code give the matrix: 1 is BT.601, 6 is reserved.
    data = bytearray(path.read_bytes())
    data[data.index(b"\x49\x83\x42") + 3] ^= (1 ^ 6) << 5
    (tmp_path / "reserved.webm").write_bytes(data)
    usual, reserved = probe(path), probe(tmp_path / "reserved.webm")
    with av.open(str(reserved.path)) as container:
        assert next(container.decode(video=0)).colorspace == 3
    assert np.array_equal(reserved.read([0, 1]), usual.read([0, 1]))


@pytest.mark.parametrize(("number", "name"), [(8, "YCgCo"), (10, "BT.2020"), (14, "ICtCp")])
def test_a_colour_matrix_that_cannot_be_converted_is_named(tmp_path, write_video, number, name):
    path = write_video(tmp_path / "a.mp4", 2, "libx264", configure=with_matrix(number))
    with pytest.raises(samestep.InputError, match=rf"a\.mp4 has the colour matrix .*{name}.*BT"):
        probe(path).read([0])
