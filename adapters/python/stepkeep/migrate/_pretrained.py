"""Weights that `save_pretrained` wrote, under the names that the model has when it is live."""

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .._old_files.files import Record, read_json
from .._old_files.pickles import in_place_of_torch_load
from .._old_files.weights import read_weights


def read_pretrained(file: Path) -> dict[str, Any]:
    """Some models rename or fuse tensors as they load. Those are loaded whole, by transformers."""
    weights, config = read_weights(file), file.with_name("config.json")
    if not (config.is_file() and find_spec("transformers")):
        return weights
    [architecture, *_] = Record(config, read_json(config)).get("architectures", list) or [""]
    transformers = import_module("transformers")
    kind: Any = getattr(transformers, str(architecture), None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        return weights
    with torch.device("meta"):
        live = kind(kind.config_class.from_pretrained(file.parent)).state_dict()
    if weights.keys() <= live.keys():
        return weights
    with in_place_of_torch_load():
        return dict(kind.from_pretrained(file.parent, dtype="auto", weights_only=True).state_dict())
