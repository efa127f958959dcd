"""Names an optimizer's parameters after the tracked items that hold them."""

from collections.abc import Mapping
from typing import Any

from .._binding.abi import Sharing
from .._binding.errors import InvalidUseError
from .sharing import narrowest
from .state import Item

Groups = list[dict[str, Any]]


class ParameterNames:
    """Parameters that one item holds have that item's names. Else each is `<item>.<name>`."""

    def __init__(self, items: Mapping[str, Item]) -> None:
        self._items = items
        self._parameters: list[Any] = []  # Held, so that their ids stay theirs.
        self._names: dict[int, str] = {}

    def of(self, groups: Groups) -> list[list[str]]:
        parameters = [parameter for group in groups for parameter in group["params"]]
        if self._names.keys() != set(map(id, parameters)):
            self._names, self._parameters = self._find(groups, parameters), parameters
        return [[self._names[id(each)] for each in group["params"]] for group in groups]

    def find(self, names: list[list[str]], groups: Groups) -> Groups | None:
        """The groups that would have these names beside `groups`, if all their parameters exist."""
        held = {id(parameter) for group in groups for parameter in group["params"]}
        namings: list[dict[str, Any]] = []
        qualified: dict[str, Any] = {}
        for item_name, item in self._items.items():
            own = item.parameters()
            if held <= set(map(id, own.values())):
                namings.append(own)
            qualified |= {f"{item_name}.{name}": each for name, each in own.items()}
        namings.append(qualified)
        found = []
        for wanted in names:
            naming = next((each for each in namings if each.keys() >= set(wanted)), None)
            if naming is None:
                return None
            found.append({"params": [naming[name] for name in wanted]})
        return found

    def sharing(self, groups: Groups) -> Sharing:
        """An optimizer's state differs between the ranks whose parameters do."""
        wanted = {id(parameter) for group in groups for parameter in group["params"]}
        return narrowest(
            {
                item.sharing
                for item in self._items.values()
                if item.sharing != Sharing.REPLICATED
                and not wanted.isdisjoint(map(id, item.parameters().values()))
            }
        )

    def _find(self, groups: Groups, parameters: list[Any]) -> dict[int, str]:
        wanted = set(map(id, parameters))
        qualified: dict[int, str] = {}
        for item_name, item in self._items.items():
            held: dict[int, str] = {}
            for name, tensor in item.parameters().items():
                if id(tensor) in wanted:
                    held.setdefault(id(tensor), name)
                    qualified.setdefault(id(tensor), f"{item_name}.{name}")
            if len(held) == len(wanted):
                return held
        for number, group in enumerate(groups):
            for position, parameter in enumerate(group["params"]):
                if id(parameter) not in qualified:
                    raise InvalidUseError(
                        f"parameter {position} of group {number}, of shape "
                        f"{list(parameter.shape)}, is in no tracked item; "
                        "track its model before the optimizer, or in the same call"
                    )
        return qualified
