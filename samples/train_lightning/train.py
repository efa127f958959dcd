"""Trains a small classifier with Lightning. Kill it and start it again: it ends the same."""

import argparse
import hashlib

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from stepkeep.lightning import StepkeepCheckpoint


class Classifier(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.training_step(batch), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.003)


def examples(count: int) -> TensorDataset:
    points = torch.randn(count, 16)
    return TensorDataset(points, points[:, :4].argmax(dim=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", required=True, help="the run folder")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()

    pl.seed_everything(0)
    model = Classifier()
    training = DataLoader(examples(4096), batch_size=32, shuffle=True)
    validation = DataLoader(examples(512), batch_size=128)
    checkpoints = StepkeepCheckpoint(
        options.dir,
        every_steps=100,
        keep_last=2,
        keep_best=1,
        best_metric="val_loss",
        signals=["SIGTERM"],
    )
    trainer = pl.Trainer(callbacks=[checkpoints], max_epochs=options.epochs, logger=False)
    trainer.fit(model, training, validation)

    weights = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    print(f"step {trainer.global_step} weights {hashlib.sha256(weights.tobytes()).hexdigest()}")
    if not checkpoints.stopped:
        trainer.validate(model, validation, ckpt_path="best")


if __name__ == "__main__":
    main()
