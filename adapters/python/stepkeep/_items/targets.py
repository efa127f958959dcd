"""Chooses where each saved array of a tree goes: into its live self if it can, else a new one."""

from collections.abc import Mapping
from typing import Any

from .._binding.errors import StateMismatchError
from .._binding.views import Spec, Unstorable
from .._codec import arrays
from .._codec.scalars import AS_BYTES
from .._codec.tree import Json
from .state import Saved, State


class Targets:
    def __init__(
        self, saved: Saved, state: State, live: Mapping[str, Any], *, fill_live: bool
    ) -> None:
        """`fill_live` is not for state that is handed to the user's own code. What that shows may
        be a constant, or a view of its data, which it would replace and never write to."""
        self._saved = saved
        self.state = state
        self._live = live
        self._fill_live = fill_live
        self._chosen: dict[str, Any] = {}
        self._by_identity: dict[str, Any] = {}  # Under the first name that the saved array had.

    @property
    def names(self) -> set[str]:
        """Of the saved arrays that have a target."""
        return set(self._chosen)

    def resolve(self, reference: Json, like: Any = None, device: object = None) -> Any:
        """The array for a reference in the saved tree. A new tensor is put on `device`, and laid
        out as `like` is."""
        name = reference.get("$tensor", reference.get("$array"))
        if name not in self._chosen and AS_BYTES in reference:
            self._chosen[name] = self._saved.read_row(name)
            self.state.add(name, self._chosen[name])  # Some rank must take each tensor.
        if name not in self._chosen and "local" in reference:
            self._chosen[name] = self._made_of_parts(name, reference["local"], like)
            self.state.add(name, self._chosen[name])
        if name not in self._chosen:
            saved, live = self._saved.spec(name), self._live.get(name)
            identity = reference.get("same_as", name)
            if identity in self._by_identity and not arrays.is_parameter(live):
                live = self._by_identity[identity]
            elif live is None or not self._reserve(name, live, saved, reference):
                live = _allocate(reference, name, saved, live if like is None else like, device)
            self._by_identity.setdefault(identity, live)
            self.state.add(name, live)
            self._chosen[name] = live
        return self._chosen[name]

    def _made_of_parts(self, name: str, local: Json, like: Any) -> Any:
        from .._codec import shard_parts

        live = self._live.get(name)
        if arrays.is_parameter(live) and arrays.has_local_parts(live):
            return live
        like = next(filter(arrays.is_distributed, (live, like)), None)
        try:
            return shard_parts.allocate(local, name, self._saved.spec, like)
        except Unstorable as reason:
            raise StateMismatchError(f"the saved tensor {name!r} {reason}") from None

    def _reserve(self, name: str, live: Any, saved: Spec, reference: Json) -> bool:
        if arrays.is_parameter(live):
            # An optimizer may hold it, so it is never replaced for its shape: the library refuses.
            return self._saved.reserved.take(live) or "parameter" in reference
        is_tensor = arrays.is_tensor(live)
        return (
            (self._fill_live or not arrays.can_be_made(live))
            and is_tensor == ("$tensor" in reference)
            and not arrays.has_local_parts(live)
            and self.state.spec(name, live) == saved
            and not (live.requires_grad if is_tensor else arrays.is_read_only(live))
            and self._saved.reserved.take(live)
        )


def _allocate(reference: Json, name: str, saved: Spec, like: Any, device: Any) -> Any:
    try:
        if "$tensor" not in reference:
            return arrays.allocate(saved)
        from .._codec import torch_tensors

        like = like if arrays.is_tensor(like) else None
        if device is None and like is not None:
            device = like.device
        device = device or torch_tensors.device_like(reference.get("device", "cpu"))
        tensor = torch_tensors.allocate(saved, device, like, reference)
        return tensor.requires_grad_("parameter" in reference)
    except Unstorable as reason:
        raise StateMismatchError(f"the saved tensor {name!r} {reason}") from None
