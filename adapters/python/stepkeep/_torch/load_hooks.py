"""What a module's load hooks make of saved weights that do not fit it as they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .._binding.errors import StateMismatchError
from .._codec.saved import NewArrays, SavedItem
from .module_index import ModuleIndex
from .module_loading import is_stock_loader, loader_of

Tensors = dict[str, torch.Tensor]


@dataclass
class Conversion:
    sources: Tensors = field(default_factory=dict)
    """The saved tensors that the hooks take, by their saved names."""
    keys: dict[str, str] = field(default_factory=dict)
    """The key under which `load_state_dict` expects each of them."""
    made: set[str] = field(default_factory=set)
    """The names of the live tensors that the hooks give a value."""


def plan_conversion(module: torch.nn.Module, saved: SavedItem) -> Conversion:
    """Runs the hooks once without letting any weight change, if the saved names or shapes differ."""
    if torch.__future__.get_swap_module_params_on_conversion() or not _has_hooks(module):
        return Conversion()
    index, state_dict = ModuleIndex(module), module.state_dict(keep_vars=True)
    keys = {index.plain_name(key): key for key in state_dict}
    live = {name: state_dict[key] for name, key in keys.items() if "_extra_state" not in name}
    if not all(map(_is_plain, (*live.values(), *module.parameters(), *module.buffers()))):
        return Conversion()  # Sharded, quantized and lazy tensors can have no stand-ins.
    fitting = {
        name
        for name, spec in saved.specs.items()
        if name in live and spec.shape == live[name].shape
    }
    odd = [name for name in saved.specs if name not in fitting and "_extra_state" not in name]
    if not odd and fitting == live.keys():
        return Conversion()

    arrays, prefixes = NewArrays(saved, "torch"), _wrapped_prefixes(module, index)
    sources = {name: arrays.tensor(name) for name in odd}
    keys |= {name: _key_of(name, prefixes) for name in odd if name not in keys}
    # Memory that nobody touches costs nothing.
    stand_ins = {name: torch.empty(live[name].shape, dtype=live[name].dtype) for name in fitting}
    given = {keys[name]: tensor for name, tensor in (stand_ins | sources).items()}
    results: list[Any] = []  # An overridden `load_state_dict` need not return it.
    try:
        with (
            module.register_load_state_dict_post_hook(lambda _, keys: results.append(keys)),  # type: ignore[no-untyped-call]
            _stand_ins_for_weights(module),
            _HeldWrites(live) as writes,
        ):
            loader_of(module)(given)
            written = writes.written(module.state_dict(keep_vars=True), keys)
    except (RuntimeError, KeyError, ValueError, AssertionError):
        return Conversion()  # The hooks cannot convert them, so the library names what differs.
    if not results:
        return Conversion()
    refused = set(results[-1].unexpected_keys)
    made = written - fitting
    taken = [
        name for name in odd if keys[name] not in refused and (name in made or name not in live)
    ]
    if renamed := refused - given.keys():
        raise StateMismatchError(
            f"the module's load hooks give tensors that it lacks: {', '.join(sorted(renamed))}"
        )
    return Conversion(
        {name: sources[name] for name in taken}, {name: keys[name] for name in taken}, made
    )


def _has_hooks(module: torch.nn.Module) -> bool:
    stock = torch.nn.Module._load_from_state_dict
    return not is_stock_loader(module) or any(
        each._load_state_dict_pre_hooks or type(each)._load_from_state_dict is not stock
        for each in module.modules()
    )


def _is_plain(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout == torch.strided and not (value.is_meta or value.is_inference())


def _wrapped_prefixes(module: torch.nn.Module, index: ModuleIndex) -> dict[str, str]:
    """From each submodule's plain prefix to the one that it has inside its wrappers."""
    paths = (f"{path}." for path, _ in module.named_modules(remove_duplicate=False) if path)
    return {"": ""} | {index.plain_name(path): path for path in paths}


def _key_of(name: str, prefixes: Mapping[str, str]) -> str:
    owner = max((prefix for prefix in prefixes if name.startswith(prefix)), key=len)
    return prefixes[owner] + name[len(owner) :]


@contextmanager
def _stand_ins_for_weights(module: torch.nn.Module) -> Iterator[None]:
    """Whatever a hook writes or assigns meanwhile, the module gets its own tensors back."""
    tables = [table for each in module.modules() for table in (each._parameters, each._buffers)]
    members: list[dict[str, Any]] = [dict(table) for table in tables]
    originals = [(each, each.data) for each in (*module.parameters(), *module.buffers())]
    try:
        for tensor, _ in originals:
            tensor.data = torch.empty(tensor.shape, dtype=tensor.dtype)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data
        for table, before in zip(tables, members, strict=True):
            table.clear()
            table.update(before)


class _HeldWrites(TorchFunctionMode):
    """Notes the copies into the stand-ins in place of making them, which would take memory."""

    def __init__(self, live: Tensors) -> None:
        super().__init__()
        self._storages = {name: _storage_of(tensor) for name, tensor in live.items()}
        self._own = set(self._storages.values())
        self._copied_into: set[int] = set()
        self._alive = [tensor.data for tensor in live.values()]  # Or an address could come again.

    def written(self, after: Tensors, keys: Mapping[str, str]) -> set[str]:
        """The names of the tensors that were copied into, or replaced."""
        return {
            name
            for name, storage in self._storages.items()
            if storage in self._copied_into or _storage_of(after[keys[name]]) != storage
        }

    def __torch_function__(
        self,
        function: Callable[..., Any],
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if function is not torch.Tensor.copy_ or _storage_of(args[0]) not in self._own:
            return function(*args, **kwargs or {})
        self._copied_into.add(_storage_of(args[0]))
        return args[0]


def _storage_of(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
