"""The generators that a loader draws from: the global ones, and those that its parts own.

States are plain values, so they can be compared, and `torch.load` takes them as weights.
"""

import random
from collections import ChainMap, deque
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from ._changes import Changes
from ._global_states import NUMPY, PYTHON, listed
from ._parts import DEEPEST, LOADER_PARTS, LONGEST_CONTAINER, MOST_HOLDERS

States = dict[str, Any]
Mark = tuple[torch.Tensor, Any, Any, States, dict[str, Any] | None]
"""States as they are read, which `states_of` turns into plain values."""

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_DECIDE_THE_ORDER = ("batch_sampler", "sampler", "_sampler", "dataset")
_get_torch_state = torch.default_generator.get_state


class Generators:
    """The global generators and those found in `root`, with the numbers that decide an order."""

    def __init__(self, root: object, changes: Changes | None = None) -> None:
        """With `changes`, states also have what training has changed in `root`."""
        self._slots = list(_slots(root))
        self._changes = changes

    def get(self, *, starts_a_pass: bool = False) -> States:
        states = states_of(self.mark())
        if self._changes and starts_a_pass:
            changed = self._changes.get(with_orders=True)
            states["changed"] = changed | {"seeds": self._changes.seeds()}
        return states

    def mark(self) -> Mark:
        """As `get`, but quick enough for each batch."""
        scalars = self._changes.scalars() if self._changes else None
        return _get_torch_state(), PYTHON.state(), NUMPY.state(), self.own(), scalars

    def set(self, states: Mapping[str, Any], *, undoes_others: bool = True) -> None:
        set_global_states(states["global"])
        if self._changes:
            self._changes.set(states.get("changed", {}), undoes_others=undoes_others)
        self.set_own(states["own"])
        for path, members, key in self._slots:
            if states["own"].get(path, ...) is None and _augments(path):
                members[key] = None  # Its holder had yet to make it.

    def own(self) -> States:
        states: States = {}
        for path, members, key in self._slots:
            if (value := members[key]) is None or isinstance(value, int):
                states[path] = value
            elif isinstance(value, _GENERATORS):
                states[path] = _state_of(value)
        return states

    def set_own(self, states: Mapping[str, Any]) -> None:
        for path, members, key in self._slots:
            if isinstance(state := states.get(path), int):
                members[key] = state
            elif state is not None:
                if members[key] is None:  # Its holder makes it on first use.
                    members[key] = _generator_for(state)
                _set_state(members[key], state)

    def paths_of(self, others: "Generators") -> list[str]:
        """The paths under which this object has the generators of `others`."""
        wanted = {id(members[key]) for _, members, key in others._slots}
        return [path for path, members, key in self._slots if id(members[key]) in wanted]

    def reseed(self, salt: int, kept: Container[str]) -> None:
        """Seeds each generator from its own state: those that ranks share stay equal."""
        for path, state in self.own().items():
            if path not in kept and not isinstance(state, int | None):
                self.set_own({path: _state_of(_generator_for(state, _seed_from(state, salt)))})

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """An attribute that first changes in the block stays so, as a stream that is being read
        may count on it."""
        live = self.get(starts_a_pass=True)
        try:
            yield
        finally:
            self.set(live, undoes_others=False)


def _augments(path: str) -> bool:
    """Whether the generator at `path` makes batches, and has no say in their order."""
    return path.startswith(("dataset.", "collate_fn."))


def states_of(mark: Mark) -> States:
    of_torch, python, numpy, own, scalars = mark
    states = {"global": _plain_globals(of_torch, python, numpy), "own": own}
    return states if scalars is None else states | {"changed": {"scalars": scalars}}


def global_states() -> States:
    return _plain_globals(_get_torch_state(), PYTHON.state(), NUMPY.state())


def _plain_globals(of_torch: torch.Tensor, python: Any, numpy: Any) -> States:
    return {"torch": of_torch.numpy().tobytes(), "python": python, "numpy": numpy}


def probe_globals() -> object:
    """It changes with each draw from a global generator."""
    return _state_of(torch.default_generator), PYTHON.probe(), NUMPY.probe()


def set_global_states(states: Mapping[str, Any]) -> None:
    _set_state(torch.default_generator, states["torch"])
    if "python" in states:
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])


def seed_of_pass(generator: torch.Generator | None, number: int) -> int:
    """A seed that follows from the loader's generator, which is left as it is."""
    source = generator or torch.default_generator
    copy = torch.Generator(source.device).set_state(source.get_state())
    drawn = int(torch.randint(2**32, (), generator=copy, device=source.device))
    return random.Random(number << 32 | drawn).getrandbits(32)


