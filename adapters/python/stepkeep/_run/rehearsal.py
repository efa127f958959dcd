"""During `stepkeep rehearse`, tells the command of live objects that nothing tracks.

src/run/rehearsal.hpp describes the variable and the note.
"""

import gc
import hashlib
import inspect
import json
import os
import random
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .._codec.arrays import is_instance, local_part

_GENERATORS = [
    ("random", "Random"),
    ("numpy.random", "Generator"),
    ("numpy.random", "RandomState"),
    ("torch", "Generator"),
]
_LOADER, _MODULE = ("torch.utils.data", "DataLoader"), ("torch.nn", "Module")
_ITERATOR = ("torch.utils.data.dataloader", "_BaseDataLoaderIter")
_OPTIMIZER = ("torch.optim", "Optimizer")
_ALWAYS_STATEFUL = [
    _OPTIMIZER,
    ("torch.optim.lr_scheduler", "LRScheduler"),
    ("torch.amp", "GradScaler"),
]


class Rehearsal:
    """It keeps the objects that it has seen alive, so it exists only during a rehearsal."""

    def __init__(self, variable: str) -> None:
        self._folder = Path(variable)
        self.last_step = max(json.loads((self._folder / ".plan").read_bytes())["saves"])
        self.tracked: list[Any] = []
        self._at_start: dict[int, tuple[Any, str]] | None = None

    def expect_epochs(self) -> None:
        (self._folder / ".has-epochs").touch()

    def begin(self) -> None:
        self._at_start = {id(each): (each, _digest(each)) for each in _live_objects()}

    def report(self, rank: int) -> None:
        """Once, as training ends."""
        at_start, self._at_start = self._at_start, None
        if at_start is None:
            return
        notes = []
        for each in _without_parts(_untracked(_live_objects(), self.tracked)):
            _, start = at_start.get(id(each), (None, ""))
            # Libraries hold idle generators, and programs frozen models.
            if not _is_any(each, *_GENERATORS, _MODULE) or start not in ("", _digest(each)):
                notes.append({"what": _describe(each), "rank": rank, "start": start})
        draft = self._folder / f".{os.urandom(8).hex()}"
        draft.write_text(json.dumps({"untracked": notes}))
        draft.rename(draft.with_name(draft.name[1:]))


def _classes(*names: tuple[str, str]) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in names)
    return tuple(filter(None, found))


def _is_any(value: object, *names: tuple[str, str]) -> bool:
    return issubclass(type(value), _classes(*names))  # `isinstance` would wake lazy proxies.


def _live_objects() -> list[Any]:
    """The collector lists neither generators of C code nor the variables of running functions."""
    kinds = _classes(*_GENERATORS, *_ALWAYS_STATEFUL, _LOADER, _ITERATOR, _MODULE)
    gc.collect()
    objects = gc.get_objects()
    objects += gc.get_referents(*objects)
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        objects += frame.f_locals.values()
    return list({id(each): each for each in objects if issubclass(type(each), kinds)}.values())


def _digest(value: Any) -> str:
    """Of a generator's state, or of a sample of a module's weights."""
    if _is_any(value, _ITERATOR, _LOADER, *_ALWAYS_STATEFUL):
        return ""
    if _is_any(value, _MODULE):
        tensors = [local_part(each).detach() for each in _own_tensors(value)]
        state: Any = [each.flatten()[:64].tolist() for each in (*tensors[:2], *tensors[-2:])]
    elif is_instance(value, "torch", "Generator"):
        state = value.get_state().tolist()
    elif is_instance(value, "numpy.random", "Generator"):
        state = value.bit_generator.state
    elif is_instance(value, "numpy.random", "RandomState"):
        state = value.get_state(legacy=False)
    elif isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        state = value.getstate()
    else:
        return ""
    return hashlib.sha256(repr(state).encode()).hexdigest()


def _own_tensors(module: Any) -> list[Any]:
    torch = sys.modules["torch"]
    parameters = module.parameters() if "_modules" in vars(module) else ()
    is_lazy = torch.nn.parameter.is_lazy
    return [each for each in parameters if not (is_lazy(each) or each.is_meta or each.is_sparse)]


def _parts(value: Any) -> Iterable[Any]:
    """What is taken to be saved along with `value`."""
    if hasattr(type(value), "_saved_objects"):  # An item of a trainer's adapter.
        return list(value._saved_objects())
    if any(
        kind.__name__ == "Trainer" or kind.__name__.endswith("Loop") for kind in type(value).__mro__
    ):
        return ()  # Whatever holds one does not save all that it leads to.
    if _is_any(value, _MODULE):
        return [*value.children(), *_own_tensors(value)]
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return value[:1000]
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        return ()
    if _is_any(value, _OPTIMIZER):  # It saves the one that it wraps, and not its parameters.
        return [getattr(value, "optimizer", None)]
    members = dict(getattr(value, "__dict__", {}))
    if not hasattr(value, "param_groups"):
        members.pop("optimizer", None)  # A scheduler does not save it.
    return members.values()


def _reach(roots: Iterable[Any], depth: int = 6) -> dict[int, Any]:
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(depth):
        new = {id(each): each for each in level if id(each) not in found}
        found |= new
        level = [part for each in new.values() for part in _parts(each)]
    return found


def _untracked(live: list[Any], tracked: list[Any]) -> Iterator[Any]:
    defaults = [
        vars(random)["_inst"],
        getattr(vars(tempfile)["_name_sequence"], "_rng", None),
        getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None),
        getattr(sys.modules.get("torch"), "default_generator", None),
        *getattr(sys.modules.get("torch.cuda"), "default_generators", ()),
    ]
    covered = _reach(tracked) | {id(each): each for each in defaults}
    placed = {id(each.dataset) for each in covered.values() if _is_any(each, _LOADER)}
    in_use = {id(each._dataset) for each in live if _is_any(each, _ITERATOR)}
    for each in live:
        if id(each) in covered or _is_any(each, _ITERATOR):
            continue
        if _is_any(each, _OPTIMIZER) and id(getattr(each, "optimizer", each)) in covered:
            continue  # A framework's wrapper.
        if _is_any(each, _LOADER):
            is_stateful = id(each.dataset) in in_use or _shuffles(each)
            if is_stateful and id(each.dataset) not in placed:
                placed.add(id(each.dataset))
                yield each
        elif not _is_any(each, _MODULE) or any(id(t) not in covered for t in _own_tensors(each)):
            yield each


def _without_parts(objects: Iterable[Any]) -> list[Any]:
    """A model's layers, or a loader's generator, are not named apart from it."""
    objects = list(objects)
    parts = _reach(part for each in objects for part in _parts(each))
    return [each for each in objects if id(each) not in parts]


def _shuffles(loader: Any) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return "Random" in type(sampler).__name__ or bool(getattr(sampler, "shuffle", False))


def _describe(value: Any) -> str:
    kind = type(value)
    if _is_any(value, _LOADER):
        return f"a {kind.__name__}{' that shuffles' if _shuffles(value) else ''}"
    if _is_any(value, _MODULE):
        return f"a {kind.__name__} whose weights change"
    public = [part for part in kind.__module__.split(".") if not part.startswith("_")]
    return f"a {'.'.join([*public, kind.__name__])}"
