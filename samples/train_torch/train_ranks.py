"""Trains a small network on several ranks. Kill one, and torchrun carries on from the last save:

torchrun --nproc-per-node 2 --max-restarts 3 train_ranks.py
"""

import argparse
import hashlib
import logging
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.rendezvous import rendezvous
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import stepkeep


def start_process_group() -> None:
    """torchrun keeps its store across restarts, where Gloo would find dead ranks' addresses."""
    store, rank, size = next(rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)


def train(model: nn.Module, data: TensorDataset, folder: str, epochs: int) -> int:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    sampler = DistributedSampler[int](data)
    loader = DataLoader(data, batch_size=16, sampler=sampler)

    with stepkeep.Checkpointer(
        folder, every_steps=25, keep_last=2, signals=["SIGTERM"], on_world_change="reshard"
    ) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, loader=loader)
        start = checkpoints.on_train_begin()
        step = start.step
        for epoch in range(start.epoch, epochs):
            sampler.set_epoch(epoch)
            for inputs, targets in loader:
                optimizer.zero_grad()
                (model(inputs) - targets).square().mean().backward()
                optimizer.step()
                step += 1
                if checkpoints.on_step_end(step).stop:
                    return step
            checkpoints.on_epoch_end()
    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", default="runs/ranks")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    start_process_group()

    torch.manual_seed(0)
    inputs = torch.randn(1024, 8)
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    model = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Dropout(0.1), nn.Linear(64, 1))
    torch.manual_seed(1 + dist.get_rank())  # Each rank drops other units.
    step = train(nn.parallel.DistributedDataParallel(model), data, arguments.dir, arguments.epochs)

    if dist.get_rank() == 0:
        weights = nn.utils.parameters_to_vector(model.parameters()).detach().numpy()
        print("step", step, "weights", hashlib.sha256(weights.tobytes()).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
