"""One small training run under each host, over any loader. All draw random numbers everywhere."""

import importlib
import logging
import os
import random
import warnings
from dataclasses import dataclass, field
from functools import partial

import accelerate
import datasets
import lightning
import numpy as np
import torch
import transformers as hf
from launch import in_processes, under_torchrun
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from trainer_runs import end_workers, import_deepspeed

import stepkeep
from stepkeep.lightning import StepkeepCheckpoint
from stepkeep.transformers import StepkeepTrainer

for package in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
    logging.getLogger(package).setLevel(logging.ERROR)
import_deepspeed()

SIZE, OTHER = 22, 100  # A second dataset numbers its examples from OTHER.


def draws():
    return [torch.rand(()).item(), random.random(), np.random.rand()]


def example(number):
    return {"x": torch.tensor([number, *draws()])}


class Examples(data.Dataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        return example(self.numbers[index])


class Stream(data.IterableDataset):
    def __init__(self, numbers):
        self.numbers = list(numbers)

    def __iter__(self):
        worker = data.get_worker_info()
        left = self.numbers[worker.id :: worker.num_workers] if worker else list(self.numbers)
        while left:
            yield example(left.pop(random.randrange(len(left))))


def augment(rows):
    return data.default_collate([example(row["number"]) for row in rows])


@dataclass
class Run:
    """What a host and a loader need to know."""

    folder: object
    make_loader: object
    host: str = "own loop"
    rank: int = 0
    ranks: int = 1
    seed: int = 0
    size: int = SIZE
    batch: int = 2
    accumulation: int = 1
    epochs: int = 2
    last_step: int | None = None
    settings: dict = field(default_factory=dict)
    accelerate: dict = field(default_factory=dict)
    seen: list = field(default_factory=list)

    @property
    def divides_streams(self):
        return self.host in ("Accelerate", "Hugging Face")

    def numbers(self, is_stream=False, first=0, size=None):
        """This rank's, unless the host divides them."""
        numbers = range(first, first + (size or self.size))
        is_divided = self.divides_streams if is_stream else self.host != "own loop"
        return numbers if is_divided else numbers[self.rank :: self.ranks]

    def checkpoints(self, kind=stepkeep.Checkpointer):
        return kind(self.folder, **{"on_world_change": "reshard"} | self.settings)

    def begin(self):
        torch.manual_seed(self.seed)
        model = nn.Sequential(nn.Dropout(0.2), nn.Linear(4, 1))
        random.seed(self.seed)
        np.random.seed(self.seed)
        return model

    def loss(self, model, batch):
        rows = torch.cat(list(tensors(batch)))
        self.seen.append({"examples": rows[:, 0].int().tolist(), "draws": rows.tolist() + draws()})
        return model(rows / OTHER).square().mean()


def tensors(batch):
    if isinstance(batch, torch.Tensor):
        yield batch
    elif isinstance(batch, dict | list | tuple):
        for part in batch.values() if isinstance(batch, dict) else batch:
            yield from tensors(part)


def shuffled(run, kind=data.DataLoader, first=0, size=None, **options):
    examples = Examples(run.numbers(first=first, size=size))
    return kind(examples, batch_size=run.batch, shuffle=True, **options)


def distributed(run, **options):
    examples = Examples(range(run.size))
    share = (1, 0) if run.host == "Accelerate" else (run.ranks, run.rank)
    sampler = data.DistributedSampler(examples, *share, seed=run.seed)
    return data.DataLoader(examples, run.batch, sampler=sampler, **options)


def stream(run, **options):
    return data.DataLoader(Stream(run.numbers(is_stream=True)), run.batch, **options)


def stream_with_state(run, **options):
    rows = datasets.Dataset.from_dict({"number": run.numbers(is_stream=True)})
    return StatefulDataLoader(rows.to_iterable_dataset(), run.batch, collate_fn=augment, **options)


def combined(mode, run, second=shuffled):
    """The host makes the CombinedLoader, as it must first prepare each of them."""
    short = partial(shuffled, first=OTHER, size=8)
    return mode, {"a": second(run), "b": short(run)}


LOADERS = {
    "shuffled": shuffled,
    "distributed sampler": distributed,
    "workers": partial(shuffled, num_workers=2),
    "persistent workers": partial(shuffled, num_workers=2, persistent_workers=True),
    "ResumableLoader": lambda run: stepkeep.ResumableLoader(shuffled(run)),
    "stateful": partial(shuffled, kind=StatefulDataLoader),
    "stateful with workers": partial(shuffled, kind=StatefulDataLoader, num_workers=1),
    "stream": stream,
    "stream in workers": partial(stream, num_workers=1),
    "stream with state": stream_with_state,
    "stream with state in workers": partial(stream_with_state, num_workers=1),
    "min_size": partial(combined, "min_size"),
    "max_size": partial(combined, "max_size"),
    "max_size_cycle": partial(combined, "max_size_cycle"),
    "max_size_cycle with a stream": partial(combined, "max_size_cycle", second=stream),
    "sequential": partial(combined, "sequential"),
}


def loader_for(run, prepare=lambda each: each, combine=CombinedLoader):
    made = run.make_loader(run)
    if not isinstance(made, tuple):
        return prepare(made)
    mode, parts = made
    return combine({name: prepare(each) for name, each in parts.items()}, mode)


def loop(run, model, optimizer, loader, backward=torch.Tensor.backward, set_epoch=lambda _: None):
    with run.checkpoints() as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, loader=loader)
        start = checkpoints.on_train_begin()
        step = start.step
        for epoch in range(start.epoch, run.epochs):
            set_epoch(epoch)
            for batch in loader:
                optimizer.zero_grad()
                backward(run.loss(model, batch))
                optimizer.step()
                step += 1
                checkpoints.on_step_end(step)
                if step == run.last_step:
                    return
            draws()  # An evaluation.
            checkpoints.on_epoch_end()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


