"""Measures how soon a resumed loader gives its first new batch, and what following it costs."""

import argparse
import time
from collections import deque
from itertools import islice
from tempfile import TemporaryDirectory

import torch
from torch.utils.data import DataLoader, DistributedSampler

import stepkeep

BATCH, TARGET = 8, 2


class Counting:
    """A sampler of the user's own, of which nothing is known."""

    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


SAMPLERS = {
    "shuffled": lambda examples: {"shuffle": True},
    "distributed": lambda examples: {"sampler": DistributedSampler(examples, 1, 0)},
    "own sampler": lambda examples: {"sampler": Counting(len(examples))},
}


def make_loader(batches, kind):
    examples = range((batches + 10) * BATCH)
    return DataLoader(examples, BATCH, collate_fn=torch.tensor, **SAMPLERS[kind](examples))


def seconds_per_batch(batches, count):
    began = time.perf_counter()
    deque(islice(batches, count), maxlen=0)
    return (time.perf_counter() - began) / count


def measure_resume(folder, batches, kind):
    """It really loads the used batches once, which takes minutes for a million."""
    with stepkeep.Checkpointer(folder) as checkpoints:
        checkpoints.track(loader=(loader := make_loader(batches, kind)))
        tracked = seconds_per_batch(unbroken := iter(loader), batches)
        checkpoints.save(batches)
        expected = next(unbroken)
    del unbroken
    with stepkeep.Checkpointer(folder) as checkpoints:
        checkpoints.track(loader=(loader := make_loader(batches, kind)))
        began = time.perf_counter()
        checkpoints.restore()
        first = next(resumed := iter(loader))
        seconds = time.perf_counter() - began
    del resumed
    assert first.equal(expected)
    plain = seconds_per_batch(iter(make_loader(batches, kind)), batches)
    return seconds, tracked - plain


def main():
    parser = argparse.ArgumentParser(prog="./dev bench loader", description=__doc__)
    parser.add_argument("--batches", type=int, default=1_000_000, help="used before the save")
    parser.add_argument("--only", nargs="+", choices=SAMPLERS, default=SAMPLERS)
    options = parser.parse_args()
    print("| Sampler | First new batch, s | At most | Met | Added to each batch, µs |")
    print("| --- | --- | --- | --- | --- |")
    for kind in options.only:
        with TemporaryDirectory() as folder:
            seconds, added = measure_resume(folder, options.batches, kind)
        met = "yes" if seconds <= TARGET else "**no**"
        print(f"| {kind} | {seconds:.2f} | {TARGET} | {met} | {added * 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    main()
