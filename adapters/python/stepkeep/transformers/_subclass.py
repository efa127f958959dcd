"""Runs a subclass's own overrides for saving and loading, without the Trainer's part in them."""

import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
from accelerate.utils import gather_object  # type: ignore[import-untyped]
from transformers import Trainer

from .. import Checkpointer, StateMismatchError
from .._attributes.assignments import names_in
from .._items.objects import TreeItem
from .._items.state import State
from ..loader._patching import swapped
from ..loader._randomness import Generators

NAME = "subclass"
_STATE_FILE = "trainer_state.json"
_NEVER_KEPT = {_STATE_FILE, "training_args.bin"}  # The second is a pickle with the Hub's token.

# Each method that saves a part, with the one that loads it.
_LOADER_OF = {
    "_save": "_load_from_checkpoint",
    "_save_optimizer_and_scheduler": "_load_optimizer_and_scheduler",
    "_save_scaler": "_load_scaler",
    "_save_rng_state": "_load_rng_state",
}
_SAVERS = ("_save_checkpoint", "save_model", *_LOADER_OF)
# What the names of the checkpoint's own files begin with.
_OWN_STEMS = {
    *("manifest", "XXH128SUMS", "SHA256SUMS"),
    *("assets", "model", "trainable", "optimizer", "scheduler", "scaler"),
    *("rng", "loader", "logged", "trainer_state", "found", "found_weights", "experiment", NAME),
    *("rank", "ranks", "position", "positions"),
}

Files = dict[str, bytes]


