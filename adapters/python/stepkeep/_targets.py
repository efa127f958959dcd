"""Chooses where each saved array of a tree goes: into its live self if it can, else a new one."""

import bisect
from collections.abc import Mapping
from typing import Any

from . import _arrays
from ._errors import StateMismatchError
from ._state import Json, Saved, State
from ._views import Spec, Unstorable, span_of, spec_of


class Targets:
    def __init__(self, saved: Saved, state: State, live: Mapping[str, Any]) -> None:
        self._saved = saved
        self._state = state
        self._live = live
        self._chosen: dict[str, Any] = {}
        self._claimed: list[tuple[int, int]] = []  # Ranges of addresses, in order.

    def resolve(self, reference: Json, like: Any = None, device: object = None) -> Any:
        """The array for a reference in the saved tree. A new tensor is put on `device`, and laid
        out as `like` is."""
        name = reference.get("$tensor", reference.get("$array"))
        if name not in self._chosen:
            saved, live = self._saved.spec(name), self._live.get(name)
            if live is None or not self._claim(name, live, saved, "$tensor" in reference):
                live = _allocate(reference, name, saved, live if like is None else like, device)
            self._state.add(name, live)
            self._chosen[name] = live
        return self._chosen[name]

    def _claim(self, name: str, live: Any, saved: Spec, was_tensor: bool) -> bool:
        is_tensor = _arrays.is_tensor(live)
        if is_tensor and live.requires_grad and live.is_leaf:
            return True  # An optimizer may hold it. The library refuses it if it does not fit.
        view = self._state.describe(name, live)
        if is_tensor != was_tensor or spec_of(view.layout) != saved or _arrays.is_read_only(live):
            return False
        if is_tensor and live.requires_grad:
            return False
        # Elements that share memory now need not have done so when they were saved.
        span = span_of(view)
        if span is None:
            return False
        place = bisect.bisect(self._claimed, span)
        neighbours = self._claimed[max(place - 1, 0) : place + 1]
        if any(start < span[1] and span[0] < end for start, end in neighbours):
            return False
        self._claimed.insert(place, span)
        return True


def _allocate(reference: Json, name: str, saved: Spec, like: Any, device: Any) -> Any:
    try:
        if "$tensor" not in reference:
            return _arrays.allocate(saved)
        from . import _torch_tensors

        like = like if _arrays.is_tensor(like) else None
        if device is None and like is not None:
            device = like.device
        device = device or _torch_tensors.device_like(reference.get("device", "cpu"))
        return _torch_tensors.allocate(saved, device, like)
    except Unstorable as reason:
        raise StateMismatchError(f"the saved tensor {name!r} {reason}") from None