Seeds = Sequence[int]
"""One seed each for torch, Python and NumPy."""


def seeds_from(seed: int) -> Seeds:
    """Seeds that give torch, Python and NumPy three different streams."""
    seed %= 2**32
    return seed, seed + 2**32, seed ^ 0x5BD1E995


def seeds_from_states(salt: int) -> Seeds:
    """A seed from each global generator's state: those that ranks share stay equal."""
    states = global_states()
    return [_seed_from(states[name], salt) for name in ("torch", "python", "numpy")]


def _seed_from(state: object, salt: int) -> int:
    return random.Random(f"{salt} {state!r}").getrandbits(32)


def seed_globals(seeds: Seeds) -> None:
    torch.default_generator.manual_seed(seeds[0])
    random.seed(seeds[1])
    np.random.seed(seeds[2] % 2**32)


@contextmanager
def seeded(seeds: Seeds) -> Iterator[None]:
    """What is drawn inside owes nothing to training's draws, and leaves them as they are."""
    live = _get_torch_state(), PYTHON.state(), NUMPY.state()
    seed_globals(seeds)
    try:
        yield
    finally:
        torch.default_generator.set_state(live[0])
        random.setstate(live[1])
        np.random.set_state(live[2])


def _slots(root: object) -> Iterator[tuple[str, Any, Any]]:
    """The path, container and key of each generator and number, nearest first."""
    defaults = torch.default_generator, vars(random)["_inst"], vars(np.random.mtrand)["_rand"]
    seen = {id(root), *map(id, defaults)}
    holders = deque([("", root, 0, True)])
    for _ in range(MOST_HOLDERS):
        if not holders:
            return
        path, holder, depth, decides = holders.popleft()
        members, keys = _members(holder)
        numbers = _numbers(holder) if decides else ()
        for key in keys:
            value, name = members[key], str(key)
            if id(value) in seen:
                continue
            if _is_generator(value, name) or (name in numbers and type(value) is int):
                yield path + name, members, key
            elif depth < DEEPEST and _may_hold_generators(value):
                seen.add(id(value))
                is_part = decides and name in _DECIDE_THE_ORDER
                holders.append((f"{path}{name}.", value, depth + 1, is_part))


def _members(holder: Any) -> tuple[Any, list[Any]]:
    if type(holder) in (list, tuple):
        return holder, list(range(len(holder)))
    if type(holder) is dict:
        return holder, list(holder)
    members = getattr(holder, "__dict__", {})
    if issubclass(type(holder), DataLoader):
        return members, [name for name in LOADER_PARTS if name in members]
    if type(epoch := getattr(type(holder), "epoch", None)) is int:
        members = ChainMap(members, {"epoch": epoch})
    return members, list(members)


def _numbers(holder: object) -> tuple[str, ...]:
    seed = ("seed",) if issubclass(type(holder), DistributedSampler) else ()
    return "epoch", "initial_seed", *seed  # The second is that of Accelerate's sampler.


def _is_generator(value: Any, name: str) -> bool:
    if value is None:
        return name.endswith(("generator", "rng"))
    if type(value) is torch.Generator:
        return value.device.type == "cpu"  # A forked worker cannot reach the others.
    return issubclass(type(value), _GENERATORS) and type(value) is not random.SystemRandom


def _may_hold_generators(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return len(value) <= LONGEST_CONTAINER
    skipped = (type, ModuleType, FunctionType, torch.Tensor)
    return type(value).__dictoffset__ != 0 and not issubclass(type(value), skipped)


def _state_of(value: object) -> object:
    match value:
        case torch.Generator():
            return value.get_state().numpy().tobytes()
        case random.Random():
            return value.getstate()
        case np.random.Generator():
            return listed(value.bit_generator.state)
        case np.random.RandomState():
            return listed(value.get_state(legacy=False))
    return value


def _generator_for(state: object, seed: int = 0) -> object:
    if not isinstance(state, Mapping):
        return (
            random.Random(seed) if isinstance(state, tuple) else torch.Generator().manual_seed(seed)
        )
    bits = getattr(np.random, state["bit_generator"])(seed)
    return np.random.RandomState(bits) if "has_gauss" in state else np.random.Generator(bits)


def _set_state(generator: object, state: Any) -> None:
    match generator:
        case torch.Generator() if isinstance(state, bytes):
            generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        case torch.Generator() | np.random.RandomState():
            generator.set_state(state)
        case random.Random():
            generator.setstate(state)
        case np.random.Generator():
            generator.bit_generator.state = state
