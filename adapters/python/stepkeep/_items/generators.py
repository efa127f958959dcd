"""Random number generators.

The item "rng" has torch's as tensors named after their devices, as LibTorch's item has. Its value
holds Python's and NumPy's, which LibTorch passes over.
"""

import importlib.util
import random
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from .._binding.abi import Sharing
from .._binding.errors import StateMismatchError
from .._codec.arrays import is_instance
from .._codec.plain import plain
from .._codec.tree import Encoder, decode
from .objects import TreeItem
from .state import Item, RankChange, Saved, State

_ADVICE = 'skip "rng" to go on with other random numbers'
_ACCELERATORS = ("cuda", "xpu")


@dataclass
class GeneratorStates:
    """The states of the default generators, of which any may be absent."""

    python: Any = None
    """As from `random.getstate()`."""
    numpy: Any = None
    """As from `numpy.random.get_state()`, in either form."""
    torch: Mapping[str, Any] = field(default_factory=dict)
    """Byte tensors, under "cpu", "cuda:0" and so on."""


def _in_use(torch: Any, kind: str) -> list[Any]:
    """The devices' generators, less those of GPUs on which this process has no context."""
    generators = list(getattr(torch, kind).default_generators)
    if kind != "cuda":
        return generators
    return [each for each in generators if torch._C._cuda_hasPrimaryContext(each.device.index)]


def _live_states() -> GeneratorStates:
    """Reads the default generators, without importing a library or starting an accelerator."""
    states = GeneratorStates(python=random.getstate())
    if "numpy" in sys.modules:
        states.numpy = sys.modules["numpy"].random.get_state(legacy=False)
    if torch := sys.modules.get("torch"):
        generators = [torch.default_generator]
        for kind in _ACCELERATORS:
            if getattr(torch, kind).is_initialized():
                generators += _in_use(torch, kind)
        states.torch = {str(each.device): each.get_state() for each in generators}
    return states


def _try_state(name: str, attempt: Callable[[], object]) -> None:
    try:
        attempt()
    except (ValueError, TypeError, LookupError, RuntimeError, OverflowError) as error:
        raise StateMismatchError(
            f"the generator {name!r} rejects its saved state ({error}); {_ADVICE}"
        ) from error


class DefaultGenerators(Item):
    """A generator that the checkpoint lacks is left as it is."""

    sharing = Sharing.PER_RANK

    def __init__(self, source: Callable[[], GeneratorStates] = _live_states) -> None:
        self._source = source

    def capture(self, state: State) -> None:
        states = self._source()
        value = {"python": states.python, "numpy": states.numpy}
        state.set_value(Encoder().encode(plain(value)))
        for name, tensor in states.torch.items():
            state.add(name, tensor)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        value = decode(saved.value) or {}
        if not isinstance(value, dict):
            raise StateMismatchError(f"something other than generators was saved; {_ADVICE}")
        steps = _check_torch(saved, targets)
        if python := value.get("python"):
            _try_state("python", lambda: random.Random(0).setstate(_as_tuples(python)))
            steps.append(lambda: random.setstate(_as_tuples(python)))
        if (state := value.get("numpy")) and importlib.util.find_spec("numpy"):
            import numpy

            state = tuple(state) if isinstance(state, list) else state
            spare = numpy.random.RandomState(type(numpy.random.get_bit_generator())(0))
            _try_state("numpy", lambda: spare.set_state(state))
            steps.append(lambda: numpy.random.set_state(state))
        return lambda: [step() for step in steps]

    def reshard(self, first: Callable[[], Any], change: RankChange) -> bool:
        seeds = random.Random(change.seed)  # Each library gets another stream.
        random.seed(seeds.getrandbits(64))
        for_numpy, for_torch = seeds.getrandbits(64), seeds.getrandbits(63)
        if numpy := sys.modules.get("numpy"):
            numpy.random.set_state(_seeded(numpy.random.get_bit_generator(), for_numpy))
        if torch := sys.modules.get("torch"):
            torch.manual_seed(for_torch)
        return False


def _seeded(bits: Any, seed: int) -> Any:
    """The state that a bit generator of NumPy's starts with."""
    return type(bits)(seed).state


def _as_tuples(state: Any) -> Any:
    version, words, gauss = state
    return version, tuple(words), gauss


def _check_torch(saved: Saved, targets: State) -> list[Callable[[], object]]:
    generators = _torch_generators(list(saved.specs))
    steps: list[Callable[[], object]] = []
    for name in saved.specs:
        if name not in generators:
            targets.ignore(name)
            continue
        import torch

        generator = generators[name]
        state = torch.tensor(list(saved.read(name)), dtype=torch.uint8, device="cpu")
        _try_state(name, partial(torch.Generator(generator.device).set_state, state))
        targets.add(name, state)
        steps.append(partial(generator.set_state, state))
    return steps


def _torch_generators(saved_names: list[str]) -> dict[str, Any]:
    """This machine's generators that have a saved state, under the saved name. A rank may have
    been given another device since."""
    if not saved_names or not importlib.util.find_spec("torch"):
        return {}
    import torch

    generators = {"cpu": torch.default_generator}
    for kind in _ACCELERATORS:
        backend = getattr(torch, kind)
        names = [name for name in saved_names if name.startswith(f"{kind}:")]
        if not names or not backend.is_available():
            continue
        backend.init()
        live = _in_use(torch, kind)
        if len(names) != len(live):
            live = [each for each in backend.default_generators if str(each.device) in names]
        if len(names) != len(live):
            raise StateMismatchError(
                f"the count of accelerator devices is {len(names)} in the checkpoint and "
                f"{len(backend.default_generators)} here; {_ADVICE}"
            )
        generators.update(zip(sorted(names, key=lambda name: (len(name), name)), live, strict=True))
    return generators


class _GeneratorItem(TreeItem):
    sharing = Sharing.PER_RANK

    def __init__(
        self,
        kind: str,
        get: Callable[[], Any],
        put: Callable[[Any], object],
        seed: Callable[[int], object],
    ) -> None:
        super().__init__(get, put)
        self.contract, self._seed = {"type": kind}, seed

    def reshard(self, first: Callable[[], Any], change: RankChange) -> bool:
        self._seed(change.seed)
        return False


def generator_item(value: Any) -> Item | None:
    """The item for a generator of your own, if `value` is one."""
    if isinstance(value, random.Random):
        return _GeneratorItem("Random", value.getstate, value.setstate, value.seed)
    if is_instance(value, "torch", "Generator"):
        return _GeneratorItem(
            value.device.type, value.get_state, value.set_state, value.manual_seed
        )
    if is_instance(value, "numpy.random", "RandomState"):
        bits, get, put = (
            value._bit_generator,
            partial(value.get_state, legacy=False),
            value.set_state,
        )
    elif is_instance(value, "numpy.random", "Generator"):
        bits = value.bit_generator
        get, put = partial(getattr, bits, "state"), partial(setattr, bits, "state")
    else:
        return None
    return _GeneratorItem(type(bits).__name__, get, put, lambda seed: put(_seeded(bits, seed)))
