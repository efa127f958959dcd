"""Trains a small classifier with Accelerate. Kill it and start it again: it ends the same.

accelerate launch train.py
"""

import argparse
import hashlib

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepkeep


def train(
    accelerator: Accelerator, model: nn.Module, data: TensorDataset, folder: str, epochs: int
) -> int:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(data, batch_size=16, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    with stepkeep.Checkpointer(
        folder, every_steps=50, keep_last=2, signals=["SIGTERM"], on_world_change="reshard"
    ) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
        if accelerator.scaler is not None:
            checkpoints.track(scaler=accelerator.scaler)
        start = checkpoints.on_train_begin()
        step = start.step
        for _ in range(start.epoch, epochs):
            for points, labels in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(nn.functional.cross_entropy(model(points), labels))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    step += 1
                    if checkpoints.on_step_end(step).stop:
                        return step
            checkpoints.on_epoch_end()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/accelerate")
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args()
    accelerator = Accelerator(gradient_accumulation_steps=2)

    torch.manual_seed(0)
    points = torch.randn(1040, 16)
    data = TensorDataset(points, points[:, :4].argmax(dim=1))
    model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 4))
    step = train(accelerator, model, data, options.dir, options.epochs)

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().cpu().numpy()
    accelerator.print("step", step, "weights", hashlib.sha256(weights.tobytes()).hexdigest())
    accelerator.end_training()


if __name__ == "__main__":
    main()
