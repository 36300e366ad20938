"""Accelerate, with its seedable sampler, and `skip_first_batches` after a resume."""

from pathlib import Path

from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration, ProjectConfiguration

from benchmarks.peers.work import Work


def train(work: Work, folder: Path) -> None:
    saves = [int(path.name.split("_")[1]) for path in folder.glob("checkpoints/checkpoint_*")]
    done = max(saves, default=-1) + 1
    accelerator = Accelerator(
        cpu=work.device.type == "cpu",
        dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True, non_blocking=True),
        project_config=ProjectConfiguration(
            str(folder), automatic_checkpoint_naming=True, total_limit=2, iteration=done
        ),
    )
    work.model, optimizer, loader = accelerator.prepare(work.model, work.optimizer, work.loader)
    if done:
        accelerator.load_state()
    step = done * (work.save_every or 0)
    while True:
        epoch, skipped = divmod(step, len(loader))
        batches = accelerator.skip_first_batches(loader, skipped) if skipped else loader
        batches.set_epoch(epoch)
        for batch in batches:
            step += 1
            work.step(step, batch, optimizer, accelerator.backward)
            if work.save_every and step % work.save_every == 0:
                accelerator.save_state()
            if step == work.config.steps:
                return