class Overrides(TreeItem):
    """The files that the overrides save. If other overrides load, the files are also this item's
    state, so that a resume has them wherever the checkpoint lies."""

    is_optional = True

    def __init__(self, trainer: Any, trial: Any) -> None:
        super().__init__(dict, self._note_loaded)
        self._trainer, self._trial = trainer, trial
        self._saves = any(map(self._overrides_of, _SAVERS))
        self._loaders = list(filter(self._overrides_of, _LOADER_OF.values()))
        # A loader that does not hand on to the Trainer's reads the Trainer's files itself.
        self._stock_savers = {
            saver
            for saver, loader in _LOADER_OF.items()
            if any(loader not in names_in(each) for each in self._overrides_of(loader))
        }
        self._files: Files = {}
        self._has_warned = False
        self.has_trained = False
        """Until then the overrides may lack what they would save."""

    def track(self, checkpoints: Checkpointer) -> None:
        """Call it after the other writers are added, whose files come first."""
        checkpoints.track(**{NAME: self})
        if self._saves:
            checkpoints._add_writer(f"{NAME}.files", self._write_beside)

    def _overrides_of(self, method: str) -> list[Any]:
        bases = type(self._trainer).__mro__
        own = (each for each in bases[: bases.index(Trainer)] if each.__module__ != __package__)
        return [vars(each)[method] for each in own if method in vars(each)]

    def capture(self, state: State) -> None:
        if self._saves and self.has_trained:
            with Generators(None).preserved():
                self._files = self._save()
        if self._loaders and self._files:
            names = sorted(self._files)
            state.set_value({name: {"$tensor": str(names.index(name))} for name in names})
            for index, name in enumerate(names):
                state.add(str(index), np.frombuffer(self._files[name], np.uint8))

    def _note_loaded(self, files: Any) -> None:
        if any(Path(name).is_absolute() or ".." in Path(name).parts for name in files or ()):
            raise StateMismatchError(f"the item {NAME!r} names a file outside its folder")
        self._files = {name: np.asarray(each).tobytes() for name, each in (files or {}).items()}

    def _write_beside(self, folder: Path) -> None:
        """Beside the checkpoint's own files if no name can clash, and else in a folder, unless the
        item has them."""
        taken = {*_OWN_STEMS, *(_stem(each.name) for each in folder.iterdir())}
        if taken.isdisjoint(map(_stem, self._files)):
            _write(self._files, folder)
        elif not self._loaders:
            _write(self._files, folder / f"{NAME}-files")

    def _save(self) -> Files:
        files, error = self._run_savers()
        if isinstance(error, OSError) and self._stock_savers != _LOADER_OF.keys():
            self._stock_savers = set(_LOADER_OF)  # It may work on what the Trainer has written.
            files, error = self._run_savers()
        if error and self._loaders:
            raise error
        if error and not self._has_warned:  # No resume reads them.
            self._has_warned = True
            name = type(self._trainer).__name__
            warnings.warn(f"stepkeep: checkpoints lack {name}'s own files: {error!r}", stacklevel=1)
        return files

    def _run_savers(self) -> tuple[Files, Exception | None]:
        """Returns what all ranks have written, or the first failure. The overrides find their
        folder by `output_dir`, so for now that is a folder of this rank's own."""
        trainer, args = self._trainer, self._trainer.args
        output = Path(args.output_dir).absolute()
        stage = output / f"_{NAME}-{args.process_index}"  # A push leaves out names with that start.
        files: Files = {}
        failure = None
        with ExitStack() as stack:
            shutil.rmtree(stage, ignore_errors=True)
            stack.callback(shutil.rmtree, stage, ignore_errors=True)
            stack.enter_context(swapped(args, "output_dir", str(stage / output.name)))
            stack.enter_context(swapped(args, "push_to_hub", False))
            run = trainer._get_output_dir(self._trial)
            folder = Path(run, f"checkpoint-{trainer.state.global_step}")
            try:
                folder.mkdir(parents=True)
                with self._saving_into(folder):
                    type(trainer)._save_checkpoint(trainer, trainer.model_wrapped, self._trial)
                files = _read(folder)
                shutil.rmtree(folder, ignore_errors=True)
                _write(_read(stage / output.name), output)  # Such as a model card.
            except Exception as error:  # noqa: BLE001 - The other ranks have to hear of it.
                failure = error
        if args.world_size == 1:
            return files, failure
        kind = failure and (OSError if isinstance(failure, OSError) else RuntimeError)
        results = gather_object([(files, kind and kind(repr(failure)))])
        failures = [each for _, each in results if each]
        if failures:
            return {}, failures[0]
        return {name: each for own, _ in reversed(results) for name, each in own.items()}, None

    @contextmanager
    def _saving_into(self, folder: Path) -> Iterator[None]:
        trainer = self._trainer

        def save_checkpoint(_original: Any, *_: Any, **__: Any) -> None:
            trainer.save_model(str(folder), _internal_call=True)
            trainer._save_optimizer_and_scheduler(str(folder))
            trainer._save_scaler(str(folder))
            trainer._save_rng_state(str(folder))
            trainer.state.save_to_json(str(folder / _STATE_FILE))

        def skip(
            original: Callable[..., Any], output_dir: Any = None, *args: Any, **more: Any
        ) -> None:
            """Weights that a subclass has added to the model's are its own."""
            weights = more.get("state_dict", args[0] if args else None)
            has_more = isinstance(weights, dict) and weights.keys() - trainer.model.state_dict()
            if output_dir is None or Path(output_dir) != folder or has_more:
                original(output_dir, *args, **more)

        skipped = _LOADER_OF.keys() - self._stock_savers
        if "_save" in skipped and not self._overrides_of("_save"):
            skipped.add("save_model")  # It would gather shards.
        wrappers = dict.fromkeys(skipped, skip) | {"_save_checkpoint": save_checkpoint}
        with _wrapping_trainer_class(trainer, wrappers):
            yield

    def load(self) -> None:
        """Call it after the restore. It may draw random numbers."""
        trainer = self._trainer
        if not self._files:
            return
        wrappers = dict.fromkeys(_LOADER_OF.values(), lambda *_, **__: None)
        with TemporaryDirectory() as folder, _wrapping_trainer_class(trainer, wrappers):
            _write(self._files, Path(folder))
            trainer.state.save_to_json(str(Path(folder, _STATE_FILE)))
            for name in self._loaders:
                is_of_weights = name == _LOADER_OF["_save"]
                if not (is_of_weights and trainer.is_deepspeed_enabled):
                    more = (
                        [trainer.model_wrapped] if is_of_weights and trainer.is_fsdp_enabled else []
                    )
                    self._overrides_of(name)[0](trainer, folder, *more)


def _stem(name: str) -> str:
    return name.replace("/", ".").replace("-", ".").partition(".")[0]


@contextmanager
def _wrapping_trainer_class(trainer: Any, wrappers: dict[str, Any]) -> Iterator[None]:
    """An override reaches the Trainer's method through `super`, which passes the instance by."""

    def method_for(name: str) -> Callable[..., Any]:
        original = vars(Trainer)[name]

        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self is not trainer:
                return original(self, *args, **kwargs)
            return wrappers[name](original.__get__(self), *args, **kwargs)

        return method

    methods: dict[str, Any] = {name: method_for(name) for name in wrappers}
    with patch.multiple(Trainer, **methods):
        yield


def _read(folder: Path) -> Files:
    files = (each for each in folder.rglob("*") if each.is_file() and each.name not in _NEVER_KEPT)
    return {each.relative_to(folder).as_posix(): each.read_bytes() for each in files}


def _write(files: Files, folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
