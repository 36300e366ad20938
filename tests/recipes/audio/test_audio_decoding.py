import csv
import random
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
from pytest import approx

from samestep import InputError
from samestep.recipes.audio import decoding
from samestep.recipes.audio.decoding import read_audio
from samestep.recipes.audio.joins import joined_parts

LOSSY = {"vorbis", "mp3", "aac", "opus"}


def tone(rate, seconds=0.5, hertz=440, level=0.4):
    return level * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def rms(samples):
    return np.sqrt(np.mean(np.square(samples, dtype=np.float64)))


def encode(path, sound, rate, codec, **options):
    """Write mono `sound` with FFmpeg."""
    with av.open(str(path), "w", **options) as file:
        stream = file.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "flt", "mono")
        frame.sample_rate = rate
        file.mux([*stream.encode(frame), *stream.encode(None)])
    return Path(path)


@pytest.fixture(scope="module")
def odd_files(real_data):
    folder = real_data / "odd" / "audio"
    with (folder / "expected.csv").open() as table:
        rows = {folder / row["file"]: row for row in csv.DictReader(table)}
    assert len(rows) == 20
    return rows


@pytest.mark.parametrize("decode", [decoding.decode_ffmpeg, decoding.decode_libsndfile])
def test_real_files_of_many_formats_decode_to_their_known_properties(odd_files, decode):
    prefix = "libsndfile_" if decode is decoding.decode_libsndfile else ""
    for path, row in odd_files.items():
        if not row[f"{prefix}rate"]:
            continue
        blocks, rates = zip(*decode(path), strict=True)
        samples = np.concatenate(blocks)
        slack = 2048 if row["codec"] in LOSSY else 0
        assert set(rates) == {int(row[f"{prefix}rate"])}, path
        assert samples.shape[1] == int(row["channels"]), path
        assert len(samples) == approx(int(row[f"{prefix}frames"]), abs=slack), path
        assert rms(samples) == approx(float(row["rms"]), abs=2e-3 if slack else 1e-4), path


def test_real_files_keep_their_duration_under_any_suffix(odd_files):
    for path, row in odd_files.items():
        sound = read_audio(path, 16_000)
        seconds = int(row["frames"]) / int(row["rate"])
        slack = 800 if row["codec"] in LOSSY else 1
        assert len(sound) == approx(seconds * 16_000, abs=slack), path
        if path.stat().st_size < 30_000:
            for name in ("sound", "sound.raw", "sound.MP3", "sound.txt"):
                again = read_audio(Path(shutil.copyfile(path, name)), 16_000)
                assert len(again) == approx(len(sound), abs=slack), (path, name)
                assert rms(again) == approx(rms(sound), rel=0.01), (path, name)


def test_16_bit_mono_at_the_target_rate_is_read_exactly():
    samples = np.random.default_rng(0).integers(-32768, 32768, 300_000).astype(np.int16)
    soundfile.write("noise.wav", samples, 16_000)
    assert np.array_equal(read_audio(Path("noise.wav"), 16_000), samples)


@pytest.mark.parametrize("rate", [8000, 11_025, 44_100, 96_000])
def test_channels_are_averaged_and_any_rate_is_resampled(rate):
    soundfile.write("two.flac", np.stack([tone(rate, 3), 0.5 * tone(rate, 3)], 1), rate)
    sound = read_audio(Path("two.flac"), 16_000) / 32768
    np.testing.assert_allclose(sound[200:-200], 0.75 * tone(16_000, 3)[200:-200], atol=2e-4)


def test_a_tone_above_the_new_nyquist_frequency_does_not_alias():
    soundfile.write("bat.wav", tone(48_000, hertz=13_000), 48_000)
    assert rms(read_audio(Path("bat.wav"), 16_000)[200:-200] / 32768) < 1e-4


def test_floats_beyond_full_scale_are_scaled_and_not_clipped():
    soundfile.write("loud.wav", tone(16_000, level=20_000), 16_000, subtype="FLOAT")
    sound = read_audio(Path("loud.wav"), 16_000) / 32768
    np.testing.assert_allclose(sound, tone(16_000, level=1), atol=1e-4)


def test_an_mp3_whose_bit_rate_changes_without_a_header_is_read_to_its_end():
    bare = {"format": "mp3", "options": {"write_xing": "0", "id3v2_version": "0"}}
    parts = []
    for bit_rate in (160_000, 8000):
        with av.open("part.mp3", "w", **bare) as file:
            stream = file.add_stream("mp3", rate=16_000, layout="mono", bit_rate=bit_rate)
            frame = av.AudioFrame.from_ndarray(np.float32([tone(16_000, 2)]), "flt", "mono")
            frame.sample_rate = 16_000
            file.mux([*stream.encode(frame), *stream.encode(None)])
        parts.append(Path("part.mp3").read_bytes())
    Path("both.mp3").write_bytes(b"".join(parts))
    assert len(read_audio(Path("both.mp3"), 16_000)) / 16_000 == approx(4, abs=0.3)


def test_a_stream_whose_rate_changes_keeps_its_duration_and_pitch():
    parts = [encode(f"{r}.aac", tone(r, 1), r, "aac").read_bytes() for r in (44_100, 22_050)]
    Path("both.aac").write_bytes(b"".join(parts))
    sound = read_audio(Path("both.aac"), 16_000)
    assert len(sound) / 16_000 == approx(2, abs=0.2)
    for part in (sound[4000:12_000], sound[-12_000:-4000]):
        assert np.abs(np.fft.rfft(part)).argmax() * 2 == 440


