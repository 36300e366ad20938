"""Pre-training windows decoded and augmented in a second of one core's time.

The plain way decodes each whole video and augments both windows with torchvision, all in the
worker. The recipe's worker decodes and scales only the frames needed, and the batch is augmented
on the device. Both work at the published size, and no frame is cached. Without `--data`, videos are
generated in Kinetics's usual form: 300 frames of 340×256, in H.264 at x264's defaults.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import default_collate

import samestep
from benchmarks import internals
from benchmarks.figures import Section, Spread, ratio
from benchmarks.plan import Plan
from benchmarks.processes import apart
from samestep.data import Collection, find_files
from samestep.recipes.video import Pretrain


def decoding(folder: Path, plan: Plan) -> Section:
    """Video windows decoded and augmented in a second of one core's time."""
    data = plan.data if plan.recipes == ("video",) else None
    videos = plan.sized(4, 1)
    seconds = apart(folder / "decoding", _time_a_window, data, videos, plan.rounds)
    measures = (
        "Video windows per core, against whole videos augmented in the worker",
        "The same, with our augmentation on that core, not on a GPU",
    )
    whole, *ours = seconds.values()
    results = {name: ratio(whole, each) for name, each in zip(measures, ours, strict=True)}
    rates = [[name, Spread.of([1 / s for s in each]).show("")] for name, each in seconds.items()]
    return Section(results, [["", "Windows in a second of one core"], *rates], seconds)


def _time_a_window(
    scratch: Path, data: Path | None, videos: int, rounds: int
) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    if data is None:
        write_videos(data := scratch, videos)
    catalog = internals.VideoCatalog(Collection(find_files(data, "video")[:videos]), None)
    paths = list(catalog.collection.files)
    task = Pretrain(Pretrain.Config(data=data, backbone="tiny"))
    size = catalog.decoding_size(task.config.image_size)
    sampler = internals.WindowSampler.two_speeds(task.config)

    def worker(seed: int) -> dict:
        generator = np.random.RandomState(seed)
        sources = (catalog.open(index, size) for index in range(len(paths)))
        return default_collate([sampler.at_random(source, generator) for source in sources])

    seconds = []
    for seed in range(rounds + 1):
        plain, _ = _cpu_seconds(_plain_worker, paths, seed)
        reading, batch = _cpu_seconds(worker, seed)
        rng = samestep.Rng(torch.arange(len(paths)) + 1000 * seed)
        augmenting, _ = _cpu_seconds(task.augment, batch, rng)
        seconds.append([plain, reading, reading + augmenting])
    names = "Whole videos, augmented in the worker", "Our worker", "Our worker and augmentation"
    columns = np.transpose(seconds[1:]) / (2 * len(paths))  # The first round warms up.
    return dict(zip(names, columns.tolist(), strict=True))


def _cpu_seconds(function: Callable, *arguments: object) -> tuple[float, object]:
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


@cache
def _plain_augmentation() -> Callable:
    v2 = samestep.require("torchvision.transforms.v2", "bench")
    return v2.Compose(
        [
            v2.RandomResizedCrop(112, scale=(0.4, 1.0), antialias=False),
            v2.ToDtype(torch.float32, scale=True),
            v2.RandomGrayscale(0.2),
            v2.ColorJitter(0.4, 0.4, 0.4, 0.4),
            v2.RandomHorizontalFlip(),
            v2.Normalize(internals.MEAN, internals.STD),
        ]
    )


def _plain_worker(paths: Sequence[Path], seed: int) -> torch.Tensor:
    av = samestep.require("av", "bench")
    generator, samples = np.random.RandomState(seed), []
    for path in paths:
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            scaler = av.video.reformatter.VideoReformatter()
            frames = [
                scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()
                for frame in container.decode(video=0)
            ]
        for start in generator.randint(internals.last_start(len(frames), 32, 1) + 1, size=2):
            window = np.stack([frames[i] for i in internals.window(len(frames), 32, 1, start)])
            samples.append(_plain_augmentation()(torch.from_numpy(window).permute(0, 3, 1, 2)))
    return torch.stack(samples)


def write_videos(folder: Path, count: int) -> None:
    """Four different ones, and copies of those."""
    for number in range(count):
        if number < 4:
            _write_video(folder / f"{number}.mp4", seed=number)
        else:
            shutil.copy(folder / f"{number % 4}.mp4", folder / f"{number}.mp4")


def _write_video(path: Path, seed: int) -> None:
    """A camera that pans over a textured scene, past an object that moves the other way."""
    av = samestep.require("av", "bench")
    torch.manual_seed(seed)
    scene = sum(
        functional.interpolate(torch.randn(1, 3, n, 2 * n), (512, 1024), mode="bicubic") / n**0.3
        for n in (4, 16, 64, 256)
    )
    scene = (128 + 60 * scene[0]).clamp(0, 255).byte().permute(1, 2, 0).numpy()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, width=340, height=256)
        for t in range(300):
            top, left = round(100 + 40 * np.sin(t / 30)), 2 * t
            picture = scene[top : top + 256, left : left + 340].copy()
            picture[80:200, 240 - t * 3 // 4 :][:, :90] = scene[t : t + 120, :90]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        container.mux(stream.encode())
