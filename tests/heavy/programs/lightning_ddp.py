"""A Lightning job with its own launcher, which prepares data, validates and saves.

Sleep stands for compute. With a fault, the healthy pauses are left out.
"""

import argparse
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("out")
parser.add_argument("--fault", choices=["stuck"])
args = parser.parse_args()
RANKS, FAULT_AT, EPOCH_STEPS = 2, 20, 25


def take(seconds):
    if not args.fault:
        time.sleep(seconds)


class Weights:
    """Takes as long to serialise as gigabytes would."""

    def __reduce__(self):
        take(9)
        return int, ()


class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def prepare_data(self):
        take(8)

    def training_step(self, batch, index):
        time.sleep(0.05)
        if args.fault and self.global_rank == 1 and self.global_step == FAULT_AT:
            time.sleep(900)  # stuck
        return self.layer(batch).square().mean()

    def validation_step(self, batch, index):
        if self.current_epoch == 0:
            take(0.2)
        self.log("loss", self.layer(batch).square().mean(), sync_dist=True)

    def on_train_epoch_end(self):
        if self.current_epoch == 0 and self.global_rank == 0:
            take(8)

    def on_save_checkpoint(self, checkpoint):
        if self.current_epoch == 0:
            checkpoint["weights"] = Weights()

    def train_dataloader(self):
        return DataLoader(torch.randn(EPOCH_STEPS * 4 * RANKS, 8), batch_size=2, num_workers=1)

    def val_dataloader(self):
        return DataLoader(torch.randn(40 * 2 * RANKS, 8), batch_size=2)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        max_steps=35,
        accumulate_grad_batches=2,
        default_root_dir=args.out,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(args.out)],
    ).fit(Net())
