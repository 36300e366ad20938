"""The original's options, and its way of reading a video."""

import av
import numpy as np
import pytest
import torch
from torch.nn import functional as F

import samestep
from samestep import InputError
from samestep.recipes.video import Classify, Pretrain, augment, datasets, objective


def clips_as_the_original(path, frames, size, count):
    with av.open(str(path)) as file:
        video = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
    side = min(video.shape[1:3])
    top, left = ((length - side) // 2 for length in video.shape[1:3])
    square = torch.from_numpy(video[:, top : top + side, left : left + side]).permute(3, 0, 1, 2)
    scaled = F.interpolate(square / 255, (size, size), mode="bilinear", align_corners=False)
    mean, std = (torch.tensor(each).view(3, 1, 1, 1) for each in (augment.MEAN, augment.STD))
    starts = np.linspace(0, len(video) - frames, count).round().astype(int)
    return torch.stack([((scaled - mean) / std)[:, start : start + frames] for start in starts])


def test_an_imported_classifier_reads_videos_of_any_size_as_the_original(
    write_video, numbered_frames, tmp_path
):
    torch.manual_seed(0)
    config = Classify.Config(data=".", backbone="r2plus1d", classes=["b", "a"])
    torch.save(Classify(config).original_checkpoint({}), "best.pth.tar")
    words = ["classes=b,a", "frames=4", "image_size=16", "clips=2", "workers=0"]
    run = samestep.import_run("video.classify", "best.pth.tar", *words, out="run")
    files = [
        write_video(tmp_path / "data" / name / "0.mp4", numbered_frames(9, *size))
        for name, size in (("a", (92, 48)), ("b", (40, 60)))
    ]
    task = samestep.load(run)
    with torch.no_grad():
        clips = [clips_as_the_original(file, 4, 16, 2) for file in files]
        expected = torch.stack([task.head(task.backbone.features(c)).mean(0) for c in clips])
    torch.testing.assert_close(samestep.predict(run, files)["logits"], expected)
    loss = F.cross_entropy(expected, torch.tensor([1, 0])).item()
    assert samestep.evaluate(run, data="data")["loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(InputError, match=r"Import it as video\.classify"):
        samestep.import_run("video", "best.pth.tar", out="other")


@pytest.mark.parametrize(
    ("arch", "count", "clip"),
    [
        ("s3dg", 101, (64, 224, 25, 10)),
        ("resnet18", 51, (16, 112, None, 3)),
        ("s3dg", 7, (16, 224, None, 10)),
    ],
)
def test_a_classifier_gets_the_clips_of_its_published_benchmark(arch, count, clip):
    checkpoint = {"arch": arch, "model": {"fc.weight": torch.zeros(count, 1)}}
    config = samestep.config("video.classify", **Classify.original_settings(checkpoint))
    assert (config.frames, config.image_size, config.fps, config.clips) == clip


def test_mlp_heads_a_shortened_queue_and_bottlenecks_have_the_originals_names():
    with torch.device("meta"):
        config = Pretrain.Config(data=".", backbone="resnet50", head="mlp", queue_size=96)
        checkpoint = Pretrain(config).original_checkpoint({})
    shapes = {
        "encoder_k.fc2.2.weight": (2048, 2048),
        "encoder_q.fc1.4.weight": (128, 2048),
        "encoder_q.encoder.layer4.2.conv3.weight": (2048, 512, 1, 1, 1),
        "encoder_q.encoder.fc.weight": (1, 2048),
        "queue": (128, 96),
    }
    assert {key: checkpoint["model"][key].shape for key in shapes} == shapes
    found = Pretrain.original_settings(checkpoint)
    assert [found[key] for key in ("backbone", "head", "queue_size")] == ["resnet50", "mlp", 96]
    with pytest.raises(InputError, match="has no backbone=tiny"):
        Pretrain(config.replace(backbone="tiny")).original_checkpoint({})


def test_without_its_weight_the_appearance_loss_is_logged_and_not_learnt():
    task = Pretrain(
        Pretrain.Config(data=".", backbone="tiny", appearance_weight=0, motion_weight=2)
    )
    vectors = {name: task.heads(torch.randn(4, 128)) for name in ("query", "same", "other")}
    terms = task.loss(vectors, {})
    terms["loss"].backward()
    assert terms["loss"] == 2 * terms["motion_loss"] and terms["appearance_loss"] > 1
    assert not task.heads.appearance[0].weight.grad.any() and task.heads.motion[0].weight.grad.any()


def test_validation_has_the_originals_accuracies_from_the_key_encoder(
    write_video, tmp_path, monkeypatch
):
    monkeypatch.setattr(datasets, "MIN_TRIPLES", 24)
    for number, frames in enumerate(
        np.random.default_rng(0).integers(0, 255, (3, 12, 16, 16, 3), np.uint8)
    ):
        write_video(tmp_path / "data/val" / f"{number}.mp4", frames)
    torch.manual_seed(0)
    sizes = {"frames": 4, "image_size": 16, "queue_size": 12, "clips": 1}
    task = Pretrain(Pretrain.Config(data=tmp_path / "data", backbone="tiny", **sizes)).eval()
    torch.nn.init.normal_(task.key_heads.motion[0].weight)
    for head in (task.heads, task.key_heads):
        torch.nn.init.zeros_(head.appearance[0].bias)
    samples = task.dataset("val")
    batch = task.collate([samples[index] for index in range(3, len(samples))])
    numbers = batch["number"]
    with torch.no_grad():
        clips = task._triples(
            torch.stack(batch["frames"]), batch["aspect"], numbers % 2, samestep.Rng(numbers)
        )
        vectors = task(clips | {"shuffle": torch.rand(24, 2)})
        task.queue.keys.copy_(
            F.normalize(vectors["same"][:12, 0] + 0.01 * torch.randn(12, 128), dim=1)
        )
        scores = task.score(task.predict(batch))
    query, same, other = (vectors[name] for name in ("query", "same", "other"))
    for name, key in (("", same), ("_other_speed", other)):
        logits = torch.cat([(query * key)[:, :1].sum(2), query[:, 0] @ task.queue.keys.T], 1)
        for k in (1, 5):
            hits = (logits.topk(k).indices == 0).any(1).double().mean()
            assert scores[f"appearance{name}_top{k}"] == hits
    assert 0 < scores["appearance_top1"] < scores["appearance_top5"]
    motion = [(query * key)[:, objective.MOTION].sum(1) for key in (same, other)]
    assert (
        scores["motion_accuracy"]
        == (motion[0] > motion[1]).double().mean()
        != scores["speed_accuracy"]
    )


@pytest.mark.parametrize(("backbone", "times"), [("resnet18", 1), ("tiny", 0)])
def test_scoring_a_large_encoder_on_a_cpu_says_once_that_it_is_slow(
    write_video, tmp_path, caplog, backbone, times
):
    write_video(tmp_path / "data/val/0.mp4", np.zeros((12, 16, 16, 3), np.uint8))
    sizes = {"frames": 4, "image_size": 16, "queue_size": 12, "clips": 1}
    task = Pretrain(Pretrain.Config(data=tmp_path / "data", backbone=backbone, **sizes)).eval()
    samples = task.dataset("val")
    with torch.no_grad(), caplog.at_level("INFO", "samestep"):
        for index in range(2):
            task.predict(task.collate([samples[index]]))
    assert caplog.text.count("1,000 triples") == times
