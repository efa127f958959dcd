"""The public calls. Each translates its arguments, and leaves the deciding to the library."""

from __future__ import annotations

import builtins
import json
import os
import stat
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from ctypes import c_char_p, c_double, sizeof, string_at
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex, Unpack

from .._binding import abi
from .._binding.errors import InvalidSettingError
from .._binding.events import Event, read_event
from .._binding.paths import as_path
from .._codec import arguments
from .._codec.arguments import Which, options, text
from .._codec.plain import plain
from .._codec.results import CheckpointInfo, Control, LoadReport, Start, read_info, read_start
from .._codec.tree import dump, encode_value
from .._items.sharing import Shared, unwrap
from .._torch.optimizer_hooks import OptimizerHooks
from .._torch.pretrained import TokenizerWriter, writer_for
from .callback import Callback
from .engines import parts_of
from .notices import announce_start
from .rehearsal import Rehearsal
from .session import Session
from .settings import Settings, StrPath, effective_settings
from .tracked import Tracked
from .world import Group, World

Writer = Callable[[Path], object]


def _run_writer(write: Writer, path: int) -> None:
    folder = Path(os.fsdecode(string_at(path)))
    write(folder)
    # safetensors writes through a temporary file, which only its owner may read, whatever the umask.
    for parent, _, names in os.walk(folder):
        for file in (Path(parent, name) for name in names if name.endswith(".safetensors")):
            with suppress(OSError):  # It is another rank's, or the file system has no modes.
                if file.lstat().st_mode == stat.S_IFREG | 0o600:
                    file.chmod(folder.stat().st_mode & 0o666)


