"""An optimizer's value is its state dict, with names in place of positions, as LibTorch's is:

    {"param_groups": [{"lr": 0.1, "params": ["fc.weight"]}],
     "state": {"fc.weight": {"exp_avg": {"$tensor": "fc.weight.exp_avg"}}}}

A state dict that was saved with its positions is bound to the live names when it is restored.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import chain, repeat
from typing import Any

import torch
from torch.optim import Optimizer

from .._binding.abi import Role
from .._codec.torch_tensors import spec
from .._codec.tree import Encoder, Json
from .._items.parameter_names import ParameterNames
from .._items.state import Item, Saved, State
from .._items.targets import Targets
from .optimizer_checks import PARAMETER_TYPES, SavedOptimizer, is_shaped_like

# State under keys that are no parameters.
_SHARED_STATE = "shared_state"
_OWN_KEYS = ("state", "param_groups", PARAMETER_TYPES, _SHARED_STATE)


class OptimizerItem(Item):
    def __init__(self, tracked: Any, optimizer: Optimizer, items: Mapping[str, Item]) -> None:
        # Lightning's wrapper inherits the method, which would load into the wrapper itself.
        inherits = getattr(type(tracked), "load_state_dict", 0) is type(optimizer).load_state_dict
        self._tracked = optimizer if inherits else tracked
        self._optimizer = optimizer
        self._names = ParameterNames(items)
        self.contract = {"type": type(optimizer).__name__}
        self.sharing = self._names.sharing(self._tracked.param_groups)

    def capture(self, state: State) -> None:
        value, arrays, of_parameters = self._encode(self._tracked.state_dict())
        state.set_value(value)
        # A scheduler changes a tensor rate at any time, so `overlap` must not defer that.
        roles = chain(repeat(Role.OPTIMIZER_STATE, of_parameters), repeat(Role.OTHER))
        for (name, array), role in zip(arrays.items(), roles, strict=False):
            state.add(name, array, role)

    def _encode(self, state_dict: dict[str, Any]) -> tuple[Json, dict[str, Any], int]:
        """Returns the value, its arrays, and how many of those, from the first, are of parameters."""
        groups = self._tracked.param_groups
        names = self._names.of(groups)
        entries = dict(state_dict["state"])
        encoder = Encoder("the optimizer's state")
        value: Json = {"param_groups": [], "state": {}}
        for packed, group, group_names in zip(
            state_dict["param_groups"], groups, names, strict=True
        ):
            for position, parameter, name in zip(
                packed["params"], group["params"], group_names, strict=True
            ):
                if position in entries:
                    entry = entries.pop(position)
                    value["state"][name] = _encode_entry(encoder, name, entry)
                    if not is_shaped_like(entry, parameter):
                        value.setdefault(PARAMETER_TYPES, {})[name] = str(spec(parameter))
        of_parameters = len(encoder.arrays)
        for number, packed in enumerate(state_dict["param_groups"]):
            options = {key: _neutral(option) for key, option in packed.items()}
            options.pop("param_names", None)
            options["params"] = names[number]
            value["param_groups"].append(encoder.encode(options, ("param_groups", number)))
        if entries:
            value[_SHARED_STATE] = encoder.encode(entries, (_SHARED_STATE,))
        for key in state_dict.keys() - _OWN_KEYS:
            value[key] = encoder.encode(state_dict[key], (key,))
        return value, encoder.arrays, of_parameters

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        groups = self._tracked.param_groups
        names = self._names.of(groups)
        live = self._tracked.state_dict()
        chosen = Targets(saved, targets, self._encode(live)[1], fill_live=True)
        found = SavedOptimizer(saved, names, keep_order=_is_flat(self._optimizer))

        loaded = {key: found.decode(key, chosen.resolve) for key in found.keys() - _OWN_KEYS}
        loaded["state"] = found.decode(_SHARED_STATE, chosen.resolve) or {}
        loaded["param_groups"] = []
        for number, (packed, group) in enumerate(zip(live["param_groups"], groups, strict=True)):
            options = _merge(packed, found.options(number, chosen.resolve))
            loaded["param_groups"].append(options)
            for position, parameter, name in zip(
                packed["params"], group["params"], names[number], strict=True
            ):
                if found.has_entry(name):
                    resolve = _beside(parameter, options, saved, chosen)
                    loaded["state"][position] = found.entry(name, parameter, resolve)
        return lambda: self._load(loaded)

    def _load(self, state_dict: dict[str, Any]) -> None:
        """Goes through `load_state_dict`, for the sake of subclasses, wrappers and hooks. torch's
        own would cast state to its parameter's dtype, and replace the groups that others refer
        to. So the state passes it by, from the last hook before it to the first after."""
        optimizer = self._optimizer
        if not hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks"):
            self._tracked.load_state_dict(state_dict)  # A wrapper that never called `__init__`.
            return
        groups = optimizer.param_groups
        held: dict[str, Any] = {}

        def take(_: Optimizer, given: dict[str, Any]) -> dict[str, Any]:
            held.update(given)
            return given | {"state": {}}

        def put(_: Optimizer) -> None:
            parameters: dict[int, torch.Tensor] = {}
            for group, packed in zip(groups, held["param_groups"], strict=True):
                parameters.update(zip(packed["params"], group["params"], strict=True))
                _assign(group, packed)
            state = {parameters.get(key, key): entry for key, entry in held["state"].items()}
            # This is also where an optimizer upgrades older state, such as LibTorch's integer step.
            optimizer.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})

        with (
            optimizer.register_load_state_dict_pre_hook(take),
            optimizer.register_load_state_dict_post_hook(put, prepend=True),
        ):
            self._tracked.load_state_dict(state_dict)


def _encode_entry(encoder: Encoder, name: str, entry: Any) -> Json:
    """As `encoder.encode`, but quicker for the usual dict of tensors."""
    if type(entry) is not dict or not all(map(_is_field_name, entry)):
        return encoder.encode(entry, (name,))
    return {
        key: encoder.refer(field, f"{name}.{key}")
        if type(field) is torch.Tensor
        else encoder.encode(field, (name, key))
        for key, field in entry.items()
    }


@lru_cache(maxsize=256)
def _is_field_name(key: object) -> bool:
    return type(key) is str and key.isidentifier()


def _is_flat(optimizer: Optimizer) -> bool:
    """Whether its state is vectors over all parameters, laid end to end."""
    return isinstance(optimizer, torch.optim.LBFGS)


def _neutral(option: Any) -> Any:
    """An option as LibTorch reads it: `betas` as a list, and a rate from NumPy as a number."""
    if type(option) is tuple:
        return list(option)
    return float(option) if isinstance(option, float) else option


def _merge(live: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """The saved options, and those live ones that LibTorch or an older torch does not have."""
    merged = dict(live)
    for key, option in saved.items():
        is_tuple = type(option) is list and type(live.get(key)) is tuple
        merged[key] = tuple(option) if is_tuple else option
    return merged


def _assign(group: dict[str, Any], options: dict[str, Any]) -> None:
    for key, option in options.items():
        if isinstance(group.get(key), torch.Tensor) and isinstance(option, int | float):
            group[key] = torch.full_like(group[key], option)
        elif key != "params":
            group[key] = option


def _beside(
    parameter: torch.Tensor, options: dict[str, Any], saved: Saved, targets: Targets
) -> Callable[[Json], Any]:
    """State goes to its parameter's device. Counters on the CPU stay there, as torch's do."""
    counts_on_device = options.get("fused") or options.get("capturable")

    def resolve(reference: Json) -> Any:
        name = reference.get("$tensor", "")
        is_counter = (
            name
            and "device" not in reference
            and not saved.spec(name).shape
            and (parameter.dim() > 0 or name.endswith(".step"))
        )
        device = "cpu" if is_counter and not counts_on_device else parameter.device
        return targets.resolve(reference, parameter, device)

    return resolve
