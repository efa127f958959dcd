"""The places in which training can change something. Each remembers what it held at first.

A change has a key: `model.count` for an attribute, and `model.history[:]` for what a container, an
array or a generator holds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from operator import is_
from typing import Any

from .._binding.errors import StateMismatchError
from .._codec import arrays
from .._codec.scalars import Kinds, has_only
from .._items.state import digest_of
from . import kinds
from .assignments import per_class
from .values import ABSENT, HANDLE, Changes, NewBuffer

CONTENTS = "[:]"
_LARGEST_COPY = 1 << 16  # Bytes.


class Place(ABC):
    def __init__(self, path: str, live: Any) -> None:
        self.path, self.live = path, live

    @abstractmethod
    def changed(self) -> list[str]:
        """The keys whose values differ from the first."""

    @abstractmethod
    def keys(self) -> list[str]:
        """All that it has."""

    @abstractmethod
    def get(self, key: str) -> Any: ...

    @abstractmethod
    def put(self, key: str, value: Any) -> None: ...

    @abstractmethod
    def first(self, key: str) -> Any:
        """What `put` takes to undo the change. ABSENT for contents of which it has no copy."""


@per_class
def _hidden_in(kind: type) -> frozenset[str]:
    return kinds.names_of_frameworks(kind) | kinds.names_saved_by(kind)


class Attributes(Place):
    """Those of an object, but for its framework's, and those that it saves itself."""

    def __init__(self, path: str, live: Any) -> None:
        super().__init__(path, live)
        self._hidden = _hidden_in(type(live))
        self.firsts = self.members()

    def members(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in kinds.members_of(self.live).items()
            if name not in self._hidden and "." not in name
        }

    def changed(self) -> list[str]:
        now, firsts = self.members(), self.firsts
        return [
            f"{self.path}.{name}"
            for name in firsts | now
            if not kinds.is_same(firsts.get(name, ABSENT), now.get(name, ABSENT))
        ]

    def keys(self) -> list[str]:
        return [f"{self.path}.{name}" for name, each in self.members().items() if _is_value(each)]

    def name_in(self, key: str) -> str:
        return key[len(self.path) + 1 :]

    def get(self, key: str) -> Any:
        return self.members().get(self.name_in(key), ABSENT)

    def first(self, key: str) -> Any:
        return self.firsts.get(self.name_in(key), ABSENT)

    def put(self, key: str, value: Any) -> None:
        """It passes by `__setattr__` and properties, whose effects are saved by themselves."""
        name = self.name_in(key)
        if name in kinds.slots_of(type(self.live)):
            if value is not ABSENT:
                object.__setattr__(self.live, name, value)
            elif hasattr(self.live, name):
                object.__delattr__(self.live, name)
        elif value is ABSENT:
            vars(self.live).pop(name, None)
        else:
            vars(self.live)[name] = value


def _is_value(member: Any) -> bool:
    return kinds.is_atom(member) or isinstance(member, tuple | frozenset)


class ModuleAttributes(Attributes):
    """With the parameters and buffers that no state dict saves."""

    def __init__(self, path: str, live: Any, *, is_tracked: bool) -> None:
        self._is_tracked = is_tracked
        super().__init__(path, live)
        # Pruning and the old weight_norm compute a weight anew before each forward pass.
        hooks = (getattr(each, "__dict__", {}) for each in live._forward_pre_hooks.values())
        if computed := {one for each in hooks for one in each.values() if isinstance(one, str)}:
            self._hidden |= computed
            self.firsts = self.members()
        self._count = len(vars(live))

    def members(self) -> dict[str, Any]:
        module = self.live
        members = super().members()
        if not self._is_tracked:
            return members | dict(module._parameters.items()) | dict(module._buffers.items())
        unsaved = module._non_persistent_buffers_set
        return members | {name: each for name, each in module._buffers.items() if name in unsaved}

    def changed(self) -> list[str]:
        own, firsts = vars(self.live), self.firsts
        is_as_at_first = (
            len(own) == self._count
            and self._is_tracked
            and not own["_non_persistent_buffers_set"]
            and all(map(is_, map(own.get, firsts), firsts.values()))
        )
        return [] if is_as_at_first else super().changed()

    def get(self, key: str) -> Any:
        name, value = self.name_in(key), super().get(key)
        return NewBuffer(value) if name in self.live._buffers and name not in self.firsts else value

    def put(self, key: str, value: Any) -> None:
        name, module = self.name_in(key), self.live
        if isinstance(value, NewBuffer):
            module.register_buffer(name, value.tensor, persistent=not self._is_tracked)
        elif name in module._buffers or name in module._parameters:
            delattr(module, name) if value is ABSENT else setattr(module, name, value)
        else:
            super().put(key, value)


