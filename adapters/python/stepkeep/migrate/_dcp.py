"""A folder of `torch.distributed.checkpoint`, read by its own library without unrestricted pickle."""

import io
import warnings
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import torch
from torch.distributed.checkpoint._traverse import set_element
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict_loader import load

from .._old_files.dcp_metadata import load_metadata
from .._old_files.files import Record, check_size, inside, reading
from .._old_files.pickles import load as load_pickle
from ._dictionaries import Keys, from_dictionary
from ._old import OldCheckpoint


class _Reader(FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with reading(folder / ".metadata"), (folder / ".metadata").open("rb") as file:
            self.metadata: Any = load_metadata(file)

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        return self.metadata


class _Planner(DefaultLoadPlanner):
    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(flatten_state_dict=False)
        self._values = values

    def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
        name = read_item.dest_index.fqn
        self._values[name] = load_pickle(value, name)


def read_dcp(folder: Path, keys: Keys, scratch: Path) -> OldCheckpoint:
    reader = _Reader(folder)
    metadata, sizes = reader.metadata, dict[Path, int]()
    for place in metadata.storage_data.values():
        file = inside(folder, place.relative_path, folder / ".metadata")
        sizes[file] = max(sizes.get(file, 0), place.offset + place.length)
    for file, size in sizes.items():
        check_size(file, size)

    flat = {name: _allocate(each, scratch) for name, each in metadata.state_dict_metadata.items()}
    values: dict[str, Any] = {}
    with reading(folder / ".metadata"), warnings.catch_warnings(action="ignore"):
        try:
            load(dict(flat), storage_reader=reader, planner=_Planner(values), no_dist=True)
        except CheckpointException as failure:  # It is no Exception.
            raise ValueError(
                f"a file that it lists cannot be read: {failure.failures[0][0]}"
            ) from None
    state: dict[str, Any] = {}
    for name, value in (flat | values).items():
        set_element(state, (metadata.planner_data or {}).get(name, (name,)), value)
    while len(state) == 1 and isinstance(inner := next(iter(state.values())), dict):
        if all(isinstance(each, torch.Tensor) for each in inner.values()):
            break
        state = inner  # Such as {"app": ...}, around a Stateful.
    old = from_dictionary(Record(folder, state), keys)
    old.other_ranks = [old] * (len({file.name.split("_")[2] for file in sizes}) - 1)
    return old


def _allocate(described: Any, scratch: Path) -> Any:
    """The target for one entry. A large tensor lies in a file, so that it needs no memory."""
    if not isinstance(described, TensorStorageMetadata):
        return io.BytesIO()
    shape, dtype = described.size, described.properties.dtype
    if shape.numel() < 1 << 16:
        return torch.empty(shape, dtype=dtype)
    with NamedTemporaryFile(dir=scratch) as file:
        return torch.from_file(file.name, shared=True, size=shape.numel(), dtype=dtype).view(shape)
