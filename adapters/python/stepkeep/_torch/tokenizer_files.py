"""The files of tokenizers and processors. A checkpoint lists them, so that an export takes them all,
and nothing else that a writer has put beside them."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from traceback import walk_stack
from types import FrameType
from typing import Any

Writer = Callable[[Path], object]

_LIST = "export.files.json"
_LONGEST_SETTING = 256


def is_tokenizer(value: object) -> bool:
    return hasattr(type(value), "save_pretrained") and not hasattr(value, "state_dict")


def _files_of(tokenizer: Any, parent: Path) -> dict[Path, bytes]:
    with TemporaryDirectory(dir=parent) as own:  # Other ranks' writers use `parent` meanwhile.
        tokenizer.save_pretrained(own)
        written = filter(Path.is_file, Path(own).rglob("*"))
        return {path.relative_to(own): path.read_bytes() for path in written}


def _add_to_list(folder: Path, names: Iterable[Path]) -> None:
    file = folder / _LIST
    listed = json.loads(file.read_text()) if file.exists() else []
    file.write_text(json.dumps(sorted({*listed, *map(str, names)})))


def _outline(tokenizer: Any) -> object:
    """What a program changes in a tokenizer or processor. It leaves out the vocabulary, which is long."""
    outline: dict[str, object] = {"added": repr(getattr(tokenizer, "added_tokens_decoder", None))}
    for name, value in getattr(tokenizer, "__dict__", {}).items():
        if is_tokenizer(value):
            outline[name] = _outline(value)
        elif isinstance(value, str | float | int | None) or (
            isinstance(value, dict | list | tuple) and len(value) <= _LONGEST_SETTING
        ):
            outline[name] = repr(value)
    return outline


class TokenizerWriter:
    """Keeps the files until the tokenizer changes, as training waits while a vocabulary is serialised."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._files: dict[Path, bytes] = {}
        self._written_for: object = None

    def files(self, parent: Path) -> dict[Path, bytes]:
        if _outline(self._tokenizer) != self._written_for:
            self._files = _files_of(self._tokenizer, parent)
            self._written_for = _outline(self._tokenizer)
        return self._files

    def __call__(self, folder: Path) -> None:
        files = self.files(folder)
        for name, content in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        _add_to_list(folder, files)


class WatchedWriter:
    """A program's own writer. Its first call is watched for the tokenizers that it saves."""

    def __init__(self, write: Writer) -> None:
        self._write = write
        self._saved: list[tuple[TokenizerWriter, Path]] | None = None

    def __call__(self, folder: Path) -> None:
        if self._saved is None and "transformers" in sys.modules and sys.getprofile() is None:
            self._saved = [(TokenizerWriter(each), place) for each, place in self._watch(folder)]
        else:
            self._write(folder)
        for tokenizer, place in self._saved or ():
            _add_to_list(folder, (place / name for name in tokenizer.files(folder)))

    def _watch(self, folder: Path) -> list[tuple[Any, Path]]:
        """Returns each tokenizer, and where in `folder` it went."""
        calls: dict[FrameType, list[Any]] = {}

        def note(frame: FrameType, event: str, _: object) -> None:
            code = frame.f_code
            if event != "call" or code.co_name != "save_pretrained" or code.co_argcount < 2:
                return
            saver, target = (frame.f_locals[name] for name in code.co_varnames[:2])
            if is_tokenizer(saver):
                calls[frame] = [saver, target]
                return
            for outer, _ in walk_stack(frame):  # What saves a model is a pipeline.
                calls.pop(outer, None)

        sys.setprofile(note)
        try:
            self._write(folder)
        finally:
            sys.setprofile(None)
        top = folder.resolve()
        places = {
            (id(saver), place): (saver, place.relative_to(top))
            for saver, target in calls.values()
            if not type(saver).__name__.endswith("Config")
            if (place := Path(target).resolve()).is_relative_to(top)
        }
        return list(places.values())
