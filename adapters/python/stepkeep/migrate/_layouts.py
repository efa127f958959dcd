"""The five old layouts: how each is recognised, checked and read."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .. import FileListMismatchError, MalformedError
from ._files import (
    Record,
    check_sha256,
    check_size,
    inside,
    read_json,
    read_pickle,
    read_weights,
)

_WEIGHTS = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?")


@dataclass
class Old:
    """An old checkpoint, in terms that all layouts share."""

    folder: Path
    steps: tuple[int, ...]  # Each count of updates that the files allow. Empty if they allow any.
    weights: Callable[[], dict[str, Any]]  # Lazy, so that a run's models are not all in memory.
    optimizer: dict[str, Any] | None
    scheduler: dict[str, Any] | None = None
    generators: dict[str, Any] = field(default_factory=dict)  # python, numpy, torch and cuda.
    named_generators: dict[str, Any] | None = None
    contract: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    progress: Any = None
    files: dict[str, Path] = field(default_factory=dict)  # By their place in the new checkpoint.
    notes: list[str] = field(default_factory=list)  # What cannot be carried over.
    records: list[Record] = field(default_factory=list)  # Their unread fields are left behind.
    named_by_caller: bool = False


def _generators(record: Record, **keys: str) -> dict[str, Any]:
    states = {kind: record.get(key) for kind, key in keys.items()}
    return {kind: state for kind, state in states.items() if state is not None}


def _of_rank_zero(record: Record, fields: object) -> dict[str, Any]:
    kinds = ("python", "numpy", "torch", "cuda")
    return _generators(Record(record.path, fields), **{kind: kind for kind in kinds})


def _left_behind(folder: Path, *carried: str) -> list[str]:
    names = sorted(path.name for path in folder.iterdir() if path.name not in carried)
    return [f"not carried over: {', '.join(names)}"] if names else []


def _interval(folder: Path) -> Old:
    summary = read_pickle(folder / "metadata.pt")
    index = summary.need("global_step", int)
    metadata = {key: summary.get(key) for key in ("config", "timestamp")}
    return Old(
        folder,
        steps=(index, index + 1),
        weights=lambda: read_weights(folder / "model.safetensors"),
        optimizer=read_pickle(folder / "optimizer.pt").fields,
        metadata=metadata,
        records=[summary],
        files={"assets": folder / "assets"} if (folder / "assets").is_dir() else {},
        notes=_left_behind(folder, "metadata.pt", "model.safetensors", "optimizer.pt", "assets"),
    )


def _pretrained(folder: Path) -> Old:
    state = read_pickle(folder / "trainer_state.pt")
    step, world = state.need("step", int), state.get("world_size", int) or 1
    _check_step(folder / "state_summary.json", step, state)
    model = folder / "model"
    names = ("model.safetensors", "pytorch_model.bin")
    found = [path for name in names for path in (model / name, model / f"{name}.index.json")]
    weights = next(filter(Path.is_file, found), found[0])
    # The config and any code go beside the weights, where from_pretrained looks for them.
    files = {path.name: path for path in model.glob("*") if not _WEIGHTS.fullmatch(path.name)}
    if (folder / "tokenizer").is_dir():
        files["assets/tokenizer"] = folder / "tokenizer"
    notes = _left_behind(folder, "model", "tokenizer", "trainer_state.pt", "state_summary.json")
    if world > 1:
        notes.append(f"it was saved by {world} ranks, and holds only rank 0's generators")
    return Old(
        folder,
        steps=(step,),
        weights=lambda: read_weights(weights),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("scheduler", dict),
        generators=_of_rank_zero(state, state.get("rng") or {}),
        metadata={"config": state.get("training_config"), "world_size": world},
        files=files,
        records=[state],
        notes=notes,
    )


def _check_step(summary: Path, step: int, state: Record) -> None:
    if (recorded := Record(summary, read_json(summary)).get("step")) != step:
        raise MalformedError(f"{summary} has step {recorded!r}, but {state.path} has {step}")


def _model_parallel(folder: Path) -> Old:
    state = read_pickle(folder / "mp_rank_00_model_states.pt")
    notes = _left_behind(folder, state.path.name)
    if (ranks := len(list(folder.glob("mp_rank_*_model_states.pt")))) > 1:
        notes.append(f"this is rank 0's part of a model that is split over {ranks} ranks")
    return Old(
        folder,
        steps=(state.need("iteration", int),),
        weights=lambda: state.need("module", dict),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("lr_scheduler", dict),
        generators=_generators(
            state,
            python="random_rng_state",
            numpy="np_rng_state",
            torch="torch_rng_state",
            cuda="cuda_rng_state",
        ),
        named_generators=state.get("rng_tracker_states", dict),
        records=[state],
        notes=notes,
        named_by_caller=True,
    )


def _pinned_contract(folder: Path) -> Old:
    marker = Record(folder / "COMPLETE.json", read_json(folder / "COMPLETE.json"))
    path = folder / "training_state.pt"
    check_size(path, marker.need("state_bytes", int))
    check_sha256(path, marker.need("state_sha256"))
    state = read_pickle(path)
    step, by_rank = state.need("step", int), state.get("rng", list) or [{}]
    _check_step(marker.path, step, state)
    notes = _left_behind(folder, marker.path.name, path.name)
    if len(by_rank) > 1:
        notes.append(f"of {len(by_rank)} ranks' generators, only rank 0's are carried over")
    return Old(
        folder,
        steps=(step,),
        weights=lambda: state.need("model", dict),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("scheduler", dict),
        generators=_of_rank_zero(state, by_rank[0]),
        contract=state.get("contract"),
        metadata={"timestamp": marker.get("created_at"), "world_size": state.get("world")},
        records=[state],
        notes=notes,
    )


def _identity(folder: Path) -> Old:
    marker = Record(folder / "complete.json", read_json(folder / "complete.json"))
    digests = marker.need("files", dict)
    expected = ("model.safetensors", "training.pt", "progress.json")
    if unlisted := [name for name in expected if name not in digests]:
        raise FileListMismatchError(f"{marker.path} does not list {', '.join(unlisted)}")
    for name, digest in digests.items():
        check_sha256(inside(folder, name, marker.path), digest)
    state, progress = read_pickle(folder / "training.pt"), read_json(folder / "progress.json")
    fields = progress if isinstance(progress, dict) else {}
    steps = [fields[key] for key in ("step", "global_step") if type(fields.get(key)) is int]
    return Old(
        folder,
        steps=tuple(steps[:1]),
        weights=lambda: read_weights(folder / "model.safetensors"),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("scheduler", dict),
        generators=_generators(state, python="python_rng", torch="torch_rng", cuda="cuda_rng"),
        contract=marker.need("identity"),
        progress=progress,
        records=[state],
        notes=_left_behind(folder, marker.path.name, *expected),
        named_by_caller=True,
    )


@dataclass(frozen=True)
class Layout:
    read: Callable[[Path], Old]
    signs: tuple[str, ...]  # Files that only this layout has.
    published: str  # What the names of finished folders match, and those of staging ones do not.

    def is_published(self, folder: Path) -> bool:
        return re.fullmatch(self.published, folder.name) is not None


_ANY_BUT_STAGING = r"(?s)(?!\.|tmp[_-])(?!.*[._-](tmp|partial|incomplete|staging)\b).*"
_LAYOUTS = (
    Layout(_interval, ("metadata.pt",), r"\d+"),
    Layout(_pretrained, ("trainer_state.pt", "state_summary.json"), r"checkpoint-\d+"),
    Layout(_model_parallel, ("mp_rank_00_model_states.pt",), _ANY_BUT_STAGING),
    Layout(_pinned_contract, ("training_state.pt", "COMPLETE.json"), r"step-\d+"),
    Layout(_identity, ("training.pt", "complete.json"), _ANY_BUT_STAGING),
)


def layout_of(folder: Path) -> Layout | None:
    for layout in _LAYOUTS:
        if any((folder / sign).is_file() for sign in layout.signs):
            return layout
    return None
