"""Python state that is many small things, each beside what a program would do without stepkeep."""

import gc
import random
from collections import deque
from pathlib import Path
from statistics import median

import torch
from machine import timed
from ratio import Ratio
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepkeep

REPEATS = 5


def measure(folder: Path, tiny: bool):
    """Yields one round's Ratio for each target."""
    torch.manual_seed(0)
    tensors, numbers, batches, items = (24, 2000, 8, 2) if tiny else (12_000, 10**6, 2000, 100)
    repeats = 1 if tiny else REPEATS
    yield model_and_adam(folder / "adam", tensors, repeats)
    yield dict_of_tensors(folder / "dict", tensors, repeats)
    for holder in ("a dict", "attributes"):
        yield from rows_of_numbers(folder / holder, numbers, holder, repeats)
    yield loader_epoch(folder / "loader", batches, repeats)
    few, many = (resume_of(folder / f"{count}", count, repeats) for count in (items, 10 * items))
    yield Ratio("Resume of ten times the items", many, few, 11)


def opened(folder, **items):
    checkpoints = stepkeep.Checkpointer(folder, quiet=True, keep_last=1)
    checkpoints.track(**items)
    return checkpoints


def seconds(work, *arguments):
    """A full collection takes longer than most of these figures, so none may be nearly due."""
    gc.collect(2 if gc.get_count()[2] > 5 else 1)
    return timed(work, *arguments)


def stalls(checkpoints, other, repeats):
    """Of repeated saves, in turns with `other`."""
    ours, theirs = [], []
    for step in range(1, repeats + 1):
        ours.append(seconds(checkpoints.save, step))
        checkpoints.wait()
        theirs.append(seconds(other))
    return median(ours), median(theirs)


def cloned(tree):
    if isinstance(tree, dict):
        return {key: cloned(each) for key, each in tree.items()}
    return tree.clone() if isinstance(tree, torch.Tensor) else tree


def joined(tree):
    if isinstance(tree, dict):
        return torch.cat([joined(each) for each in tree.values()])
    return tree.flatten()


def model_and_adam(folder, tensors, repeats):
    def build():
        model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 8)))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def state(items):
        return {name: each.state_dict() for name, each in items.items()}

    def values(items):
        return joined({0: items["model"].state_dict(), 1: items["optimizer"].state_dict()["state"]})

    live, fresh = build(), build()
    with opened(folder, **live) as checkpoints:
        checkpoints.on_train_begin()
        for each in live["model"].parameters():
            each.grad = torch.rand_like(each)
        live["optimizer"].step()
        live["optimizer"].zero_grad()
        figures = stalls(checkpoints, lambda: cloned(state(live)), repeats)
    with opened(folder, **fresh) as checkpoints:
        checkpoints.restore()
    assert values(fresh).equal(values(live))
    return Ratio("Stall with many small tensors in a model and Adam / clone", *figures, 1)


def dict_of_tensors(folder, tensors, repeats):
    live, fresh = {f"t{number}": torch.rand(64) for number in range(tensors)}, {}
    with opened(folder, state=live) as checkpoints:
        checkpoints.on_train_begin()
        figures = stalls(checkpoints, lambda: cloned(live), repeats)
    with opened(folder, state=fresh) as checkpoints:
        checkpoints.restore()
    assert joined(fresh).equal(joined(live))
    return Ratio("Stall with many small tensors in a dict / clone", *figures, 1)


def rows_of_numbers(folder, count, holder, repeats):
    def build():
        item = {} if holder == "a dict" else nn.Linear(1, 1)
        members = item if holder == "a dict" else vars(item)
        members.update(losses=[], seen=set())
        return item, members

    chance, file = random.Random(0), folder / "state.pt"
    rows = {
        "losses": [chance.random() for _ in range(count)],
        "seen": set(chance.sample(range(10**9), count // 10)),
    }
    item, members = build()
    with opened(folder / "run", state=item) as checkpoints:
        checkpoints.on_train_begin()
        members["losses"] += rows["losses"]
        members["seen"] |= rows["seen"]
        figures = stalls(checkpoints, lambda: torch.save(rows, file), repeats)
    yield Ratio(f"Stall with a long list and a set in {holder} / torch.save", *figures, 1)

    ours, theirs, loaded = [], [], []
    for _ in range(repeats):
        item, members = build()
        with opened(folder / "run", state=item) as checkpoints:
            ours.append(seconds(checkpoints.on_train_begin))
        assert all(members[name] == row for name, row in rows.items())
        loaded.clear()
        # With `weights_only`, torch unpickles in Python, which is slower by far.
        theirs.append(seconds(lambda: loaded.append(torch.load(file, weights_only=False))))
    name = f"Restore of a long list and a set in {holder} / torch.load"
    yield Ratio(name, median(ours), median(theirs), 2)


def loader_epoch(folder, batches, repeats):
    examples = TensorDataset(torch.rand(8 * batches, 4), torch.arange(8 * batches))
    tracked, plain, fresh = (DataLoader(examples, 8, shuffle=True) for _ in range(3))
    with opened(folder, loader=tracked) as checkpoints:
        checkpoints.on_train_begin()
        for step, _ in enumerate(tracked, 1):
            checkpoints.on_step_end(step)
        pairs = [[seconds(deque, each, 0) for each in (tracked, plain)] for _ in range(repeats)]
        next(unbroken := iter(tracked))
        checkpoints.save(batches + 1)
        rest = [numbers.tolist() for _, numbers in unbroken]
    with opened(folder, loader=fresh) as checkpoints:
        checkpoints.restore()
        assert [numbers.tolist() for _, numbers in fresh] == rest
    ours, theirs = map(median, zip(*pairs, strict=True))
    return Ratio("Epoch of a tracked loader with tiny batches / untracked", ours, theirs, 1.1)


def resume_of(folder, count, repeats):
    def build():
        return {f"item{number}": {"weight": torch.rand(4), "step": 0} for number in range(count)}

    with opened(folder, **(live := build())) as checkpoints:
        checkpoints.save(1)
    times = []
    for _ in range(repeats):
        with opened(folder, **(fresh := build())) as checkpoints:
            times.append(seconds(checkpoints.on_train_begin))
        assert all(fresh[name]["weight"].equal(each["weight"]) for name, each in live.items())
    return median(times)
