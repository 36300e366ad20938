"""From videos and a table to a data folder, and from a video and a sentence to drawn boxes."""

import contextlib
import json
import random
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import samestep
from samestep import InputError
from samestep.recipes.common.media.video import probe
from samestep.recipes.grounding import extraction
from samestep.recipes.grounding.corpus import DataFolder
from samestep.recipes.grounding.extraction import Extractor, choose_frames
from samestep.recipes.grounding.outputs import COLOURS
from samestep.recipes.grounding.preparation import prepare_videos, read_plans
from samestep.recipes.grounding.queries import parse_sentence
from samestep.recipes.grounding.settings import Extraction

SENTENCE = "[ARG0: A square] [V: slides] past [ARG1: a bar]."
TABLE = f"""video,sentence,role,frame,x1,y1,x2,y2
a.mp4,{SENTENCE},ARG0,7,14,8,46,40
a.mp4,{SENTENCE},ARG1,15,0,56,96,64
b.mp4,{SENTENCE},arg0,0,0,8,32,40
c.mp4,{SENTENCE},ARG0,19,38,8,70,40
c.mp4,[ARG0: it] [V: stops],,,,,,
"""


@pytest.fixture
def table(tmp_path):
    """Three videos of 20 frames, in which a white square moves right by two pixels a frame."""
    for name in "abc":
        with av.open(tmp_path / f"{name}.mp4", "w") as container:
            stream = container.add_stream("mpeg4", rate=10, width=96, height=64, bit_rate=10**6)
            for i in range(20):
                picture = np.zeros((64, 96, 3), np.uint8)
                picture[8:40, 2 * i : 2 * i + 32] = 255
                container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
            container.mux(stream.encode())
    (tmp_path / "boxes.csv").write_text(TABLE)
    return tmp_path / "boxes.csv"


@pytest.fixture
def frames_seen(monkeypatch):
    """Replaces the two pretrained models by ones that find what is white, and counts their use."""
    seen = []

    class Detector(torch.nn.Module):
        def forward(self, pixel_values):
            seen.append(None)
            white = (pixel_values[0, 0] > 0).nonzero().flip(1)
            size = torch.tensor(pixel_values.shape[:1:-1])
            low, high = white.amin(0) / size, (white.amax(0) + 1) / size
            boxes = torch.stack([torch.full((4,), 0.1), torch.cat([(low + high) / 2, high - low])])
            logits = torch.tensor([[1.0, 9.0], [1.0, 0.0]])
            return type("Output", (), {"logits": logits[None], "pred_boxes": boxes[None]})

    class Backbone(torch.nn.Module):
        pretrained_cfg = {"mean": (0, 0, 0), "std": (1, 1, 1)}
        forward_features = torch.nn.AvgPool2d(32)

    monkeypatch.setattr(extraction, "_load_detector", lambda settings: Detector())
    monkeypatch.setattr(extraction, "_load_backbone", lambda name: Backbone())
    return seen


def prepare(table, **options):
    small = {"frames": 2, "proposals": 2, "image_size": 128, "detector": "white", "out": "data"}
    prepare_videos(table, **small | options)
    return DataFolder(Path("data"))


def test_a_sentence_gives_tokens_roles_and_lemmas():
    parsed = parse_sentence("Then [arg0: Two men], [V=Ride: are riding] [ARGM-LOC: by a café].", "")
    assert parsed["tokens"] == ["then", "two", "men", "are", "riding", "by", "a", "café"]
    assert [(role["role"], role["tokens"], role["lemma"]) for role in parsed["roles"]] == [
        ("ARG0", [1, 2], "men"),
        ("V", [3, 4], "ride"),
        ("ARGM-LOC", [5, 6, 7], "café"),
    ]


@pytest.mark.parametrize("text", ["a man", "[ARG0 a man] [V: runs]", "[V: runs] [ARG0: a", "[V: ]"])
def test_a_badly_marked_sentence_is_refused_with_an_example(text):
    with pytest.raises(InputError, match=r"here: .*Write '\[ARG0: a man\]"):
        parse_sentence(text, "here")


def test_annotated_frames_replace_the_nearest_middle_frames():
    assert choose_frames(0, 100, 10) == list(range(5, 100, 10))
    assert choose_frames(100, 140, 4, [113, 115, 139]) == [113, 115, 125, 139]
    assert choose_frames(0, 2, 4, [1]) == [0, 0, 1, 1]


