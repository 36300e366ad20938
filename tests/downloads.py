"""Public data sets in miniature, with the folders, file names and headers of their downloads.

Each function returns a `Download`: its media, its tables as rows, and the right reading of it.
"""

import csv
import io
import json
import wave
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import av
import numpy as np


@dataclass
class Download:
    recipe: str
    media: list[str]
    tables: dict[str, list[list]]
    classes: list[str]
    sizes: dict[str, int]
    """Of the splits that a classifier gets."""
    texts: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=dict)

    def write(self, root, save=None, content=True):
        """save(path, rows) writes a table. Without `content` the media are empty."""
        for name in [*self.media, *self.tables, *self.texts]:
            Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        for name in self.media:
            write = write_sound if self.recipe == "audio" else write_film
            write(Path(root, name)) if content else Path(root, name).touch()
        for name, rows in self.tables.items():
            (save or save_as_published)(Path(root, name), rows)
        for name, text in self.texts.items():
            Path(root, name).write_text(text, "utf-8")
        return Path(root)


def noise(path, shape):
    return np.random.default_rng(zlib.crc32(path.name.encode())).integers(0, 255, shape, np.uint8)


def write_sound(path, seconds=0.1):
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(noise(path, int(32_000 * seconds)).tobytes())


def write_film(path, frames=4):
    with av.open(str(path), "w", format="mp4") as file:
        stream = file.add_stream("mpeg4", 4, width=16, height=16)
        for frame in noise(path, (frames, 16, 16, 3)):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        file.mux(stream.encode())


def delimited(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


def save_as_published(path, rows):
    if path.suffix == ".tsv" or "answers" in path.name:  # These two never quote a cell.
        separator = "\t" if path.suffix == ".tsv" else ";"
        path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows), "utf-8")
    else:
        path.write_bytes(delimited(rows, ",").encode())


def esc50():
    classes = ["chirping_birds", "dog", "rain"]
    rows = [
        [f"{i % 5 + 1}-{100 + i}-A-{i % 3}.wav", i % 5 + 1, i % 3, classes[i % 3], False, i, "A"]
        for i in range(15)
    ]
    header = ["filename", "fold", "target", "category", "esc10", "src_file", "take"]
    media, tables = [f"audio/{row[0]}" for row in rows], {"meta/esc50.csv": [header, *rows]}
    texts = {"README.md": "# ESC-50", "requirements.txt": "numpy"}
    return Download("audio", media, tables, classes, {"train": 12, "val": 3}, texts)


def urbansound8k():
    classes = ["car_horn", "dog_bark", "siren"]
    rows = [
        [f"{i}-{i % 3}-0-0.wav", i, 58.5, 58.6, 1, i % 10 + 1, i % 3, classes[i % 3]]
        for i in range(20)
    ]
    header = ["slice_file_name", "fsID", "start", "end", "salience", "fold", "classID", "class"]
    media = [f"audio/fold{row[5]}/{row[0]}" for row in rows]
    tables = {"metadata/UrbanSound8K.csv": [header, *rows]}
    texts = {"FREESOUNDCREDITS.txt": "0 by somebody", "UrbanSound8K_README.txt": "UrbanSound8K"}
    return Download("audio", media, tables, classes, {"train": 18, "val": 2}, texts)


def speech_commands():
    classes = ["go", "no", "up"]

    def said_by(*speakers):
        return [f"{word}/{speaker:08x}_nohash_0.wav" for word in classes for speaker in speakers]

    media = [*said_by(*range(7)), "_background_noise_/pink_noise.wav"]
    tables = {
        "validation_list.txt": [[name] for name in said_by(4)],
        "testing_list.txt": [[name] for name in said_by(5, 6)],
    }
    texts = {"LICENSE": "CC BY 4.0", "_background_noise_/README.md": "# Noise"}
    return Download("audio", media, tables, classes, {"train": 12, "val": 3, "test": 6}, texts)


def fsd50k():
    labels = ["Bark,Dog,Animal", "Dog,Animal", "Guitar,Music", "Music"]
    rows = [[i, labels[i % 4], "/m/05tny_,/m/0bt9lr"] for i in range(60, 76)]
    dev = [[*row, "train" if i < 8 else "val"] for i, row in enumerate(rows[:11])]
    header = ["fname", "labels", "mids"]
    tables = {
        "FSD50K.ground_truth/dev.csv": [[*header, "split"], *dev],
        "FSD50K.ground_truth/eval.csv": [header, *rows[11:]],
        "FSD50K.ground_truth/vocabulary.csv": [[i, f"Class{i}", f"/m/{i}"] for i in range(200)],
        "FSD50K.metadata/collection/collection_dev.csv": [header, *rows[:11]],
        "FSD50K.metadata/collection/collection_eval.csv": [header, *rows[11:]],
    }
    media = [f"FSD50K.{'dev' if i < 71 else 'eval'}_audio/{i}.wav" for i in range(60, 76)]
    texts = {"FSD50K.metadata/dev_clips_info_FSD50K.json": '{"60": {"title": "A dog"}}'}
    return Download("audio", media, tables, labels, {"train": 8, "val": 3, "test": 5}, texts)