class RequiresGrad(Place):
    def __init__(self, path: str, live: Any) -> None:
        super().__init__(path, live)
        self._first = live.requires_grad

    def changed(self) -> list[str]:
        return [] if self.live.requires_grad is self._first else [f"{self.path}.requires_grad"]

    def keys(self) -> list[str]:
        return []

    def get(self, key: str) -> Any:
        return self.live.requires_grad

    def first(self, key: str) -> Any:
        return self._first

    def put(self, key: str, value: Any) -> None:
        self.live.requires_grad_(value)


class Contents(Place):
    """What has one key, and is filled in place."""

    def keys(self) -> list[str]:
        return [self.path + CONTENTS]


class Container(Contents):
    def __init__(self, path: str, live: Any) -> None:
        super().__init__(path, live)
        self.firsts = self.get("")
        self._restored: set[Any] = set()  # A dict's labels, which stay among its changes.

    def changed(self) -> list[str]:
        first, live = self.firsts, self.live
        if isinstance(live, set | bytearray):
            is_same = first == live
        else:
            pairs = [(first, live)]
            if isinstance(live, dict):
                pairs.append((first.values(), live.values()))
            is_same = len(first) == len(live) and all(
                all(map(is_, *pair)) or all(map(kinds.is_same, *pair)) for pair in pairs
            )
        return [] if is_same else self.keys()

    def get(self, key: str) -> Any:
        if isinstance(self.live, dict):
            return dict(self.live.items())
        return next((each for each in (set, bytearray) if isinstance(self.live, each)), list)(
            self.live
        )

    def first(self, key: str) -> Any:
        return self.firsts

    def changes_in(self, members: dict[Any, Any]) -> dict[Any, Any] | None:
        """What turns the first members into these. None if their order is another."""
        firsts = self.firsts
        if not firsts:
            return members
        kept = [label for label in firsts if label in members]
        if kept != list(islice(members, len(kept))):
            return None
        return dict.fromkeys((label for label in firsts if label not in members), ABSENT) | {
            label: each
            for label, each in members.items()
            if label in self._restored or not kinds.is_same(firsts.get(label, ABSENT), each)
        }

    def put(self, key: str, value: Any) -> None:
        live = self.live
        if isinstance(live, dict) != isinstance(value, dict | Changes):
            raise StateMismatchError(f"{self.path} was saved as a {type(value).__name__}")
        if isinstance(value, Changes):
            self._restored = set(value.members)
            value = {
                label: each
                for label, each in (self.firsts | value.members).items()
                if each is not ABSENT
            }
        elif isinstance(value, dict):
            self._restored = set() if value is self.firsts else set(value)
        if isinstance(live, dict):
            before = dict(live)
            live.clear()
            if type(live) is dict and has_only(Kinds.SCALAR, value.values()):
                live.update(value)
                return
            for name, each in value.items():
                if (kept := before.get(name, HANDLE) if each is HANDLE else each) is not HANDLE:
                    live[name] = kept
        else:
            live.clear()
            live.update(value) if isinstance(live, set) else live.extend(value)


