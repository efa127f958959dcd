"""A model's weights, in any of the usual files."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import safetensors

from .. import MalformedError
from .files import Record, inside, read_json, reading
from .pickles import read_pickle


def read_weights(path: Path) -> dict[str, Any]:
    """From a safetensors file, a pickled state dict, or an index of either."""
    if path.suffix == ".json":
        return _read_shards(path)
    if path.suffix != ".safetensors":
        return read_pickle(path).fields
    with reading(path), safetensors.safe_open(path, "pt") as file:
        weights = {name: file.get_tensor(name) for name in file.offset_keys()}
        # save_model stores a tied tensor once, and maps its other names to that one.
        ties = (file.metadata() or {}).items()
    return weights | {name: weights[stored] for name, stored in ties if stored in weights}


def _read_shards(index: Path) -> dict[str, Any]:
    names_by_shard = defaultdict(list)
    for name, shard in Record(index, read_json(index)).need("weight_map", dict).items():
        names_by_shard[inside(index.parent, shard, index)].append(name)
    weights: dict[str, Any] = {}
    for shard, names in names_by_shard.items():
        if shard.suffix == ".json":
            raise MalformedError(f"{index} lists {shard.name}, which is no shard")
        record = Record(shard, read_weights(shard))
        weights |= {name: record.need(name) for name in names}
    return weights
