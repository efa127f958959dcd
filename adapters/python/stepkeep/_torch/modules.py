"""A torch module: its state dict's tensors under their own names, and the rest as the value."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .._binding.abi import Role, Sharing
from .._binding.errors import StateMismatchError, UnsupportedError
from .._codec.structures import Builder, is_composite
from .._codec.tree import Encoder, Json, decode
from .._items.live_objects import LiveObjects
from .._items.state import Item, Saved, State
from .._items.targets import Targets
from .adapters import adapter_contract, contract_beside
from .architecture import identity_of
from .load_hooks import Conversion, plan_conversion
from .module_index import ModuleIndex, address_of
from .module_loading import loader_of

_EXTRA_STATE = "_extra_state"

Tensors = dict[str, torch.Tensor]
Extras = dict[str, tuple[str, Any]]
"""The entries that are no weights, each with its key in the state dict."""


class ModuleItem(Item):
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = self.holder = module
        self._count = 0  # Of its tensors, at the last capture.
        self._live_objects = LiveObjects()
        self._buffer_shapes = ModuleIndex(module).buffer_shapes()
        self.contract = adapter_contract(module)
        self.identity = identity_of(module)

    def capture(self, state: State) -> None:
        index = ModuleIndex(self._module)
        # A buffer that takes its shape from the data is listed in the value, so a restore makes it.
        resized = {name for name, _ in index.buffer_shapes().items() - self._buffer_shapes.items()}
        tensors, extras = None if resized else index.stock_entries(), Extras()
        if tensors is None or _EXTRA_STATE in "".join(tensors):
            tensors, extras = _divide(self._module.state_dict(), index, resized)
        else:  # A later item or a writer may assign a parameter's `data`.
            state.keep(list(map(torch.Tensor.untyped_storage, tensors.values())))
        self._add_tensors(state, index, tensors)
        if len(tensors) != self._count and adapter_contract(self._module) != self.contract:
            warnings.warn(
                "stepkeep: the module's adapters have changed since it was tracked, so a resume "
                "cannot check their settings; track it after adding them",
                stacklevel=1,
            )
        self._count = len(tensors)
        if not tensors and not extras:
            raise UnsupportedError(
                "the module shows no tensors, so its checkpoint would be empty; "
                "register its members as modules, parameters and buffers"
            )
        encoder = Encoder("state_dict()", taken=tensors)
        value = encoder.encode({name: value for name, (_, value) in extras.items()})
        self._live_objects.require_restorable(encoder)
        if extras:
            state.set_value(value)
        for name, array in encoder.arrays.items():
            state.add(name, array, Role.BUFFER if name in resized else Role.OTHER)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        index = ModuleIndex(self._module)
        buffers = index.buffers()
        resized = _resized_buffers(saved, buffers)
        may_convert = saved.weights_only and not resized
        converted = plan_conversion(self._module, saved) if may_convert else Conversion()
        state_dict = self._module.state_dict()
        tensors, extras = _divide(state_dict, index, resized)
        wanted = {name: each for name, each in tensors.items() if name not in converted.made}
        self._add_tensors(targets, index, wanted, saved)
        for name, source in converted.sources.items():
            targets.add(name, source)
        if converted.sources or converted.made:  # As from a file, whose layout has no version.
            state_dict = {
                key: value
                for key, value in state_dict.items()
                if index.plain_name(key) not in converted.made
            } | {converted.keys[name]: source for name, source in converted.sources.items()}
        extras = {name: (name, None) for name in resized} | extras
        is_a_part = self.sharing == Sharing.PARTITIONED
        read_extras = _saved_extras(saved, targets, tensors, extras, resized, is_a_part=is_a_part)
        is_inference = any(tensor.is_inference() for tensor in tensors.values())
        load_state_dict = loader_of(self._module)  # Not strict: the library compares the names.

        def load() -> None:
            # For extra state and hooks. The tensors are the live ones, which torch does not copy
            # onto themselves.
            for name, value in read_extras().items():
                if name in resized:
                    index.set_buffer(name, value)
                state_dict[extras[name][0]] = value
            with torch.inference_mode() if is_inference else nullcontext():
                load_state_dict(state_dict)

        return load

    def contract_beside(self, weights: Path) -> Json:
        return contract_beside(weights, self._module)

    def role_of(self, name: str, role: Role, saved: Saved | None) -> Role | None:
        """For a subclass to change. None leaves the tensor out. `saved` is given in a restore."""
        return role

    def parameters(self) -> dict[str, Any]:
        return ModuleIndex(self._module).parameters

    def fixed(self) -> list[Any]:
        tensors = [*self._module.parameters(), *self._module.buffers()]
        return [tensor for tensor in tensors if address_of(tensor)]

    def _add_tensors(
        self, state: State, index: ModuleIndex, tensors: Tensors, saved: Saved | None = None
    ) -> None:
        roles = {
            name: role
            for name, tensor in tensors.items()
            if (role := self.role_of(name, index.role(name, tensor), saved)) is not None
        }
        if len(roles) < len(tensors):
            tensors = {name: tensors[name] for name in roles}
        state.add_all(tensors, roles.values())


def _divide(
    state_dict: dict[str, Any], index: ModuleIndex, resized: set[str]
) -> tuple[Tensors, Extras]:
    """The entries under their plain names."""
    tensors, extras = {}, {}
    for key, value in state_dict.items():
        name = index.plain_name(key)
        is_plain = isinstance(value, torch.Tensor) and not is_composite(value)
        if is_plain and not name.endswith(_EXTRA_STATE) and name not in resized:
            tensors[name] = value
        else:
            extras[name] = (key, value)
    return tensors, extras


def _resized_buffers(saved: Saved, buffers: dict[str, Any]) -> set[str]:
    """Those that the restore makes anew. Weights alone have no value that would list them."""
    listed = saved.value if isinstance(saved.value, dict) else {}
    return {
        name
        for name, live in buffers.items()
        if name in saved.specs
        and (name in listed or (saved.weights_only and (live is None or not live.numel())))
        and (live is None or tuple(live.shape) != saved.specs[name].shape)
    }


def _saved_extras(
    saved: Saved,
    targets: State,
    tensors: Tensors,
    extras: Extras,
    resized: set[str],
    *,
    is_a_part: bool,
) -> Callable[[], dict[str, Any]]:
    """Returns what gives them, once the targets are filled."""
    if saved.weights_only:
        value: Any = {name: {"$tensor": name} for name in resized}
        for name in saved.specs:
            if _EXTRA_STATE in name:
                targets.ignore(name)
    else:
        value = {} if saved.value is None else saved.value
        if not isinstance(value, dict):
            raise StateMismatchError(
                "a module is tracked, but something else was saved under that name"
            )
        value = {
            name: entry
            for name, entry in value.items()
            if name not in tensors and (name in extras or not is_a_part)
        }
        for side, names in (("live", extras.keys() - value), ("saved", value.keys() - extras)):
            if names:
                raise StateMismatchError(
                    f"only the {side} module has {', '.join(sorted(names))}; build the model as "
                    "it was saved, or take only its weights with load_weights"
                )
    encoder = Encoder("state_dict()", taken=tensors)
    encoder.encode({name: live for name, (_, live) in extras.items()})
    chosen = Targets(saved, targets, encoder.arrays, fill_live=False)
    builder = Builder(encoder.objects)
    read = partial(decode, value, chosen.resolve, builder)
    first = read()
    for name, parts in first.items():
        live = extras[name][1]
        if (
            isinstance(live, torch.Tensor)
            and is_composite(live)
            and not name.endswith(_EXTRA_STATE)
        ):
            shape = parts.get("shape") if isinstance(parts, dict) else None
            if shape != list(live.shape):
                raise StateMismatchError(f"{name} was saved as {shape}, and is {list(live.shape)}")
    return partial(builder.finish, first, read)
