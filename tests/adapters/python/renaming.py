"""Makes an installed library look like a release that has renamed one of its names."""

import pytest

import stepkeep
from stepkeep._trainers.names import methods_of


def rename(monkeypatch, holder, name):
    """`holder` is a module, an object or a class. A class's methods use the new name too."""
    kind = holder if isinstance(holder, type) else type(holder)
    for owner in {id(each): each for each in (holder, *kind.__mro__)}.values():
        if name in vars(owner):
            monkeypatch.delattr(owner, name)
    for method in list(methods_of(holder)) if holder is kind else ():
        if name in (code := method.__code__).co_names:
            names = tuple(f"{each}_renamed" if each == name else each for each in code.co_names)
            monkeypatch.setattr(method, "__code__", code.replace(co_names=names))


def assert_refuses_each_rename(table, trainer):
    table.check(trainer)
    for row in table.installed_rows():
        assert row.when(trainer), row.holder
        holder = table.find_holder(row, trainer)
        for name in (each for each in row.names if not each.startswith("__")):
            with pytest.MonkeyPatch.context() as monkeypatch:
                rename(monkeypatch, holder, name)
                with pytest.raises(stepkeep.InvalidUseError, match=rf"lacks `.*\.{name}`"):
                    table.check(trainer)
