"""A small training run, and five hand-written routines that save it with torch's own calls."""

import argparse
import hashlib
import json
import random
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import nn

CONTRACT = {"data": "corpus-v1", "batch": 8}
IDENTITY = "corpus-v1/8"


class Model(nn.Module):
    def __init__(self, width=6):
        super().__init__()
        self.tokens = nn.Embedding(11, width)
        self.body = nn.Sequential(
            nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width)
        )
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.tokens.weight

    def forward(self, tokens):
        return self.head(self.body(self.tokens(tokens)))


class Run:
    """It draws only from the generators that its routine saves, and seeds the rest by the step."""

    def __init__(self, routine, seed=0):
        for seed_with in (torch.manual_seed, random.seed, np.random.seed):
            seed_with(seed)
        self.routine, self.step, self.model = routine, 0, Model()
        groups = [{"params": [p for p in self.model.parameters() if p.ndim == n]} for n in (2, 1)]
        groups[1]["lr"] = 0.003
        self.optimizer = torch.optim.AdamW(groups, lr=0.01)
        self.items = {"model": self.model, "optimizer": self.optimizer}
        if routine is not interval:
            self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [3, 6])
            self.items["scheduler"] = self.scheduler

    def train_to(self, last):
        for self.step in range(self.step + 1, last + 1):  # noqa: B020
            if self.routine is interval:
                torch.manual_seed(self.step)
                random.seed(self.step)
            if self.routine in (interval, identity):
                np.random.seed(self.step)
            inputs = torch.from_numpy(np.random.randint(11, size=8))
            targets = torch.tensor(random.choices(range(11), k=8))
            self.optimizer.zero_grad()
            nn.functional.cross_entropy(self.model(inputs), targets).backward()
            self.optimizer.step()
            if "scheduler" in self.items:
                self.scheduler.step()
        return self

    def bits(self):
        return {name: value.numpy().tobytes() for name, value in self.model.state_dict().items()}

    def state(self, *names):
        return {name: self.items[name].state_dict() for name in names}


def generators():
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
    }


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".pt":
        torch.save(content, path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


def save_as_older(state, path, modules):
    """In torch's older format, and with the names that `modules` had before."""
    torch.save(state, path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    for now, before in modules.items():
        data = data.replace(f"c{now}".encode(), f"c{before}".encode())  # Pickle's GLOBAL.
    path.write_bytes(data)


def interval(run, root):
    index = run.step - 1  # Its loop counts from 0.
    folder = root / str(index)
    config = argparse.Namespace(data=Path("corpus"), rate=np.float64(0.01), shape=(2, 3))
    write(folder / "metadata.pt", {"global_step": index, "config": config, "timestamp": 1.5})
    write(folder / "optimizer.pt", run.optimizer.state_dict())
    write(folder / "assets/lab/arm v2/norm_stats.json", {"mean": 0.5})
    safetensors.torch.save_model(run.model, folder / "model.safetensors")
    return folder


def pretrained(run, root):
    folder = root / f"checkpoint-{run.step:08d}"
    summary = {"step": run.step, "world_size": 1}
    state = run.state("optimizer", "scheduler") | summary
    write(folder / "trainer_state.pt", state | {"rng": generators(), "training_config": CONTRACT})
    write(folder / "state_summary.json", summary)
    write(folder / "tokenizer/vocab.json", {"a": 0})
    write(folder / "model/config.json", {"width": 6})
    weights = {name: w for name, w in run.model.state_dict().items() if name != "head.weight"}
    shards = {name: f"model-0000{i % 2 + 1}-of-00002.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        part = {name: weights[name] for name in weights if shards[name] == shard}
        safetensors.torch.save_file(part, folder / "model" / shard, {"format": "pt"})
    write(folder / "model/model.safetensors.index.json", {"metadata": {}, "weight_map": shards})
    write(root / "latest_checkpoint.txt", f"{folder}\n")
    return folder


def model_parallel(run, root, tag=None, position=0):
    folder = root / (tag or str(run.step))
    state = {
        "iteration": run.step,
        "module": nn.DataParallel(run.model).state_dict(),
        "optimizer": run.optimizer.state_dict(),
        "lr_scheduler": run.scheduler.state_dict(),
        "random_rng_state": random.getstate(),
        "np_rng_state": np.random.get_state(),
        "torch_rng_state": torch.get_rng_state(),
        "cuda_rng_state": torch.zeros(16, dtype=torch.uint8),
        "rng_tracker_states": {"model-parallel-rng": torch.arange(16, dtype=torch.uint8)},
    }
    write(folder / f"mp_rank_{position:02d}_model_states.pt", state)
    write(root / "latest_checkpointed_iteration.txt", folder.name)
    return folder


def pinned_contract(run, root, by_rank=None):
    folder = root / f"step-{run.step:08d}"
    by_rank = [each | {"cuda": None} for each in by_rank or [generators()]]
    summary = {"step": run.step, "world": len(by_rank), "contract": CONTRACT}
    file = folder / "training_state.pt"
    write(file, run.state("model", "optimizer", "scheduler") | summary | {"rng": by_rank})
    checks = {"state_bytes": file.stat().st_size, "state_sha256": sha256(file)}
    write(folder / "COMPLETE.json", summary | checks | {"created_at": "2025-01-01T00:00:00Z"})
    write(folder / "model_bf16.pt", {"weight": run.model.head.weight.bfloat16()})
    write(root / "current.json", {"directory": folder.name, "step": run.step})
    return folder


def identity(run, root, progress=None):
    folder = root / f"after-{'x' * run.step}"
    states = {"python_rng": random.getstate(), "torch_rng": torch.get_rng_state(), "cuda_rng": []}
    write(folder / "training.pt", run.state("optimizer", "scheduler") | states)
    write(folder / "progress.json", progress or {"step": run.step, "shard": "b"})
    safetensors.torch.save_model(run.model, folder / "model.safetensors")
    files = {file.name: sha256(file) for file in folder.iterdir()}
    write(folder / "complete.json", {"identity": IDENTITY, "files": files})
    return folder


ROUTINES = [interval, pretrained, model_parallel, pinned_contract, identity]
CONTRACTS = {pinned_contract: CONTRACT, identity: IDENTITY}
