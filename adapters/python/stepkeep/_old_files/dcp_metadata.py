"""The `.metadata` of `torch.distributed.checkpoint`, which its library reads with plain pickle."""

import pickle
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

from torch.distributed.checkpoint import filesystem, metadata

from ..loader._patching import swapped
from .pickles import load
from .unpickler import by_name

_CLASSES = by_name(
    filesystem._StorageInfo,
    *(
        each
        for each in vars(metadata).values()
        if isinstance(each, type) and each.__module__ == metadata.__name__
    ),
)


def load_metadata(file: Any) -> Any:
    return load(file, ".metadata", _CLASSES)


def in_place_of_dcp_pickle() -> AbstractContextManager[None]:
    """Restricts how a framework that loads its own folders reads `.metadata`."""
    return swapped(filesystem, "pickle", SimpleNamespace(load=load_metadata, dump=pickle.dump))
