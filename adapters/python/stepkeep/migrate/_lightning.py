"""A Lightning `.ckpt`, as the items of StepkeepCheckpoint, which leaves the loops to Lightning."""

from typing import Any

from .. import per_rank
from .._codec.tree import encode_value
from .._old_files.files import Record
from .._old_files.lightning_files import HYPERPARAMETERS, upgrade
from .._old_files.objects import as_json
from ._items import as_optimizer
from ._old import OldCheckpoint


def read_lightning(record: Record) -> OldCheckpoint:
    upgrade(record.fields)
    for key in record.fields.keys() & HYPERPARAMETERS:
        values = as_json(record.fields[key])
        record.fields[key] = {name: encode_value(each, name) for name, each in values.items()}
    weights, optimizers = (
        record.need("state_dict", dict),
        record.get("optimizer_states", list) or [],
    )
    trainer: dict[str, Any] = record.unread() | {"from_lightning": True}
    callbacks = trainer["callbacks"] = dict(trainer.get("callbacks", {}))
    savers = [callbacks.pop(key) for key in list(callbacks) if "best_model_score" in callbacks[key]]
    scored = [
        each for each in savers if each.get("monitor") and each.get("current_score") is not None
    ]
    items = {
        "trainer": trainer,
        "loader": per_rank({}),
        "logged": per_rank({"last": {}, "sums": {}}),
    }
    items |= {f"optimizer_{n}": as_optimizer(each) for n, each in enumerate(optimizers[1:], 1)}
    return OldCheckpoint(
        record.path,
        steps=(record.need("global_step", int),),
        epoch=_completed_epochs(record),
        weights=lambda: weights,
        optimizer=next(iter(optimizers), None),
        metrics={each["monitor"]: float(each["current_score"]) for each in scored},
        items=items,
        is_for_trainer=True,
    )


def _completed_epochs(record: Record) -> int:
    """`epoch` is the index of the last epoch that began. The loop has counted those that ended."""
    loop = (record.get("loops", dict) or {}).get("fit_loop", {})
    counts = loop.get("epoch_progress", {}).get("current", {})
    return int(max(record.need("epoch", int), counts.get("processed", 0)))
