"""The one loader of pickled files: torch's archives, its older format, and plain pickles."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from .. import UnsupportedError
from ..loader._patching import swapped
from .files import Record, check_archive, reading
from .objects import without_code
from .stand_ins import classes_in
from .unpickler import SystemCallError, Unpickler, accepted_makers
from .values import Simplifier

Makers = Mapping[str, Any]
"""Classes to accept besides the usual ones, by the names that a file has for them."""

_serialization: Any = torch.serialization


def read_pickle(path: Path) -> Record:
    """An archive's tensors are mapped, and not read into memory."""
    with reading(path), path.open("rb") as file:
        check_archive(path)
        mapped = None
        if _serialization._is_zipfile(file):
            mapped = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
        fields = load(file, path, mapped=mapped)
    return Record(path, fields)


def load(
    file: Any, name: object, makers: Makers | None = None, device: Any = "cpu", mapped: Any = None
) -> Any:
    """`torch.load` would run a TorchScript archive, so this calls what lies beneath it."""
    accepted = accepted_makers() | dict(makers or {})
    # `pickle.dump` stores a tensor as a file within the file, which torch would load unrestricted.
    accepted["torch.storage._load_from_bytes"] = lambda data: load(io.BytesIO(data), name)
    kind = type("Unpickler", (Unpickler,), {"accepted": accepted})
    module = SimpleNamespace(Unpickler=kind, load=lambda stream, **_: kind(stream).load())
    try:
        if _serialization._is_zipfile(file):
            with _serialization._open_zipfile_reader(file) as archive:
                _refuse_script(archive, name)
                value = _serialization._load(archive, device, module, overall_storage=mapped)
        elif type(value := module.load(file)) is int and value == _serialization.MAGIC_NUMBER:
            file.seek(0)
            value = _serialization._legacy_load(file, device, module)
    except SystemCallError as call:
        raise UnsupportedError(
            f"{name} was not loaded, as it would run {call}. If you trust the file, load it in "
            "your own program, and save a copy with plain values in that object's place"
        ) from None
    return Simplifier()(value)


def _refuse_script(archive: Any, name: object) -> None:
    if _serialization._is_torchscript_zip(archive):
        raise UnsupportedError(
            f"{name} is a TorchScript program. If you trust it, convert a copy of its weights: "
            "torch.save(torch.jit.load(FILE).state_dict(), COPY)"
        )


@contextmanager
def in_place_of_torch_load(
    makers: Makers | None = None, prepare: Callable[[Any], object] = lambda _: None
) -> Iterator[None]:
    """Makes `torch.load` run no code when a framework calls it. `prepare` may edit the result."""

    def load_for_framework(f: Any, map_location: Any = None, *_: Any, **__: Any) -> Any:
        if isinstance(f, str | os.PathLike):
            name = os.fspath(f)
            with reading(Path(name)), open(name, "rb") as file:
                state = load(file, name, makers, map_location)
        else:
            name = getattr(f, "path", "the checkpoint")  # Lightning opens it through fsspec.
            state = load(f, name, makers, map_location)
        prepare(state)
        if classes := classes_in(without_code(state)):
            raise UnsupportedError(
                f"{name} holds objects of {', '.join(classes)}, whose code is not run. If you trust "
                "the file, pass those classes to torch.serialization.add_safe_globals first"
            )
        return state

    with swapped(torch, "load", load_for_framework):
        yield
