"""Lightning's Trainer, with every feature turned off that the job does not need."""

from pathlib import Path
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment

from benchmarks.peers.work import Work


class _Module(LightningModule):
    def __init__(self, work: Work) -> None:
        super().__init__()
        self.work, self.model = work, work.model
        self.automatic_optimization = False  # SAM needs two backward passes.

    def training_step(self, batch: Any) -> None:
        self.work.step(self.global_step + 1, batch, self.optimizers(), self.manual_backward)

    def configure_optimizers(self) -> Any:
        return self.work.optimizer


def train(work: Work, folder: Path) -> None:
    saving = work.save_every is not None
    trainer = Trainer(
        accelerator=work.device.type,
        devices=1,
        plugins=LightningEnvironment(),  # One process, even inside a SLURM job.
        max_steps=work.config.steps,
        max_epochs=-1,
        benchmark=True,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=saving,
        callbacks=[ModelCheckpoint(folder, every_n_train_steps=work.save_every)] if saving else [],
    )
    newest = max(folder.glob("*.ckpt"), key=lambda file: file.stat().st_mtime, default=None)
    loader = work.loader
    if saving:  # Lightning can continue an epoch only with a loader that has a state.
        from torchdata.stateful_dataloader import StatefulDataLoader

        loader = work.load_with(StatefulDataLoader)
    trainer.fit(_Module(work), loader, ckpt_path=newest)
