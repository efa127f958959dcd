"""Finds the live parameters that an old optimizer's `param_names` mean.

They are whatever its program gave it: names within a wrapper or a submodule, or labels of its own.
"""

from itertools import chain

from .module_index import _without_wrapped

Names = list[list[str]]


def live_names_for(recorded: Names, names: Names, labels: Names | None) -> Names | None:
    """`recorded`, each replaced by one of the live `names`. `labels` are the live `param_names`."""
    for known in filter(None, (labels, names)):
        if found := _translate(list(chain(*recorded)), list(chain(*known)), list(chain(*names))):
            rest = iter(found)
            return [[next(rest) for _ in group] for group in recorded]
        if len(recorded) == len(known):
            by_group = list(map(_translate, recorded, known, names))
            if None not in by_group:
                return [group or [] for group in by_group]
    return None


def _translate(recorded: list[str], known: list[str], names: list[str]) -> list[str] | None:
    """`known` and `names` name the same parameters, in the same order."""
    if len(recorded) != len(known):
        return None
    recorded, known = (list(map(_without_wrapped, each)) for each in (recorded, known))
    if len(set(recorded)) == len(recorded):
        pairs = dict(zip(sorted(recorded), sorted(known), strict=True))
        prefixes = {_prefixes(old, live) for old, live in pairs.items()}
        if len(prefixes) == 1 and None not in prefixes:
            name_of = dict(zip(known, names, strict=True))
            return [name_of[pairs[each]] for each in recorded]
    # Names from several submodules may repeat, and can only confirm the order.
    return names if all(map(_prefixes, recorded, known)) else None


def _prefixes(old: str, live: str) -> tuple[str, str] | None:
    """What each has before the other, if one ends with the other."""
    if old == live:
        return "", ""
    if old.endswith(f".{live}"):
        return old.removesuffix(live), ""
    return ("", live.removesuffix(old)) if live.endswith(f".{old}") else None
