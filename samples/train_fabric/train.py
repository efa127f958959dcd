"""Trains a small classifier with Fabric. Kill it and start it again: it ends the same."""

import argparse
import hashlib
from typing import Any

import torch
from lightning.fabric import Fabric
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepkeep

ACCUMULATION = 2


def train(fabric: Fabric, network: nn.Module, data: TensorDataset, folder: str, epochs: int) -> int:
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), lr=3e-3))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader: Any = fabric.setup_dataloaders(DataLoader(data, batch_size=16, shuffle=True))

    with stepkeep.Checkpointer(
        folder, every_steps=50, keep_last=2, signals=["SIGTERM"], on_world_change="reshard"
    ) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
        checkpoints.track(precision=fabric.strategy.precision)  # It holds the gradient scaler.
        start = checkpoints.on_train_begin()
        step, batches = start.step, 0
        for _ in range(start.epoch, epochs):
            for points, labels in loader:
                batches += 1
                is_accumulating = batches % ACCUMULATION != 0
                with fabric.no_backward_sync(model, enabled=is_accumulating):
                    fabric.backward(nn.functional.cross_entropy(model(points), labels))
                if is_accumulating:
                    continue
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
                step += 1
                if checkpoints.on_step_end(step).stop:
                    return step
            checkpoints.on_epoch_end()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/fabric")
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--devices", type=int, default=1)
    options = parser.parse_args()
    fabric = Fabric(devices=options.devices)
    fabric.launch()

    fabric.seed_everything(0)
    points = torch.randn(1152, 16)
    data = TensorDataset(points, points[:, :4].argmax(dim=1))
    network = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    step = train(fabric, network, data, options.dir, options.epochs)

    weights = nn.utils.parameters_to_vector(network.parameters()).detach().cpu().numpy()
    fabric.print("step", step, "weights", hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main()
