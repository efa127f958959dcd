"""Lightning comes as two packages with the same code and different classes."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

_NAMES = ("lightning.pytorch", "pytorch_lightning")
_INSTALLED = [name for name in _NAMES if find_spec(name.partition(".")[0])] or [_NAMES[0]]


def module_for(member: object, name: str = "") -> Any:
    """A module of the package that a Trainer, or a class of LightningModule, is from."""
    bases = (member if isinstance(member, type) else type(member)).__mro__
    package = next(
        each for each in _NAMES if any(base.__module__.startswith(f"{each}.") for base in bases)
    )
    return import_module(f"{package}.{name}" if name else package)


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import Checkpoint as _Base
else:
    _bases = tuple(import_module(f"{each}.callbacks").Checkpoint for each in _INSTALLED)
    _Base = type("Checkpoint", _bases, {"__module__": __name__})


class Checkpoint(_Base):
    """The base class by which a Trainer of either package knows its checkpoint callback."""