def common_voice():
    header = ["client_id", "path", "sentence_id", "sentence", "sentence_domain", "up_votes"]
    header += ["down_votes", "age", "gender", "accents", "variant", "locale", "segment"]
    genders = ["female_feminine", "male_masculine", ""]
    sentences = ["It rained, they say.", '"Stay here, he said.', 'She left."', '"No," I said.']
    rows = [
        [
            *(f"{i // 2:032x}", f"common_voice_en_{i}.mp3", f"{i:016x}", sentences[i % 4], ""),
            *(2, 0, "twenties", genders[i // 2 % 3], "", "", "en", ""),
        ]
        for i in range(26)
    ]
    parts = {"train": rows[:12], "dev": rows[12:18], "test": rows[18:24], "other": rows[24:]}
    tables = {f"{name}.tsv": [header, *part] for name, part in parts.items()}
    tables["validated.tsv"] = [header, *rows[:24]]
    tables["clip_durations.tsv"] = [["clip", "duration[ms]"], *([row[1], 100] for row in rows)]
    media, sizes = [f"clips/{row[1]}" for row in rows], {"train": 8, "val": 4, "test": 4}
    return Download("audio", media, tables, genders[:2], sizes, settings={"label": "gender"})


def _kinetics(split, count):
    classes = ["abseiling", "petting animal (not cat)"]
    rows = [[classes[i % 2], f"-{split[:2]}_A-b_{i:03}", i, i + 10, split] for i in range(count)]
    media = [f"{split}/{row[1]}_{row[2]:06}_{row[3]:06}.mp4" for row in rows]
    return classes, [["label", "youtube_id", "time_start", "time_end", "split"], *rows], media


def kinetics400():
    tables, media = {}, ["replacement/replacement_for_corrupted_k400/a_000001_000011.mp4"]
    for split, count in {"train": 7, "val": 4, "test": 3}.items():
        classes, (header, *rows), clips = _kinetics(split, count)
        tables[f"annotations/{split}.csv"] = [[*header, "is_cc"], *([*row, 0] for row in rows)]
        media += clips[:-1]  # Some videos have left YouTube.
    return Download("video", media, tables, classes, {"train": 6, "val": 3, "test": 2})


def kinetics600():
    """Its train.csv is incomplete, and its test.csv has no labels."""
    (classes, train, a), (_, val, b), (_, test, c) = map(
        _kinetics, ("train", "val", "test"), (6, 3, 2)
    )
    tables = {
        "annotations/train.csv": train[:3],
        "annotations/train.txt": train,
        "annotations/val.txt": val,
        "annotations/test.csv": [row[1:] for row in test],
        "annotations/kinetics600_holdout_test.csv": [row[1:] for row in _kinetics("held", 2)[1]],
    }
    return Download("video", a + b + c, tables, classes, {"train": 6, "val": 3})


def something_something():
    classes = [
        "Holding [something] next to [something]",
        "Lifting [something] up completely, then letting it drop down",
        "Lifting up one end of [something], then letting it drop down",
    ]
    plain = [name.replace("[", "").replace("]", "") for name in classes]
    entries = [
        {
            "id": str(i),
            "label": plain[i % 3].lower().replace("something", f"cup {i}"),
            "template": classes[i % 3],
            "placeholders": [f"cup {i}"],
        }
        for i in range(1, 13)
    ]
    texts = {
        "labels/train.json": json.dumps(entries[:9]),
        "labels/validation.json": json.dumps(entries[9:]),
        "labels/test.json": json.dumps([{"id": str(i)} for i in range(13, 17)]),
        "labels/labels.json": json.dumps({name: str(i) for i, name in enumerate(plain)}),
    }
    tables = {"labels/test-answers.csv": [[i, plain[i % 3]] for i in range(13, 17)]}
    media = [f"20bn-something-something-v2/{i}.webm" for i in range(1, 17)]
    sizes = {"train": 9, "val": 3, "test": 4}
    return Download("video", media, tables, classes, sizes, texts, {"label": "template"})


ALL = {
    make.__name__: make()
    for make in (
        *(esc50, urbansound8k, speech_commands, fsd50k, common_voice),
        *(kinetics400, kinetics600, something_something),
    )
}
