"""Pre-training windows decoded and augmented in a second of one core's time.

    python benchmarks/video_decoding.py [FOLDER_OF_VIDEOS]

The plain way decodes each whole video and augments both windows with torchvision, all in the
worker. The recipe's worker decodes and scales only the frames needed, and the batch is augmented
on the device. Both work at the published size, and no frame is cached. Without a folder, videos are
generated in Kinetics's usual form: 300 frames of 340×256, in H.264 at x264's defaults.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from torch.nn import functional
from torch.utils.data import default_collate
from torchvision.transforms import v2

import samestep
from samestep.data import Collection, find_files
from samestep.recipes.video import Pretrain, augment, datasets, footage, windows


def measure(folder: Path | None = None, videos: int = 4, rounds: int = 7) -> dict[str, float]:
    """Median windows per CPU second and ratios to the plain way, with each ratio's range.

    "worker" is all that a core does when a GPU trains. "total" augments on the same core too.
    """
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            folder = Path(scratch)
            for seed in range(videos):
                _write_video(folder / f"{seed}.mp4", seed)
        survey = footage.Survey(Collection(find_files(folder, "video")[:videos]), None)
        paths = list(survey.collection.files)
        task = Pretrain(Pretrain.Config(data=folder, backbone="tiny"))
        size = survey.decoding_size(task.config.size)
        sampling = datasets.Sampling.two_speeds(task.config)

        def worker(seed: int) -> dict:
            generator = np.random.RandomState(seed)
            sources = (survey.open(index, size) for index in range(len(paths)))
            return default_collate([sampling.at_random(source, generator) for source in sources])

        seconds = []
        for seed in range(rounds + 1):
            plain, _ = _cpu_seconds(_plain_worker, paths, seed)
            reading, batch = _cpu_seconds(worker, seed)
            rng = samestep.Rng(torch.arange(len(paths)) + 1000 * seed)
            augmenting, _ = _cpu_seconds(task.augment, batch, rng)
            seconds.append({"plain": plain, "worker": reading, "total": reading + augmenting})

    seconds = seconds[1:]  # The first round warms up.
    figures = {}
    for name in ("plain", "worker", "total"):
        figures[f"{name}_per_second"] = 2 * len(paths) / statistics.median(s[name] for s in seconds)
    for name in ("worker", "total"):
        ratios = [s["plain"] / s[name] for s in seconds]
        figures[f"{name}_ratio"] = statistics.median(ratios)
        figures[f"{name}_ratio_low"], figures[f"{name}_ratio_high"] = min(ratios), max(ratios)
    return figures


def _cpu_seconds(function: Callable, *arguments: object) -> tuple[float, object]:
    start = time.process_time()
    result = function(*arguments)
    return time.process_time() - start, result


_PLAIN_AUGMENTATION = v2.Compose(
    [
        v2.RandomResizedCrop(112, scale=(0.4, 1.0), antialias=False),
        v2.ToDtype(torch.float32, scale=True),
        v2.RandomGrayscale(0.2),
        v2.ColorJitter(0.4, 0.4, 0.4, 0.4),
        v2.RandomHorizontalFlip(),
        v2.Normalize(augment.MEAN, augment.STD),
    ]
)


def _plain_worker(paths: Sequence[Path], seed: int) -> torch.Tensor:
    generator, samples = np.random.RandomState(seed), []
    for path in paths:
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            scaler = VideoReformatter()
            frames = [
                scaler.reformat(frame, format="rgb24", threads=1).to_ndarray()
                for frame in container.decode(video=0)
            ]
        for start in generator.randint(windows.last_start(len(frames), 32, 1) + 1, size=2):
            window = np.stack([frames[i] for i in windows.window(len(frames), 32, 1, start)])
            samples.append(_PLAIN_AUGMENTATION(torch.from_numpy(window).permute(0, 3, 1, 2)))
    return torch.stack(samples)


def _write_video(path: Path, seed: int) -> None:
    """A camera that pans over a textured scene, past an object that moves the other way."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", type=Path, help="videos to use; default: generated")
    parser.add_argument("--videos", type=int, default=4, help="how many, in each round")
    parser.add_argument("--rounds", type=int, default=7)
    figures = measure(**vars(parser.parse_args()))
    print(f"{'Whole videos, augmented in the worker':44}{figures['plain_per_second']:7.1f} /s")
    for name, title in (
        ("worker", "The recipe's worker"),
        ("total", "With augmentation on its core"),
    ):
        ratio, low, high = (figures[f"{name}_ratio{end}"] for end in ("", "_low", "_high"))
        rate = figures[f"{name}_per_second"]
        print(f"{title:44}{rate:7.1f} /s  {ratio:.2f}× ({low:.2f} to {high:.2f})")


if __name__ == "__main__":
    main()
