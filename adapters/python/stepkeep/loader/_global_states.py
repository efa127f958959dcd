"""Reads Python's and NumPy's global generators only if they have changed.

Their own calls take longer than a small batch does. But each keeps its state inside its object, so
as long as the bytes of that object stay the same, the state that was last read is still right.
"""

import _random
import random
from collections.abc import Callable
from ctypes import c_char
from functools import cache
from typing import Any

import numpy as np

_RANDOM = vars(random)["_inst"]
_NUMPY = vars(np.random.mtrand)["_rand"]


def listed(state: Any) -> Any:
    """A state of NumPy's, as plain values."""
    if isinstance(state, dict):
        return {key: listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _memory(holder: object, kind: type) -> Any:
    """What its compiled class `kind` adds to an object. Keep `holder` alive."""
    start = object.__basicsize__
    return (c_char * (kind.__basicsize__ - start)).from_address(id(holder) + start)


def _probe_for_python(generator: random.Random) -> Callable[[], object]:
    words = _memory(generator, _random.Random)
    return lambda: (words.raw, generator.gauss_next)  # type: ignore[attr-defined]


def _probe_for_numpy(generator: Any) -> Callable[[], object]:
    """The probe gives None while the generator has another source of bits than it has now."""
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return lambda: None
    words, spare = _memory(bits, np.random.MT19937), _memory(generator, np.random.RandomState)
    return lambda: (words.raw, spare.raw) if generator._bit_generator is bits else None


@cache
def _probes_work() -> bool:
    """Whether they notice every part of a state with this Python and this NumPy."""
    ours, theirs = random.Random(0), np.random.RandomState(0)
    probes = _probe_for_python(ours), _probe_for_numpy(theirs)
    seen: list[list[object]] = []
    # The words, the place in them, the spare normal number, and only that.
    for draw in ("seed", "seed", "random", "random", "gauss", "gauss"):
        arguments = [len(seen)] if draw == "seed" else []
        getattr(ours, draw)(*arguments)
        getattr(theirs, "normal" if draw == "gauss" else draw)(*arguments)
        seen.append([probe() for probe in probes])
    return all(len(set(each)) == len(seen) for each in zip(*seen, strict=True))


class GlobalGenerator:
    def __init__(self, probe: Callable[[], object], read: Callable[[], Any]) -> None:
        """`probe` gives equal results only for equal states, or None."""
        self._probe = probe if _probes_work() else lambda: None
        self._read = read
        self._last: tuple[object, Any] = None, None

    def state(self) -> Any:
        """Callers share it, and must not change it."""
        now, (seen, state) = self._probe(), self._last
        if now is None or now != seen:
            state = self._read()
            self._last = now, state
        return state

    def probe(self) -> object:
        """It changes with each draw."""
        return self._probe() or self._read()


PYTHON = GlobalGenerator(_probe_for_python(_RANDOM), _RANDOM.getstate)
NUMPY = GlobalGenerator(_probe_for_numpy(_NUMPY), lambda: listed(_NUMPY.get_state(legacy=False)))