def own_loop(run):
    if run.ranks > 1 and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")
    model = run.begin()
    parallel = nn.parallel.DistributedDataParallel(model) if run.ranks > 1 else model
    loader = loader_for(run)
    set_epoch = getattr(loader.sampler, "set_epoch", lambda _: None)
    loop(run, parallel, adam(model), loader, set_epoch=set_epoch)
    return model


def prepare_with(accelerator, loader):
    accelerator.dataloader_config.use_stateful_dataloader = isinstance(loader, StatefulDataLoader)
    return accelerator.prepare(loader)


def under_accelerate(run):
    options = accelerate.DataLoaderConfiguration(**run.accelerate)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=options)
    model = run.begin()
    loader = loader_for(run, partial(prepare_with, accelerator))
    loop(run, *accelerator.prepare(model, adam(model)), loader, accelerator.backward)
    return model


def strategy_for(run):
    return {
        "accelerator": "cpu",
        "devices": run.ranks,
        "strategy": "ddp" if run.ranks > 1 else "auto",
    }


def under_fabric(run):
    fabric = lightning.Fabric(**strategy_for(run))
    fabric.launch()
    model = run.begin()
    loader = loader_for(run, fabric.setup_dataloaders)
    loop(run, *fabric.setup(model, adam(model)), loader, fabric.backward)
    return model


def under_lightning(package, run):
    pl = importlib.import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = run.begin()

        def train_dataloader(self):
            return loader_for(run, combine=pl.utilities.CombinedLoader)

        def on_train_epoch_start(self):
            draws()

        def training_step(self, batch):
            return run.loss(self.net, batch)

        def configure_optimizers(self):
            return adam(self)

    saves = run.settings is not None
    trainer = pl.Trainer(
        callbacks=[run.checkpoints(StepkeepCheckpoint)] if saves else [],
        enable_checkpointing=saves,
        max_epochs=run.epochs,
        max_steps=run.last_step or -1,
        accumulate_grad_batches=run.accumulation,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **strategy_for(run),
    )
    trainer.fit(module := Module())
    return module.net


def under_hugging_face(run):
    saves = run.settings is not None

    class Trainer(StepkeepTrainer if saves else hf.Trainer):
        def get_train_dataloader(self):
            loader = run.make_loader(run)
            is_ready = isinstance(loader, stepkeep.ResumableLoader) or isinstance(
                loader.sampler, data.DistributedSampler
            )
            return loader if is_ready else prepare_with(self.accelerator, loader)

        def compute_loss(self, model, inputs, **_):
            return run.loss(model, inputs)

    steps = -(-run.size // (run.batch * run.ranks * run.accumulation))
    arguments = hf.TrainingArguments(
        str(run.folder),
        max_steps=run.last_step or run.epochs * steps,
        per_device_train_batch_size=run.batch,
        gradient_accumulation_steps=run.accumulation,
        lr_scheduler_type="constant",
        save_strategy="no",
        seed=run.seed,
        use_cpu=True,
        disable_tqdm=True,
        ddp_backend="gloo" if run.ranks > 1 else None,
        accelerator_config=dict(run.accelerate),
    )
    trainer = Trainer(model := run.begin(), arguments)
    trainer.remove_callback(hf.PrinterCallback)
    if saves:
        # A later attempt has another seed, to show that the generators come back.
        accepted = ["experiment.seed", *run.settings.get("accept_changes", ())]
        run.settings = run.settings | {"accept_changes": accepted}
        run.checkpoints(trainer.configure_checkpoints)
    trainer.train()
    return model


HOSTS = {
    "own loop": own_loop,
    "Accelerate": under_accelerate,
    "Fabric": under_fabric,
    "Lightning": partial(under_lightning, "lightning.pytorch"),
    "pytorch_lightning": partial(under_lightning, "pytorch_lightning"),
    "Hugging Face": under_hugging_face,
}


def train(host, folder, make_loader, **options):
    """In a process of `on_ranks`. Returns what this rank saw, and was told of its loader."""
    place = {
        "rank": int(os.environ.get("RANK", "0")),
        "ranks": int(os.environ.get("WORLD_SIZE", "1")),
    }
    run = Run(folder, make_loader, host, **place, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = HOSTS[host](run)
    end_workers()
    said = [str(each.message) for each in caught]
    return {
        "seen": run.seen,
        "examples": [each["examples"] for each in run.seen],
        "weights": [each.tolist() for each in model.parameters()],
        "warnings": [
            each for each in said if each.startswith(("the loader", "the training", "pers"))
        ],
    }


def on_ranks(count, work):
    """In new processes, as Accelerate's state is a process's own."""
    return (under_torchrun if count > 1 else in_processes)(count, lambda _: work())