def test_a_file_name_that_looks_like_an_address_is_a_file_name():
    encode("plain.m4a", tone(16_000), 16_000, "aac").rename("pipe:0 é.m4a")
    assert rms(read_audio(Path("pipe:0 é.m4a"), 16_000) / 32768) == approx(0.28, abs=0.03)


def picture_only(path):
    with av.open(str(path), "w", format="matroska") as file:
        stream = file.add_stream("ffv1", width=16, height=16)
        file.mux([*stream.encode(av.VideoFrame(16, 16, "yuv420p")), *stream.encode(None)])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<html>Not found</html>"), "not recognised.*Invalid data"),
        (lambda path: soundfile.write(path, np.zeros(0), 8000), "no samples"),
        (lambda path: soundfile.write(path, [0, np.nan], 8000, subtype="FLOAT"), "NaN"),
        (lambda path: soundfile.write(path, np.zeros(9), 3), "sample rate of 3 Hz"),
        (picture_only, "no sound track"),
    ],
)
def test_an_unusable_file_is_refused_with_its_name_and_the_cause(write, cause):
    write(Path("bad.wav"))
    with pytest.raises(InputError, match=f"bad.wav.*{cause}"):
        read_audio(Path("bad.wav"), 16_000)


def test_a_recording_beyond_the_stated_length_is_refused():
    soundfile.write("long.wav", np.zeros(100 * 3600 * 4 + 1, np.int16), 100)
    with pytest.raises(InputError, match=r"long\.wav is longer than 4 hours"):
        read_audio(Path("long.wav"), 100)


@pytest.mark.parametrize(
    ("suffix", "codec"),
    [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3"), ("m4a", "aac"), ("ogg", "libopus")],
)
def test_a_damaged_file_gives_sound_or_a_clear_error(suffix, codec):
    whole = encode(f"whole.{suffix}", tone(8000, 0.2), 8000, codec).read_bytes()
    chance, path, refused = random.Random(0), Path(f"damaged.{suffix}"), 0
    for _ in range(60):
        damaged = bytearray(whole[: chance.choice([len(whole), chance.randrange(1, len(whole))])])
        for _ in range(chance.randrange(1, 6)):
            reach = min(len(damaged), chance.choice([64, len(damaged)]))
            damaged[chance.randrange(reach)] = chance.randrange(256)
        path.write_bytes(damaged)
        try:
            sound = read_audio(path, 16_000)
        except InputError as error:
            assert path.name in str(error)
            refused += 1
        else:
            assert sound.dtype == np.int16 and sound.ndim == 1 and len(sound)
    assert refused


def seconds_of_pitch(sound, hertz):
    """How long that pitch is the strongest, in steps of 0.05 s."""
    frames = sound[: len(sound) // 800 * 800].reshape(-1, 800)
    return 0.05 * (np.abs(np.fft.rfft(frames)).argmax(1) * 20 == hertz).sum()


@pytest.mark.parametrize(
    ("suffix", "codec", "rate"),
    [
        ("mp3", "mp3", 16_000),
        ("mp3", "mp3", 44_100),
        ("ogg", "libopus", 48_000),
        ("flac", "flac", 22_050),
        ("wav", "pcm_s16le", 8000),
    ],
)
def test_files_joined_end_to_end_are_read_to_the_end(suffix, codec, rate):
    first = encode(f"first.{suffix}", tone(16_000, 1), 16_000, codec)
    second = encode(f"second.{suffix}", tone(rate, 2, hertz=1500), rate, codec)
    (joined := Path("joined")).write_bytes(first.read_bytes() + second.read_bytes() * 2)
    sound = read_audio(joined)
    assert len(sound) / 16_000 == approx(5, abs=0.05)
    assert seconds_of_pitch(sound[:16_000], 440) == approx(1, abs=0.06)
    assert seconds_of_pitch(sound[16_000:], 1500) == approx(4, abs=0.11)
    assert [decoding.needs_joining(path) for path in (first, joined)] == [False, True]


def test_a_joined_file_with_a_damaged_part_is_refused():
    first = encode("first.flac", tone(16_000, 1), 16_000, "flac").read_bytes()
    Path("joined.flac").write_bytes(first + first[:20])
    with pytest.raises(InputError, match=r"joined\.flac cannot be decoded as audio after 1\.0 s"):
        read_audio(Path("joined.flac"))


def test_more_tags_and_a_second_stream_are_no_join(odd_files):
    plain = encode("plain.mp3", tone(16_000, 2), 16_000, "mp3").read_bytes()
    tag = b"ID3\3\0\0\0\0\0\x20" + bytes(32)
    Path("tagged.mp3").write_bytes(tag + plain)
    with av.open("two.ogg", "w") as file:
        streams = [file.add_stream("libopus", rate=16_000, layout="mono") for _ in range(2)]
        for stream in streams:
            frame = av.AudioFrame.from_ndarray(np.float32([tone(16_000)]), "flt", "mono")
            frame.sample_rate = 16_000
            file.mux([*stream.encode(frame), *stream.encode(None)])
    for path in (Path("tagged.mp3"), Path("two.ogg"), *odd_files):
        assert joined_parts(path) == [], path
