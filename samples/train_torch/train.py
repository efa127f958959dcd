"""Trains a small network in plain PyTorch. Stop it at any time, and run it again to go on."""

import argparse
import hashlib
import logging

import torch
from torch import nn

import stepkeep


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/torch")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=300, gamma=0.5)

    with stepkeep.Checkpointer(
        arguments.dir, every_steps=100, keep_last=2, signals=["SIGINT", "SIGTERM"]
    ) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, scheduler=scheduler)
        step = checkpoints.on_train_begin().step
        while step < arguments.steps:
            inputs = torch.randn(32, 8)
            loss = (model(inputs) - inputs.sin().sum(1, keepdim=True)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
            step += 1
            if checkpoints.on_step_end(step).stop:
                break

    weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
    print("step", step, "weights", hashlib.sha256(weights.tobytes()).hexdigest())


if __name__ == "__main__":
    main()
