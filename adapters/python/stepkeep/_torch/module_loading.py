"""`load_state_dict(strict=False)`, in time that is linear in the count of modules.

torch's own searches all of a module's keys for each of its children.
"""

import inspect
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.modules import module as torch_module

StateDict = dict[str, Any]


def loader_of(module: torch_module.Module) -> Callable[[StateDict], object]:
    """A `load_state_dict` that is overridden, wrapped or patched is called as it is."""
    load: Any = module.load_state_dict
    if is_stock_loader(module):
        return partial(_load, load.__self__)
    return partial(load, strict=False) if _takes_strict(load) else load


def is_stock_loader(module: torch_module.Module) -> bool:
    load = module.load_state_dict
    # `functools.wraps` copies a function's name and module, but not its globals.
    return inspect.ismethod(load) and getattr(load, "__globals__", None) is vars(torch_module)


def _takes_strict(load: Callable[..., object]) -> bool:
    parameters = inspect.signature(load).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)


def _load(root: Any, state_dict: StateDict) -> object:
    """Calls the same methods and hooks as torch does, in its order and with its arguments."""
    metadata = getattr(state_dict, "_metadata", None)
    missing: list[str] = []
    unexpected: list[str] = []
    errors: list[str] = []

    def visit(module: Any, entries: StateDict, prefix: str) -> None:
        own = {} if metadata is None else metadata.get(prefix[:-1], {})
        module._load_from_state_dict(entries, prefix, own, True, missing, unexpected, errors)
        by_child = defaultdict(list)  # Only now, as a hook may have renamed keys.
        for key in entries:
            by_child[key[len(prefix) :].partition(".")[0]].append(key)
        for name, child in module._modules.items():
            if child is not None:
                inner = f"{prefix}{name}."
                keys = by_child[name.partition(".")[0]]  # `setattr` allows a dot in a name.
                visit(child, {key: entries[key] for key in keys if key.startswith(inner)}, inner)
        for hook in module._load_state_dict_post_hooks.values():
            if hook(module, torch_module._IncompatibleKeys(missing, unexpected)) is not None:
                raise AssertionError("a load_state_dict post-hook must return None")

    copied: Any = OrderedDict(state_dict)
    if metadata is not None:
        copied._metadata = metadata
    visit(root, copied, "")
    if errors:
        raise RuntimeError(
            "\n\t".join([f"Error(s) in loading state_dict for {type(root).__name__}:", *errors])
        )
    return torch_module._IncompatibleKeys(missing, unexpected)