def test_prepare_writes_clips_with_the_annotated_frames_and_reports_recall(
    table, frames_seen, capsys
):
    folder = prepare(table)
    query, clip = folder.query(0), folder.clip(0)
    assert (query.id, query.tokens[0], len(folder)) == ("a.mp4#1", "a", 4)
    assert [[a.frame for a in role.boxes] for role in query.roles] == [[0], [], [1]]
    assert clip.times.tolist() == pytest.approx([0.7, 1.5]) and clip.size.tolist() == [96, 64]
    np.testing.assert_allclose(clip.boxes[:, 0], [[14, 8, 46, 40], [30, 8, 62, 40]], atol=1)
    assert clip.features[1, 0].min() > 0.5 > 0.1 > clip.features[1, 1].max()
    np.testing.assert_allclose(clip.scene, 1 / 6, atol=0.02)
    assert "recall at IoU 0.5: 0.750 of 4 boxes (ARG0 1.000, ARG1 0.000)" in capsys.readouterr().out
    splits = {(folder.clip_names[i], folder.splits[i]) for i in range(4)}
    assert sorted(split for _, split in splits) == ["train", "train", "val"]


def test_prepare_repeats_only_what_is_missing_damaged_or_changed(table, frames_seen):
    prepare(table)
    frames_seen.clear()
    prepare(table)
    assert len(frames_seen) == 0
    Path("data/clips/a.mp4.npz").unlink()
    Path("data/clips/b.mp4.npz").write_bytes(b"PK")
    prepare(table)
    assert len(frames_seen) == 4
    table.write_text(TABLE.replace(",19,", ",18,"))
    assert prepare(table).clip(2).times[1] == pytest.approx(1.8)
    assert len(frames_seen) == 6
    assert prepare(table, proposals=1).shape[1] == 1


def test_times_and_parts_of_a_video_as_a_european_spreadsheet_saves_them(table, frames_seen):
    header = "Boxes\r\nVideo;Split;Start;End;Sentence;Role;Time;X1;Y1;X2;Y2\r\n"
    rows = f"A.MP4;Training;1;;{SENTENCE};ARG0;1,12;22,5;8;54;40\r\n"
    rows += f".\\a.mp4;validation;;0,1;{SENTENCE};ARG0;0;0;8;32;40\r\n"
    table.write_bytes((header + rows).encode("utf-16"))
    folder = prepare(table)
    assert list(folder.clip_names) == ["a.mp4@10-19", "a.mp4@0-0"]
    assert folder.splits.tolist() == ["train", "val"]
    assert folder.clip(0).times.tolist() == pytest.approx([1.1, 1.7])
    assert folder.query(0).roles[0].boxes[0].box == (22.5, 8, 54, 40)
    assert [a.frame for a in folder.query(1).roles[0].boxes] == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("b.mp4", "z.mp4", "line 4, column video: there is no video 'z.mp4'"),
        ("b.mp4", "boxes.csv", "line 4, column video: "),
        ("arg0", "ARG2", "line 4, column role: 'ARG2'"),
        (",19,", ",20,", "line 5, column frame: 20 is not in the clip, which has frames 0 to 19"),
        (",19,", ",,", "line 5: a box needs either a frame"),
        ("38,8,70,40", "38,8,32,32", "line 5, columns x1, y1, x2, y2"),
        ("38,8,70,40", "0.4,0.1,0.7,0.6", "line 5, columns x1, y1, x2, y2: .* in pixels"),
        ("38,8,70,40", "380,80,700,400", "line 5, columns x1, y1, x2, y2: .* frame of 96×64"),
        ("[V: stops]", "[stops]", "line 6, column sentence"),
        ("b.mp4", "a.mp4", "a.mp4 has boxes on 3 frames.*Raise --frames"),
        ("sentence", "caption", "no column 'sentence'"),
    ],
)
def test_a_wrong_table_is_refused_before_any_slow_work(table, frames_seen, old, new, message):
    table.write_text(TABLE.replace(old, new))
    with pytest.raises(InputError, match=message):
        prepare(table)
    assert not frames_seen


def test_a_damaged_table_gives_a_clear_error_or_plans(table):
    rng, read = random.Random(0), 0
    for _ in range(150):
        at = rng.randrange(len(TABLE))
        insert = rng.choice(["", "-", "[", ":", ",", '"', "\n", "1e999", "inf", "nan", "."])
        table.write_text(TABLE[:at] + insert + TABLE[at + rng.choice([0, 1, 9999]) :])
        with contextlib.suppress(InputError):
            read += bool(read_plans(table))
    assert 0 < read < 150