class Array(Contents):
    def __init__(self, path: str, live: Any) -> None:
        """Raises UnsupportedError for one that cannot be stored."""
        super().__init__(path, live)
        self.is_in_an_item = False
        """Whether a `state_dict` has been seen to hold it."""
        self._digest = digest_of(live)
        self._copy = ABSENT
        if live.nbytes <= _LARGEST_COPY:
            self._copy = live.detach().clone() if arrays.is_tensor(live) else live.copy()

    def changed(self) -> list[str]:
        if self.is_in_an_item or kinds.is_borrowed(self.live):
            return []
        return [] if digest_of(self.live) == self._digest else self.keys()

    def get(self, key: str) -> Any:
        return self.live

    def first(self, key: str) -> Any:
        return self._copy

    def put(self, key: str, value: Any) -> None:
        live = self.live
        is_tensor = arrays.is_tensor(live)
        if not arrays.is_array(value) or arrays.is_tensor(value) != is_tensor:
            raise StateMismatchError(f"{self.path} was saved as a {type(value).__name__}")
        if (live.shape, live.dtype) != (value.shape, value.dtype):
            if not is_tensor or arrays.is_parameter(live):
                raise StateMismatchError(
                    f"{self.path} was saved as {value.dtype} {list(value.shape)}, and is "
                    f"{live.dtype} {list(live.shape)}"
                )
            live.data = value.detach().to(live.device)
        elif is_tensor:
            import torch

            with torch.inference_mode() if live.is_inference() else nullcontext():
                # torch refuses to write along an expanded dimension, whose elements are all one.
                part = tuple(slice(None if stride else 1) for stride in live.stride())
                target, source = live.detach(), value.detach()
                target[part].copy_(source[part]) if 0 in live.stride() else target.copy_(source)
        else:
            live[...] = value


class OwnState(Contents):
    """A generator, or an object with a `state_dict`. It is stored whether it has changed or not."""

    def __init__(
        self, path: str, live: Any, get: Callable[[], Any], put: Callable[[Any], object]
    ) -> None:
        super().__init__(path, live)
        self._get, self._put = get, put

    def changed(self) -> list[str]:
        return self.keys()

    def get(self, key: str) -> Any:
        return self._get()

    def first(self, key: str) -> Any:
        return ABSENT

    def put(self, key: str, value: Any) -> None:
        self._put(value)


def optimizer_state(path: str, optimizer: Any) -> OwnState:
    """Its groups are containers like any other, so an option that only the program has changed
    stays the program's."""

    def first_rates() -> list[float]:
        return [
            float(each["initial_lr"]) for each in optimizer.param_groups if "initial_lr" in each
        ]

    def put(state: dict[str, Any]) -> None:
        saved, live = state.pop("initial_lr", []), first_rates()
        if saved and live and saved != live:
            raise StateMismatchError(
                f"the rate of {path} was {saved} and is now {live}. To change a scheduled rate, track "
                "the optimizer and its scheduler by themselves"
            )
        groups = optimizer.param_groups
        optimizer.load_state_dict(optimizer.state_dict() | state)
        optimizer.param_groups = groups

    def get() -> dict[str, Any]:
        state = {key: each for key, each in optimizer.state_dict().items() if key != "param_groups"}
        return state | {"initial_lr": first_rates()}

    return OwnState(path, optimizer, get, put)


def labelled(container: Any) -> Iterator[tuple[str, Any]]:
    """The members that are no atoms, each with what its path ends in."""
    members = container.values() if isinstance(container, dict) else container
    if isinstance(container, set | bytearray) or kinds.ATOMS.issuperset(map(type, members)):
        return
    labels = container if isinstance(container, dict) else range(len(container))
    for index, (label, member) in enumerate(zip(labels, members, strict=True)):
        yield f"[{label!r}]" if kinds.is_atom(label) else f"[#{index}]", member
