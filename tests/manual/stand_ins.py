"""Small generated files under the names that the manual's commands use."""

import shutil
from pathlib import Path

import numpy as np
from manual.pages import ROOT
from PIL import Image

import samestep
from samestep.recipes.audio import demo as audio
from samestep.recipes.hand import demo as hand
from samestep.recipes.mri import demo as mri
from samestep.recipes.video import demo as video

SENTENCE = "[ARG0: a man] [V: rides] [ARG1: a bike]"


def recordings(folder):
    import soundfile

    rng = np.random.default_rng(0)
    for call in ("rise", "fall"):
        (folder / call).mkdir(parents=True)
        for number in range(20):
            sound = audio._record(audio._call(call, rng), rng)
            soundfile.write(folder / call / f"{number}.wav", sound, 16_000)


def nights(folder):
    import soundfile

    folder.mkdir()
    for number in range(3):
        soundfile.write(folder / f"{number}.wav", np.sin(np.arange(48000) * (1 + number)), 16_000)
    rows = "".join(f"{n}.wav,0.5,1,owl\n{n}.wav,2,2.5,fox\n" for n in range(3))
    (folder / "events.csv").write_text("path,start,end,label\n" + rows)


def study(folder):
    mri.write_scans(folder / "scans", subjects=30)
    (folder / "scans" / "participants.tsv").unlink()
    rows = [
        f"{path.relative_to(folder).as_posix()},{number:03},{'FM'[number % 2]},{30 + number}.5,"
        f"{'ABC'[number % 3]}\n"
        for number, path in enumerate(sorted(folder.rglob("*.nii.gz")))
    ]
    (folder / "labels.csv").write_text("file,subject,sex,age,site\n" + "".join(rows))


def one_video(path, motion="drifting"):
    rng = np.random.default_rng(list(path.name.encode()))
    video._encode(path, video._draw(motion, rng))


def videos(folder):
    for motion in ("creeping", "rushing"):
        (folder / motion).mkdir(parents=True)
        for number in range(5):
            one_video(folder / motion / f"{motion}-{number}.mp4", motion)


def freihand(folder):
    """The two downloads, side by side."""
    hand.write_hands(folder, training=24, evaluation=4)
    (labels := folder.with_name(f"{folder.name}_eval")).mkdir()
    for name in ("evaluation_xyz.json", "evaluation_verts.json"):
        shutil.move(folder / name, labels)


def photos(folder):
    folder.mkdir()
    Image.new("RGB", (128, 128), "tan").save(folder / "wave.jpg")


def boxes(table):
    rows = ["video,sentence,role,time,x1,y1,x2,y2\n"]
    for name in ("park", "yard", "road", "lane", "pier"):
        one_video(table.with_name(f"{name}.mp4"))
        rows += [f"{name}.mp4,{SENTENCE},ARG{role},0.5,{8 * role},4,40,60\n" for role in (0, 1)]
    table.write_text("".join(rows))


def examples(folder):
    shutil.copytree(ROOT / "examples", folder, ignore=shutil.ignore_patterns("__pycache__"))


def runs(folder):
    samestep.sweep(f"{ROOT}/examples/digits.py:Digits", {"seed": [0, 1]}, run=folder, steps=2)


DATA = {
    "recordings": recordings,
    "nights": nights,
    "study": study,
    "videos": videos,
    "query.mp4": one_video,
    "FreiHAND_pub_v2": freihand,
    "photos": photos,
    "boxes.csv": boxes,
    "new.mp4": one_video,
}


def provide(words):
    """Makes what `words` name and is not there yet. Returns the data among it."""
    if "runs" in words and not Path("runs").exists():
        runs(Path("runs"))
    named = {word.rpartition("=")[2].partition("/")[0] for word in words}
    if "examples" in named and not Path("examples").exists():
        examples(Path("examples"))
    made = [Path(name) for name in sorted(named & DATA.keys()) if not Path(name).exists()]
    for path in made:
        DATA[path.name](path)
    return made
