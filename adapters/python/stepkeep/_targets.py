"""Chooses where each saved array of a tree goes: into its live self if it can, else a new one."""

from collections.abc import Mapping
from typing import Any

from . import _arrays
from ._errors import StateMismatchError
from ._state import Json, Saved, State
from ._views import Spec, Unstorable


class Targets:
    def __init__(self, saved: Saved, state: State, live: Mapping[str, Any]) -> None:
        self._saved = saved
        self._state = state
        self._live = live
        self._chosen: dict[str, Any] = {}

    def resolve(self, reference: Json, like: Any = None, device: object = None) -> Any:
        """The array for a reference in the saved tree. A new tensor is put on `device`, and laid
        out as `like` is."""
        name = reference.get("$tensor", reference.get("$array"))
        if name not in self._chosen:
            saved, live = self._saved.spec(name), self._live.get(name)
            if live is None or not self._claim(name, live, saved, reference):
                live = _allocate(reference, name, saved, live if like is None else like, device)
            self._state.add(name, live)
            self._chosen[name] = live
        return self._chosen[name]

    def _claim(self, name: str, live: Any, saved: Spec, reference: Json) -> bool:
        if _arrays.is_parameter(live):
            # An optimizer may hold it, so it is never replaced for its shape: the library refuses.
            return self._saved.claims.take(live) or "parameter" in reference
        is_tensor = _arrays.is_tensor(live)
        return (
            is_tensor == ("$tensor" in reference)
            and self._state.spec(name, live) == saved
            and not (live.requires_grad if is_tensor else _arrays.is_read_only(live))
            and self._saved.claims.take(live)
        )


def _allocate(reference: Json, name: str, saved: Spec, like: Any, device: Any) -> Any:
    try:
        if "$tensor" not in reference:
            return _arrays.allocate(saved)
        from . import _torch_tensors

        like = like if _arrays.is_tensor(like) else None
        if device is None and like is not None:
            device = like.device
        device = device or _torch_tensors.device_like(reference.get("device", "cpu"))
        tensor = _torch_tensors.allocate(saved, device, like, reference.get("sharded"))
        return tensor.requires_grad_("parameter" in reference)
    except Unstorable as reason:
        raise StateMismatchError(f"the saved tensor {name!r} {reason}") from None
