"""The generators that a loader draws from: the global ones, and those that its parts own."""

import random
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import DistributedSampler

T = TypeVar("T")

_PARTS = ("batch_sampler", "sampler", "_sampler", "dataset")
_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def seed_of_pass(generator: torch.Generator | None, number: int) -> int:
    """Follows from the generator that the loader uses, and leaves it as it is."""
    copy = torch.Generator().set_state((generator or torch.default_generator).get_state())
    drawn = int(torch.randint(2**32, (), generator=copy, device="cpu"))
    return random.Random(number << 32 | drawn).getrandbits(32)


def seed_globals(seed: int) -> None:
    seed %= 2**32
    torch.default_generator.manual_seed(seed)
    random.seed(seed + 2**32)  # Not the same stream as torch's or NumPy's.
    np.random.seed(seed ^ 0x5BD1E995)


def drawing_apart(items: Iterator[T], seed: int) -> Iterator[T]:
    """Gives each item after the first a seed, so that training's draws do not change the items."""
    yield from islice(items, 1)
    for item_seed in count(seed):
        live = _global_states()
        seed_globals(item_seed)
        try:
            item = next(items)
        except StopIteration:
            return
        finally:
            _set_global_states(live)
        yield item


def all_states(loader: object) -> dict[str, Any]:
    return {"global": _global_states(), "own": own_states(loader)}


def set_all_states(loader: object, states: Mapping[str, Any]) -> None:
    _set_global_states(states["global"])
    set_own_states(loader, states["own"])


def own_states(loader: object) -> dict[str, Any]:
    return {path: _state_of(getattr(part, name)) for path, part, name in _own(loader)}


def set_own_states(loader: object, states: Mapping[str, Any]) -> None:
    for path, part, name in _own(loader):
        if path not in states:
            continue
        if isinstance(value := getattr(part, name), _GENERATORS):
            _set_state(value, states[path])
        else:
            setattr(part, name, states[path])


def _own(part: object, path: str = "", within: tuple[int, ...] = ()) -> Iterator[Any]:
    """The path, holder and name of each generator, and of each number that decides an order."""
    numbers = ("epoch", "seed") if isinstance(part, DistributedSampler) else ("epoch",)
    attributes = {"epoch": getattr(type(part), "epoch", None), **getattr(part, "__dict__", {})}
    for name, value in attributes.items():
        if isinstance(value, _GENERATORS) or (name in numbers and isinstance(value, int)):
            yield path + name, part, name
        elif name in _PARTS and id(value) not in within:
            yield from _own(value, f"{path}{name}.", (*within, id(part)))


def _global_states() -> dict[str, Any]:
    return {
        "torch": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
    }


def _set_global_states(states: Mapping[str, Any]) -> None:
    torch.set_rng_state(states["torch"])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])


def _state_of(value: object) -> object:
    match value:
        case torch.Generator():
            return value.get_state()
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return value.bit_generator.state
        case np.random.RandomState():
            return value.get_state(legacy=False)
    return value


def _set_state(generator: object, state: Any) -> None:
    match generator:
        case torch.Generator() | np.random.RandomState():
            generator.set_state(state)
        case random.Random():
            generator.setstate(state)
        case np.random.Generator():
            generator.bit_generator.state = state
