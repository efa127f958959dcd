"""The five hand-written routines: how the files of each are checked and read."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import FileListMismatchError, MalformedError
from .._old_files.files import Record, check_sha256, check_size, inside, read_json
from .._old_files.pickles import read_pickle
from .._old_files.weights import read_weights
from ._old import OldCheckpoint, generators_in, others_in
from ._pretrained import read_pretrained

_WEIGHTS = re.compile(r"(model.*\.safetensors|pytorch_model.*\.bin)(\.index\.json)?")


def _of_one_rank(record: Record, fields: object) -> dict[str, Any]:
    kinds = ("python", "numpy", "torch", "cuda")
    return generators_in(Record(record.path, fields), **{kind: kind for kind in kinds})


def interval(folder: Path) -> OldCheckpoint:
    summary = read_pickle(folder / "metadata.pt")
    index = summary.need("global_step", int)
    metadata = {key: summary.get(key) for key in ("config", "timestamp")}
    return OldCheckpoint(
        folder,
        steps=(index, index + 1),
        weights=lambda: read_weights(folder / "model.safetensors"),
        optimizer=read_pickle(folder / "optimizer.pt").fields,
        metadata=metadata,
        records=[summary],
        files={"assets": folder / "assets"} if (folder / "assets").is_dir() else {},
        other_files=others_in(folder, "metadata.pt", "model.safetensors", "optimizer.pt", "assets"),
    )


def pretrained(folder: Path) -> OldCheckpoint:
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
    notes = [f"it was saved by {world} ranks, and holds only rank 0's generators"] * (world > 1)
    return OldCheckpoint(
        folder,
        steps=(step,),
        weights=lambda: read_pretrained(weights),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("scheduler", dict),
        generators=_of_one_rank(state, state.get("rng") or {}),
        metadata={"config": state.get("training_config"), "world_size": world},
        files=files,
        records=[state],
        notes=notes,
        other_files=others_in(
            folder, "model", "tokenizer", "trainer_state.pt", "state_summary.json"
        ),
        pointer="latest_checkpoint.txt",
    )


def _check_step(summary: Path, step: int, state: Record) -> None:
    if (recorded := Record(summary, read_json(summary)).get("step")) != step:
        raise MalformedError(f"{summary} has step {recorded!r}, but {state.path} has {step}")


def model_parallel(folder: Path) -> OldCheckpoint:
    found = [path.name.split("_")[2] for path in folder.glob("mp_rank_*_model_states.pt")]
    count = 1 + max(int(each) for each in found if each.isdigit())
    names = [f"mp_rank_{position:02d}_model_states.pt" for position in range(count)]
    first, *others = (_position(folder, read_pickle(folder / name)) for name in names)
    for name, other in zip(names[1:], others, strict=True):
        if other.steps != first.steps:
            raise MalformedError(
                f"{folder / name} has step {other.steps[0]}, but {names[0]} has {first.steps[0]}"
            )
    return replace(
        first,
        other_ranks=others,
        is_by_position=bool(others),
        other_files=others_in(folder, *names),
    )


def _position(folder: Path, state: Record) -> OldCheckpoint:
    return OldCheckpoint(
        folder,
        steps=(state.need("iteration", int),),
        weights=lambda: state.need("module", dict),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("lr_scheduler", dict),
        generators=generators_in(
            state,
            python="random_rng_state",
            numpy="np_rng_state",
            torch="torch_rng_state",
            cuda="cuda_rng_state",
        ),
        named_generators=state.get("rng_tracker_states", dict),
        records=[state],
        named_by_caller=True,
        pointer="latest_checkpointed_iteration.txt",
    )


def pinned_contract(folder: Path) -> OldCheckpoint:
    marker = Record(folder / "COMPLETE.json", read_json(folder / "COMPLETE.json"))
    path = folder / "training_state.pt"
    check_size(path, marker.need("state_bytes", int))
    check_sha256(path, marker.need("state_sha256"))
    state = read_pickle(path)
    step, by_rank = state.need("step", int), state.get("rng", list) or [{}]
    _check_step(marker.path, step, state)
    has_copy = (folder / "model_bf16.pt").exists()
    first = OldCheckpoint(
        folder,
        steps=(step,),
        weights=lambda: state.need("model", dict),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("scheduler", dict),
        generators=_of_one_rank(state, by_rank[0]),
        contract=state.get("contract"),
        metadata={"timestamp": marker.get("created_at"), "world_size": state.get("world")},
        records=[state],
        notes=["not carried over: model_bf16.pt, which an export makes again"] * has_copy,
        other_files=others_in(folder, marker.path.name, path.name, "model_bf16.pt"),
        pointer="current.json",
    )
    others = [replace(first, generators=_of_one_rank(state, each)) for each in by_rank[1:]]
    return replace(first, other_ranks=others)


def identity(folder: Path) -> OldCheckpoint:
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
    return OldCheckpoint(
        folder,
        steps=tuple(steps[:1]),
        weights=lambda: read_weights(folder / "model.safetensors"),
        optimizer=state.get("optimizer", dict),
        scheduler=state.get("scheduler", dict),
        generators=generators_in(state, python="python_rng", torch="torch_rng", cuda="cuda_rng"),
        contract=marker.need("identity"),
        progress=progress,
        records=[state],
        other_files=others_in(folder, marker.path.name, *expected),
        named_by_caller=True,
    )
