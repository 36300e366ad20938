"""A `for` loop over a DataLoader, which saves with `torch.save`."""

from pathlib import Path

import torch

from benchmarks.peers.work import Work


def train(work: Work, folder: Path) -> None:
    step, file = 0, folder / "checkpoint.pt"
    if file.exists():
        saved = torch.load(file)
        work.model.load_state_dict(saved["model"])
        work.optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    while True:
        for batch in work.loader:
            step += 1
            work.step(step, batch, work.optimizer, torch.Tensor.backward)
            if work.save_every and step % work.save_every == 0:
                state = {"model": work.model.state_dict(), "optimizer": work.optimizer.state_dict()}
                torch.save(state | {"step": step}, file)
            if step == work.config.steps:
                return