@pytest.mark.slow
def test_predict_boxes_a_sentence_in_raw_videos_and_draws_it(table, frames_seen, caplog):
    prepare(table)
    settings = {"preset": "demo", "steps": 40, "workers": 0, "evaluate": {"every": None}}
    run = samestep.train("grounding", data="data", **settings).run
    with pytest.raises(InputError, match="add sentence="):
        samestep.predict(run, ["a.mp4"], out="found.jsonl")

    Path("broken.mp4").write_bytes(b"no video")
    with pytest.raises(InputError, match=r"broken\.mp4"):
        samestep.predict(run, ["broken.mp4", "b.mp4"], out="found.jsonl", sentence=SENTENCE)
    (found,) = map(json.loads, Path("found.jsonl").read_text().splitlines())
    square, verb, _ = found["roles"]
    assert (found["clip"], square["words"], verb["boxes"]) == ("b.mp4", "a square", [])
    assert [hit["time"] for hit in square["boxes"]] == [0.5, 1.5]
    np.testing.assert_allclose(square["boxes"][0]["box"], [10, 8, 42, 40], atol=1)

    # The first tile is 400 pixels wide, under a line of text. The box's left edge is at 10 of 96.
    sheet = np.array(Image.open("found-frames/b.mp4.png"))
    assert "Drew the boxes in found-frames." in caplog.text
    assert sheet[22 + 100, 2 + 100].min() > 240
    assert f"#{sheet[22 + 100, 2 + 43].tobytes().hex()}" in COLOURS


@pytest.mark.slow
def test_the_real_models_give_the_boxes_and_features_of_their_own_libraries(table):
    import timm
    import transformers

    try:
        extractor = Extractor(Extraction(proposals=3, image_size=128), torch.device("cpu"))
    except InputError as error:
        if "Connect" in str(error) or "Offline" in str(error) or "LocalEntryNotFound" in str(error):
            pytest.skip(str(error))
        raise
    video = probe(table.with_name("a.mp4"))
    clip = extractor(video, [10])
    assert clip.shape == (1, 3, 2048, 2048)

    picture = Image.fromarray(video.read([10], (192, 128))[0])
    processor = transformers.AutoImageProcessor.from_pretrained("facebook/detr-resnet-50")
    with torch.no_grad():
        output = extractor.detector(**processor(picture, do_resize=False, return_tensors="pt"))
        (found,) = processor.post_process_object_detection(output, 0, target_sizes=[(64, 96)])
        boxes = found["boxes"][found["scores"].topk(3).indices].numpy().clip(0, [96, 64, 96, 64])
        np.testing.assert_allclose(clip.boxes[0], boxes, atol=0.01)

        resnet = timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=0).eval()
        colours = timm.data.resolve_model_data_config(resnet)
        image = (np.array(picture) / 255 - colours["mean"]) / colours["std"]
        scene = resnet(torch.tensor(image, dtype=torch.float32).permute(2, 0, 1)[None])
        np.testing.assert_allclose(clip.scene, scene, atol=1e-3)


@pytest.mark.slow
def test_a_backbone_without_a_feature_map_and_a_wrong_detector_are_refused(tmp_path):
    with pytest.raises(InputError, match="no feature map of stride 32"):
        extraction._load_backbone("vit_tiny_patch16_224")
    (tmp_path / "config.json").write_text('{"model_type": "resnet"}')
    with pytest.raises(InputError, match="it is a resnet model"):
        extraction._load_detector(Extraction(detector=str(tmp_path)))


def test_the_videos_columns_and_tables_that_are_not_read_are_named(table, caplog):
    read_plans(table)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    lines = TABLE.splitlines()[:4]
    table.write_text("\n".join([f"{lines[0]},subset", *(f"{line},test" for line in lines[1:])]))
    table.with_name("val.csv").touch()
    read_plans(table)
    assert "not used: 'subset'. If one of them holds the splits" in caplog.text
    assert f"Skipped 1 videos that no row of {table} names: {table.parent}/c.mp4." in caplog.text
    assert ": val.csv. To prepare several splits" in caplog.text


@pytest.mark.slow
def test_a_detector_that_is_stored_in_half_precision_is_used(table, monkeypatch):
    import transformers

    resnet = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_features=["stage4"]
    )
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "d_model": 32, "num_queries": 4}
    detector = transformers.DetrForObjectDetection(
        transformers.DetrConfig(backbone_config=resnet, **sizes)
    )
    detector.bfloat16().save_pretrained("half")
    detector.float().save_pretrained("full")
    monkeypatch.setattr(extraction, "load_pretrained", lambda *names, **options: None)
    half, full = (
        Extractor(
            Extraction(detector=name, backbone="test_resnet", proposals=2, image_size=64),
            torch.device("cpu"),
        )(probe(table.with_name("a.mp4")), [0])
        for name in ("half", "full")
    )
    np.testing.assert_array_equal(half.boxes, full.boxes)