class Checkpointer(Callback):
    """One run's checkpoints. A step is the count of completed optimizer updates.

    One thread at a time may use it, and its callbacks must not; only `request_save` is exempt.
    Leaving a `with` block calls `on_train_end`, or `on_failure` after an exception, and `close`.

    Under `torch.distributed`, every rank of `group` makes the same calls in the same order.
    """

    def __init__(
        self,
        dir: StrPath,
        *,
        contract: Any = None,
        metadata: Any = None,
        group: Group = "world",
        position: int = 0,
        **settings: Unpack[Settings],
    ) -> None:
        """Checks the settings. The first call that writes creates and locks the run folder.

        `group` is "world" for the default process group if there is one by the first save or
        restore, another process group, or "alone". `position` says which part of a model-parallel
        model this rank holds.
        """
        self._world = World(group, position)
        quiet = settings.get("quiet", False)
        if not isinstance(quiet, bool):
            raise InvalidSettingError(f"quiet = {quiet!r}: expected True or False")
        # Encoded once, as there may be an iterator among them.
        given = json.loads(arguments.settings({**settings, "dir": dir}))
        effective = effective_settings(dump(given))
        overlap, quiet = effective["mode"] == "overlap", effective["quiet"]
        self._session = Session(self, dump(given | {"quiet": True}), overlap=overlap)
        rehearsal = os.environ.get("STEPKEEP_REHEARSAL")
        self._rehearsal = Rehearsal(rehearsal) if rehearsal else None
        self._hooks = OptimizerHooks(self._wait_for_copy)
        self._tracked = Tracked(self._session, self._hooks if overlap else None)
        self._training = False
        self._settings = effective
        if effective["local_dir"]:
            self._world.transport_timeout = effective["timeout_seconds"]
        self._session.waiting.is_shown = self._speaks
        self._restore_listeners: builtins.list[Callable[[Start], object]] = []
        self._has_restored = False
        self._pretrained: dict[str, Any] = {}  # Models whose writers are yet to be tracked.
        # For a trainer that then loads a file of its own.
        self._fresh_start_line: str | None = None
        if not quiet:
            self.add_listener(self._world.log)
        self.pin_contract(contract)
        self.set_metadata(metadata)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if not self._session.is_open:
            return
        if kind is None:
            self._closing(self.on_train_end if self._training else self._finish)
            return
        try:
            if issubclass(kind, KeyboardInterrupt):
                self._session.hurry(1)  # For uploads. A save to the run folder is always finished.
            self.on_failure()
        finally:
            self._release()

    def close(self) -> None:
        """Finishes a save in flight, starts none, and unlocks the run folder."""
        if self._session.is_open:
            self._closing(self._finish)

    # Tracking

    def track(self, /, **items: Any) -> None:
        """Tracks modules, optimizers, loaders, generators, dicts, arrays, and whatever has
        `state_dict` and `load_state_dict`. The default generators come along as the item "rng".
        A Hugging Face model brings its config, and a tokenizer is saved but not restored.
        `per_rank`, `per_position` or `replicated` around an item says which ranks share it."""
        for name in [name for name, value in items.items() if _is_tokenizer(value)]:
            self.track_writer(name, TokenizerWriter(items.pop(name)))
        self._tracked.add(items)
        for name, value in (each for given in items.items() for each in parts_of(*given).items()):
            if writer_for(name, value):
                self._pretrained[name] = value
        if self._rehearsal:
            self._rehearsal.tracked += [unwrap(each)[0] for each in items.values()]

    def track_files(self, name: str, path: StrPath) -> None:
        """Copies a file, or a folder's contents, into `assets/<name>/` at every save. This name
        may also be a relative path."""
        self._session.call(abi.track_files, text(name, "the name"), text(path, "the path"))

    def track_writer(self, name: str, writer: Writer | Shared[Writer]) -> None:
        """Calls `writer` in every save, to put files into the folder before it is published. It
        runs on rank 0, unless it is `per_rank` or `per_position`."""
        write, sharing = unwrap(writer)
        arguments.require_callable(write, "the writer")
        callback = self._session.callback(partial(_run_writer, write))
        sharing = sharing or abi.Sharing.REPLICATED
        self._session.call(abi.track_writer, text(name, "the name"), callback, None, sharing)

    def pin_contract(self, contract: Any) -> None:
        """Sets what must be equal on resume."""
        self._session.call(abi.pin_contract, dump(encode_value(plain(contract), "contract")))

    def set_metadata(self, metadata: Any) -> None:
        """Sets what is recorded, and returned on resume. It is copied now."""
        self._session.call(abi.set_metadata, dump(encode_value(metadata, "metadata")))

    def set_progress(self, progress: Any) -> None:
        """The same, for what changes as training goes on."""
        self._session.call(abi.set_progress, dump(encode_value(progress, "progress")))

    def add_listener(self, listener: Callable[[Event], object]) -> None:
        """`listener` runs on your thread, inside your calls."""
        arguments.require_callable(listener, "the listener")
        listen = self._session.callback(lambda event: listener(read_event(event)))
        self._session.call(abi.add_listener, listen, None)

    # The hooks

    def on_train_begin(self) -> Start:
        """Locks the run folder, and resumes as the settings say."""
        start = self._start(abi.on_train_begin)
        if self._speaks:
            announce_start(start, self._settings, self._fresh_start_line)
        if self._rehearsal:
            self._rehearsal.begin()
        return start

    def on_before_optimizer_step(self) -> None:
        """With `mode="overlap"`, parameters and optimizer state must not change before this.
        A tracked torch optimizer calls it by itself."""
        self._hooks.loop_has_its_own = True
        self._session.call(abi.on_before_optimizer_step)

    def on_step_end(self, step: SupportsIndex) -> Control:
        """After the optimizer and scheduler calls of `step`."""
        number = self._reach(step)
        self._tracked.note_step(number)
        return self._session.control(abi.on_step_end, number)

    def on_evaluation(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat]) -> Control:
        """With the metrics of the weights of `step`, before or after that step's end."""
        self._join()
        numbers = arguments.metrics(metrics)
        count = len(numbers)
        names, values = (c_char_p * count)(*numbers), (c_double * count)(*numbers.values())
        return self._session.control(abi.on_evaluation, self._reach(step), names, values, count)

    def on_epoch_end(self) -> Control:
        """After an epoch's evaluation."""
        self._tracked.note_epoch_end()
        return self._session.control(abi.on_epoch_end)

    def poll(self) -> Control:
        """Acts on signals, time and requests between two steps, as in a long evaluation."""
        return self._session.control(abi.poll)

    def on_train_end(self) -> None:
        """Saves the final step unless it is saved, exports, waits, and unlocks the run folder."""
        self._training = False
        if self._rehearsal:
            self._rehearsal.report(self._world.rank)
        self._session.call(abi.on_train_end)

    def on_failure(self) -> None:
        """In place of `on_train_end`: finishes a save in flight, and starts none."""
        self._training = False
        self._session.call(abi.on_failure)

    # Explicit calls. `which` is "latest", "best", a step, a tag, or the path of a checkpoint, a run
    # folder or a pointer file. `skip` and `trainable_only` take the place of those settings.

    def save(
        self,
        step: SupportsIndex,
        *,
        tag: str | None = None,
        folder: str | None = None,
        skip: Iterable[str] | None = None,
        trainable_only: bool | None = None,
        epoch: int | None = None,
        metrics: Mapping[str, float] | None = None,
    ) -> Path:
        """The state may change once this returns. It is durable once `wait` does.
        `tag` and `folder` name the folder, and a tag exempts it from retention. `epoch` and
        `metrics` are for state that other code has trained."""
        self._join()
        self._track_what_comes_along()
        self._has_restored = False
        given: dict[str, Any] = {
            "tag": tag,
            "folder": folder,
            "skip": skip,
            "trainable_only": trainable_only,
        }
        given |= {"epoch": epoch, "metrics": metrics}
        return as_path(self._session.text(abi.save, self._reach(step), options(given, "options")))

    def request_save(self) -> None:
        """Asks for a save at the next hook. Safe from any thread and in a signal handler."""
        self._session.request_save()

    def wait(self) -> None:
        """Returns once every save is durable, or raises its failure."""
        self._session.call(abi.wait)

    def restore(
        self,
        which: Which = "latest",
        *,
        skip: Iterable[str] | None = None,
        trainable_only: bool | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> Start:
        """After loading anything but the newest checkpoint, saving is refused."""
        given = options(
            {"skip": skip, "trainable_only": trainable_only, "rename": rename}, "options"
        )
        return self._start(abi.restore, arguments.which(which), given)

    def rollback(self, which: Which) -> Start:
        """Restores a checkpoint of this run, and sets every newer one aside."""
        return self._start(abi.rollback, arguments.which(which))

    def load_weights(
        self,
        which: Which,
        *,
        item: str = "model",
        from_item: str | None = None,
        rename: Mapping[str, str] | None = None,
        exclude: Iterable[str] | None = None,
        convert: bool = False,
    ) -> LoadReport:
        """Fills `item` alone, from a checkpoint or a safetensors file. `rename` replaces prefixes
        or patterns of saved names, `exclude` has shell patterns, and `convert` allows other float dtypes."""
        self._join()
        given = {"item": item, "from_item": from_item, "rename": rename, "exclude": exclude}
        encoded = options({**given, "convert": convert}, "options")
        report = json.loads(self._session.text(abi.load_weights, arguments.which(which), encoded))
        return LoadReport(report["missing"], report["unused"])

    def export_weights(
        self, *, module: str | None = None, dtype: Literal["bf16", "f16", "none"] | None = None
    ) -> Path:
        """Publishes weights alone under `exports/`. `module` is like "model.encoder"."""
        self._join()
        self._track_what_comes_along()
        given = options({"module": module, "dtype": dtype}, "options")
        return as_path(self._session.text(abi.export_weights, given))

    def list(self) -> builtins.list[CheckpointInfo]:
        """The run's checkpoints, oldest first."""
        return [read_info(row) for row in json.loads(self._session.text(abi.list_checkpoints))]

    def verify(self, which: Which = "latest") -> None:
        """Checks every byte, and the contract if one is pinned."""
        self._session.call(abi.verify, arguments.which(which))

    def _track_what_comes_along(self) -> None:
        """As late as can be, so that the user's own writers go first."""
        self._tracked.add_generators()
        models, self._pretrained = self._pretrained, {}
        # The value of such an item would be the same file.
        is_top_free = not self._tracked.has_any("config", "generation_config")
        for name, model in models.items():
            if writer := writer_for("" if name == "model" and is_top_free else name, model):
                self.track_writer(f"{name}.pretrained", writer)

    def _join(self) -> None:
        """Before each call that the ranks make together, as the process group may be new."""
        if not self._training:
            self._session.join(self._world)
            self._session.waiting.is_shown = self._speaks

    @property
    def _speaks(self) -> bool:
        return self._world.rank == 0 and not self._settings["quiet"]

    def _wait_for_copy(self) -> None:
        if self._training:
            self._session.call(abi.on_before_optimizer_step)

    def _reach(self, step: SupportsIndex) -> int:
        number = arguments.step(step)
        self._hooks.reach(number)
        if self._rehearsal and number >= self._rehearsal.last_step:
            self._rehearsal.report(self._world.rank)
        return number

    def _start(self, function: Any, *given: object) -> Start:
        self._join()
        self._track_what_comes_along()
        start = abi.Start(sizeof(abi.Start))
        begins = function is abi.on_train_begin
        # After a restore, `on_train_begin` goes on from there and loads nothing.
        loads = not (begins and self._has_restored)

        def record() -> None:
            self._training |= begins
            self._has_restored = not self._training
            self._hooks.start_at(start.step)

        self._session.call(function, *given, start, then=record)
        result = read_start(start)
        for listener in self._restore_listeners if loads and result.path else ():
            listener(result)
        return result

    # For CallbackList

    def _hold_saves(self) -> None:
        self._session.call(abi.hold_saves)

    def _release_saves(self, failed: bool, stopped: bool) -> Control:
        return self._session.control(abi.release_saves, failed, stopped)

    def _finish(self) -> None:
        """Waits for saves and uploads where Ctrl-C is answered, which it is not in a destructor."""
        self.wait()
        if self._settings["mirror"]:
            self.on_failure()

    def _closing(self, last_call: Callable[[], None]) -> None:
        """After Ctrl-C it stays open, as closing would wait. The save then ends at exit."""
        try:
            last_call()
        except Exception:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        self._session.close()
        self._training = False
        self._tracked.clear()
        self._restore_listeners.clear()


def _is_tokenizer(value: object) -> bool:
    return hasattr(type(value), "save_pretrained") and not hasattr(value, "state_dict")
