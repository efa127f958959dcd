"""An optimizer's value is its state dict, with names in place of positions, as LibTorch's is:

    {"param_groups": [{"lr": 0.1, "params": ["fc.weight"]}],
     "state": {"fc.weight": {"exp_avg": {"$tensor": "fc.weight.exp_avg"}}}}

A state dict that was saved with its positions is bound to the live names when it is restored: by its
`param_names` if it has them, and otherwise in order.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import count, islice, repeat
from typing import Any

import torch
from torch.optim import Optimizer

from .._binding.abi import Role, Sharing
from .._binding.errors import StateMismatchError
from .._codec.structures import Builder
from .._codec.template import Template, outline_of
from .._codec.torch_tensors import spec
from .._codec.tree import Encoder, Json
from .._items.live_objects import LiveObjects
from .._items.parameter_names import ParameterNames
from .._items.state import Item, Saved, State
from .._items.targets import Targets
from .optimizer_checks import (
    ENGINE,
    PARAMETER_TYPES,
    PARTITIONED,
    SHARDS,
    SavedOptimizer,
    is_shaped_like,
)
from .option_trial import require_state_for
from .options import LINKED_ID, assign_options, neutral_options, optimizer_options, with_rates

# State under keys that are no parameters.
_SHARED_STATE = "shared_state"
_INNER = "inner_optimizers"
_ADDED_GROUPS = "added_groups"
_OWN_KEYS = (
    "state",
    "param_groups",
    PARAMETER_TYPES,
    _SHARED_STATE,
    _INNER,
    _ADDED_GROUPS,
    ENGINE,
    PARTITIONED,
    SHARDS,
)


class OptimizerItem(Item):
    """An optimizer, and those that it holds as attributes."""

    def __init__(self, tracked: Any, optimizer: Optimizer, items: Mapping[str, Item]) -> None:
        self._outer = _Optimizer(tracked, optimizer, items)
        self._inner = {
            name: _Optimizer(each, each, items, prefix=f"{name}.")
            for name, each in vars(optimizer).items()
            if isinstance(each, Optimizer) and each.state is not getattr(optimizer, "state", None)
        }
        self._live_objects = LiveObjects()
        self.contract = {"type": type(optimizer).__name__}
        self.options, self.optimizer_id = (
            optimizer_options(optimizer),
            vars(optimizer).get(LINKED_ID, id(optimizer)),
        )
        self.sharing = ParameterNames(items).sharing(tracked.param_groups)

    def _encode(self) -> tuple[Json, Encoder, dict[str, Role]]:
        """Also returns the roles of the arrays that are state of parameters."""
        encoder, of_parameters = Encoder("the optimizer's state"), dict[str, Role]()
        value = self._outer.encode(encoder, of_parameters)
        if self._inner:
            value[_INNER] = {
                name: each.encode(encoder, of_parameters) for name, each in self._inner.items()
            }
        if self.sharing == Sharing.PARTITIONED:
            value[PARTITIONED] = True
        return value, encoder, of_parameters

    def capture(self, state: State) -> None:
        value, encoder, of_parameters = self._encode()
        self._live_objects.require_restorable(encoder)
        state.set_value(value)
        # A scheduler changes a tensor rate at any time, so `overlap` must not defer that.
        roles = map(of_parameters.get, encoder.arrays, repeat(Role.OTHER))
        state.add_all(encoder.arrays, roles)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        _, encoder, _ = self._encode()
        chosen = Targets(saved, targets, encoder.arrays, fill_live=True)
        kept = with_rates(self.kept)
        if self.sharing == Sharing.PARTITIONED or (
            isinstance(saved.value, dict) and PARTITIONED in saved.value
        ):
            kept |= {"params"}  # The groups are divided in other ways. The library misses no state.
        loads = [self._outer.check(saved, saved.value, chosen, Builder(encoder.objects), kept)]
        for name, value in saved.value.get(_INNER, {}).items():
            if name not in self._inner:
                raise StateMismatchError(
                    f"the saved optimizer had an inner optimizer as its attribute {name!r}, and "
                    "this one has none; skip this item to start the optimizer afresh"
                )
            inner = self._inner[name]
            loads.append(inner.check(saved, value, chosen, Builder(encoder.objects), kept))
        return lambda: [load() for load in loads]


class _Optimizer:
    def __init__(
        self, tracked: Any, optimizer: Optimizer, items: Mapping[str, Item], prefix: str = ""
    ) -> None:
        # Lightning's wrapper inherits the method, which would load into the wrapper itself.
        inherits = getattr(type(tracked), "load_state_dict", 0) is type(optimizer).load_state_dict
        self._tracked = optimizer if inherits else tracked
        self._optimizer = optimizer
        self._names = ParameterNames(items)
        self._prefix = prefix
        self._groups_at_start = len(tracked.param_groups)
        self._template = Template()
        self._types: tuple[object, dict[str, str]] = None, {}  # With all that they depend on.

    def encode(self, encoder: Encoder, of_parameters: dict[str, Role]) -> Json:
        state_dict, groups = self._tracked.state_dict(), self._tracked.param_groups
        names, prefix = self._names.of(groups), self._prefix
        entries = dict(state_dict["state"])
        named, parameters = {}, []
        for packed, group, group_names in zip(
            state_dict["param_groups"], groups, names, strict=True
        ):
            for position, parameter, name in zip(
                packed["params"], group["params"], group_names, strict=True
            ):
                if position in entries:
                    named[name] = entries.pop(position)
                    parameters.append(parameter)
        earlier = len(encoder.arrays)
        if prefix:
            state = {name: encoder.encode(each, (prefix + name,)) for name, each in named.items()}
        else:
            state = self._template.encode(encoder, named)
        value: Json = {"param_groups": [], "state": state}
        if types := self._types_to_record(named, parameters):
            value[PARAMETER_TYPES] = types
        of_parameters |= dict.fromkeys(islice(encoder.arrays, earlier, None), Role.OPTIMIZER_STATE)
        for number, packed in enumerate(state_dict["param_groups"]):
            options = neutral_options(packed) | {"params": names[number]}
            value["param_groups"].append(encoder.encode(options, (f"{prefix}param_groups", number)))
        if entries:
            value[_SHARED_STATE] = encoder.encode(entries, (prefix + _SHARED_STATE,))
        if len(groups) > self._groups_at_start:
            value[_ADDED_GROUPS] = len(groups) - self._groups_at_start
        for key in state_dict.keys() - _OWN_KEYS:
            value[key] = encoder.encode(state_dict[key], (f"{prefix}{key}",))
        return value

    def _types_to_record(self, entries: dict[str, Any], parameters: list[Any]) -> dict[str, str]:
        """Those of the parameters whose entries, which have just been encoded, do not show them."""
        outline = outline_of(parameters) if self._template.key else None
        key = (self._template.key, outline.structure) if outline and not outline.others else None
        if key is None or key != self._types[0]:
            pairs = zip(entries.items(), parameters, strict=True)
            types = {
                name: str(spec(parameter))
                for (name, entry), parameter in pairs
                if not is_shaped_like(entry, parameter)
            }
            self._types = key, types
        return self._types[1]

    def check(
        self, saved: Saved, value: Json, chosen: Targets, builder: Builder, kept: frozenset[str]
    ) -> Callable[[], None]:
        added = self._groups_to_add(value)
        groups = [*self._tracked.param_groups, *added]
        names = self._names.of(groups)
        live = self._tracked.state_dict()["param_groups"]
        positions = count(1 + max((each for group in live for each in group["params"]), default=-1))
        live += [{"params": list(islice(positions, len(group["params"])))} for group in added]
        labels = [group["param_names"] for group in groups if "param_names" in group]
        found = SavedOptimizer(
            saved,
            value,
            names,
            builder,
            labels=labels if len(labels) == len(groups) else None,
            keep_order=_is_flat(self._optimizer),
            may_differ="params" in kept,
        )

        of_shards = found.shards("", chosen.state, chosen.resolve)

        def read() -> dict[str, Any]:
            loaded = {key: found.decode(key, chosen.resolve) for key in found.keys() - _OWN_KEYS}
            loaded["state"] = found.decode(_SHARED_STATE, chosen.resolve) or {}
            loaded["state"] |= of_shards()["shared"]
            loaded["param_groups"] = []
            for number, (packed, group) in enumerate(zip(live, groups, strict=True)):
                # LibTorch, or an older torch, lacks some of the live options.
                options = packed | found.options(number, chosen.resolve)
                loaded["param_groups"].append(options)
                options = options | {key: packed[key] for key in kept & packed.keys()}
                for position, parameter, name in zip(
                    packed["params"], group["params"], names[number], strict=True
                ):
                    if found.has_entry(name):
                        resolve = _beside(parameter, options, saved, chosen)
                        loaded["state"][position] = found.entry(name, parameter, resolve)
            return loaded

        first = read()
        if first["state"]:
            require_state_for(self._optimizer, first["param_groups"], kept)

        def load() -> None:
            # An optimizer that shares its groups may have added them already.
            for group in groups[len(self._tracked.param_groups) :]:
                self._tracked.add_param_group(group)
            state_dict = builder.finish(first, read)
            for packed, group in zip(
                state_dict["param_groups"], self._tracked.param_groups, strict=True
            ):
                positions = packed["params"]
                # Now, as a scheduler may have been restored already.
                options = dict(group)
                assign_options(options, packed, kept)
                packed.clear()
                packed.update(options, params=positions)
            self._load(state_dict)

        return load

    def _groups_to_add(self, value: Json) -> list[dict[str, Any]]:
        """Those that the saved run added as it went, as it does to thaw a backbone."""
        if not isinstance(value, dict) or _ADDED_GROUPS not in value:
            return []
        missing = value["param_groups"][len(self._tracked.param_groups) :]
        if not 0 < len(missing) <= value[_ADDED_GROUPS]:
            return []
        names = [group["params"] for group in missing]
        return self._names.find(names, self._tracked.param_groups) or []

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
                assign_options(group, packed)
            state = {parameters.get(key, key): entry for key, entry in held["state"].items()}
            # This is also where an optimizer upgrades older state, such as LibTorch's integer step.
            optimizer.__setstate__({"state": defaultdict(dict, state), "param_groups": groups})

        with (
            optimizer.register_load_state_dict_pre_hook(take),
            optimizer.register_load_state_dict_post_hook(put, prepend=True),
        ):
            self._tracked.load_state_dict(state_dict)


def _is_flat(optimizer: Optimizer) -> bool:
    """Whether its state is vectors over all parameters, laid end to end."""
    return isinstance(optimizer, torch.optim.LBFGS)


def _beside(
    parameter: torch.Tensor, options: dict[str, Any], saved: Saved, targets: Targets
) -> Callable[[Json], Any]:
    """State goes to its parameter's device. Counters on the CPU stay there, as torch's do."""
    counts_on_device = options.get("fused") or options.get("capturable")

    def resolve(reference: Json) -> Any:
        name = reference.get("$tensor", "")
        is_counter = (
            name
            and reference.keys().isdisjoint(("device", "local"))
            and not saved.spec(name).shape
            and (parameter.dim() > 0 or name.endswith(".step"))
        )
        device = "cpu" if is_counter and not counts_on_device else parameter.device
        return targets.resolve(reference, parameter, device)

    return resolve
