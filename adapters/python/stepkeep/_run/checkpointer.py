"""The public calls. Each translates its arguments, and leaves the deciding to the library."""

from __future__ import annotations

import builtins
import json
import os
import signal
import stat
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from ctypes import c_char_p, c_double, sizeof, string_at
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, SupportsFloat, SupportsIndex, Unpack

from .._binding import abi
from .._binding.errors import Error, InvalidSettingError
from .._binding.events import Event, read_event
from .._binding.paths import as_path
from .._codec import arguments
from .._codec.arguments import Which, options, text
from .._codec.plain import plain
from .._codec.results import CheckpointInfo, Control, LoadReport, Start, read_info, read_start
from .._codec.tree import dump, encode_value
from .._items.sharing import Shared, unwrap
from .._torch.optimizer_hooks import OptimizerHooks
from .._torch.pretrained import ModelWriter, writer_for
from .._torch.tokenizer_files import TokenizerWriter, WatchedWriter, is_tokenizer
from .callback import Callback
from .engines import parts_of
from .exits import is_deliberate_exit
from .first_steps import FirstSteps
from .notices import announce_start
from .rehearsal import Rehearsal
from .session import Session, deferral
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
    """Saves and resumes one training run.

    Give it your state with `track`, call `on_train_begin` to resume, and call `on_step_end` after
    each optimizer update. The settings decide when it saves and what it keeps.

    ```python
    with stepkeep.Checkpointer("runs/lm", every_steps=500, keep_last=3) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        for step in range(checkpoints.on_train_begin().step + 1, 10_001):
            train_one_step()
            if checkpoints.on_step_end(step).stop:
                break
    ```

    A *step* is the count of completed optimizer updates. An *item* is one tracked object, such as
    `model`. A loop that decides for itself can use `save` and `restore` in place of the hooks.

    **The `with` block.** Leaving it calls `on_train_end` and then `close`, also by `sys.exit(0)`
    between two updates. After an exception or any other exit, such as a signal handler's, it calls
    `on_failure` in place of `on_train_end`. Without a block, a save in progress is finished when
    the Checkpointer is garbage collected or the interpreter exits.

    **SIGTERM and Ctrl-C.** During training they wait for the next hook, which saves the step. Then
    the process ends, or gets its `KeyboardInterrupt`. A second Ctrl-C acts at once. None of this
    applies if you set `signals`, or have a handler of your own.

    **Failed saves.** Saves are written in the background. If one fails, the next `on_step_end`,
    `on_evaluation`, `on_epoch_end`, `poll`, `save` or `wait` does its own work and then raises the
    error. You may catch it and train on. If no save has succeeded since, `on_train_end` raises it
    again. A save that holds NaN raises `UnhealthyError` in the same way.

    **Threads.** One thread at a time may use a Checkpointer, and its listeners and
    writers must not call it. `request_save` is exempt from both rules. Calls release the GIL.
    `KeyboardInterrupt` ends a wait or a verification, and the save goes on. A forked process, such as a
    loader's worker, cannot use its parent's Checkpointer.

    **Several ranks.** Every rank of `group` must make the same calls in the same order, except for
    `poll`, `request_save`, `wait`, `list` and `verify`. If they do not, or a rank dies, you get
    `RanksDisagreeError` or `RankFailedError`.

    Args:
        dir: The run folder, or `s3://bucket/prefix`. The first call that writes creates and locks
            it, so a Checkpointer that only reads can work beside a running job.
        contract: Values that must be the same on resume, such as `{"batch": 32}`. See
            `pin_contract`.
        metadata: Values to record in each checkpoint, which are never compared. See `set_metadata`.
        group: The ranks that save together. `"world"` is the default process group of
            `torch.distributed`, if there is one by the first `on_train_begin`, save or restore. So
            you may create the Checkpointer before `init_process_group`. You may also pass a
            process group, or `"alone"` for this process only. Code under `if rank == 0` needs
            `"alone"`, or it waits for the other ranks.
        position: Which part of a model-parallel model this rank holds. See `per_position`.
        **settings: When to save, what to keep and where to start, such as `every_steps=500`,
            `keep_last=3` or `signals=["SIGTERM"]`. The manual explains each in `docs/reference/settings.md`.

    Raises:
        InvalidSettingError: A setting is unknown, has a bad value, or contradicts another.
        InvalidUseError: `group` or `position` is none of the above.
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
        self._world = World(group, position)
        quiet = settings.get("quiet", False)
        if not isinstance(quiet, bool):
            raise InvalidSettingError(f"quiet = {quiet!r}: expected True or False")
        # Encoded once, as there may be an iterator among them.
        given = json.loads(arguments.settings({**settings, "dir": dir}))
        effective = effective_settings(dump(given))
        quiet = effective["quiet"]
        self._hooks = OptimizerHooks(self._wait_for_copy)
        hooks = self._hooks if effective["mode"] == "overlap" else None
        self._session = Session(
            self, dump(given | {"quiet": True}), deferral(hooks, effective["trainable_only"])
        )
        rehearsal = os.environ.get("STEPKEEP_REHEARSAL")
        self._rehearsal = Rehearsal(rehearsal) if rehearsal else None
        self._tracked = Tracked(self._session, hooks, effective["skip"])
        self._first_steps = FirstSteps(self._tracked, effective)
        self._training = False
        self._is_under_trainer = self._is_exiting = False
        self._next_sigint_check = 0.0
        self._settings = effective
        if effective["local_dir"]:
            self._world.transport_timeout = effective["timeout_seconds"]
        self._session.waiting.is_shown = self._prints_notices
        self._restore_listeners: builtins.list[Callable[[Start], object]] = []
        self._has_restored = False
        self._has_saved_or_started = False
        self._pretrained: dict[str, ModelWriter] = {}  # Those that are yet to be tracked.
        self._model_writers: dict[str, ModelWriter] = {}  # All, by item.
        # For a trainer that then loads a file of its own.
        self._fresh_start_line: str | None = None
        if not quiet:
            self.add_listener(self._world.log)
        self.pin_contract(contract)
        self.set_metadata(metadata)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._session.is_open:
            return
        if error is None or self._may_end_after(error):
            # A rehearsal ends in `on_train_end`, also for a program that calls no hook.
            self._close_after(
                self.on_train_end
                if self._training or self._rehearsal
                else self._wait_for_saves_and_uploads
            )
            return
        try:
            if isinstance(error, KeyboardInterrupt):
                # For uploads. A save to the run folder is always finished.
                self._session.limit_waits(1)
            self.on_failure()
        finally:
            self._release()

    def close(self) -> None:
        """Waits for a save in progress, starts no new one, and unlocks the run folder.

        The `with` block calls this for you. It does not make the final save: `on_train_end` does.
        Closing twice is harmless. Other calls on a closed Checkpointer raise `InvalidUseError`.

        Raises:
            Error: The save in progress failed. The Checkpointer is closed all the same.
        """
        if self._session.is_open:
            self._close_after(self._wait_for_saves_and_uploads)

    # Tracking

    def track(self, /, **items: Any) -> None:
        """Adds objects to what is saved and restored. Call it before `on_train_begin`.

        ```python
        counts = {"tokens": 0}  # Numbers and other immutable values go into a dict.
        checkpoints.track(model=model, optimizer=optimizer, loader=loader, counts=counts)
        ```

        You can track any object that can be restored in place, such as:

        - a torch module, optimizer, scheduler or data loader. Track an optimizer in the same call
          as its model, or after it;
        - anything else that has `state_dict` and `load_state_dict`;
        - a dict, a dataclass or an `argparse.Namespace`;
        - a tensor, or a NumPy or DLPack array;
        - a random generator of `random`, NumPy or torch;
        - a Hugging Face model, which is saved with its config, or a tokenizer or processor, which
          is saved and never restored;
        - a list, or an instance of your own class.

        Besides an object's `state_dict`, the attributes that training changes come back too. The
        manual says which in `docs/reference/attributes.md`.

        These are saved without being asked for: the default random generators of Python, NumPy and
        torch, as the item `rng`; each parameter's `requires_grad`; gradients that a later update
        will use; and the scheduler and the gradient scaler of a tracked optimizer. The train or eval
        mode is not. With several ranks, wrap an object in `per_rank`, `per_position`,
        `partitioned` or `replicated` to say which ranks share it.

        **Modules**

        - Wrappers such as `DistributedDataParallel`, `torch.compile` and activation checkpointing
          do not change the saved names.
        - A buffer that has changed its shape, or was `None`, comes back in its saved shape. A lazy
          module needs one batch first.
        - The settings of PEFT adapters, such as `r`, are part of the contract.
        - A Hugging Face model's config goes into a subfolder, unless the item is named `model` and
          none is named `config`. A PEFT model with other trained weights gets no adapter files.

        **Optimizers and schedulers**

        - Their types must be the saved ones. An option that the program has changed, such as the
          rate, applies from the resume on. State that the checkpoint lacks is dropped.
        - Groups are matched by their parameters' names, so order matters only to LBFGS. Parameters
          of several items are named `<item>.<name>`.
        - A group from `add_param_group` is added again, and an optimizer that another holds as an
          attribute is saved with it.

        **Generators.** One that the checkpoint lacks is left as it is. A process saves those of the
        GPUs that it uses. They go back to as many GPUs in use, or else to those with the saved
        numbers; if neither is possible, skip `rng`. A machine without a GPU ignores them. The same
        holds for XLA and for any accelerator with a module such as `torch.npu`, of which only
        stand-ins have been tested. One that has no `get_rng_state` is refused, unless you skip `rng`.

        **What a restore overwrites**

        - Modules, tensors and arrays are filled in place.
        - A dict is filled in place too, and so is each container and array in it that has the
          same type and place as the saved one. So your other references to them stay valid. It
          also means that a restore writes into whatever you put there: use
          `{"best": data[0].clone()}`, as `{"best": data[0]}` would overwrite your data.
        - An array in a dict that shares memory with other tracked state is replaced by a new one.
          A container that appears twice is filled at its first place, and replaced at the second.
        - `load_state_dict` and `set_extra_state` get new arrays, as they would from `torch.load`.
          That takes memory for a second copy, so track a large module or optimizer directly and
          not inside an object of your own. Tensors that require gradients, and DLPack arrays of
          other libraries, are the exception: they are filled in place first.
        - A new tensor goes to the device of the one that it replaces, or else to the kind of
          device that it was saved from. Other new arrays are NumPy arrays. An array that appeared
          twice in an item comes back as one array.
        - A restore also calls your `state_dict`. If your `load_state_dict` raises, other items
          may have changed already, and saving is refused until a restore succeeds.

        Args:
            **items: The objects, each under the name that it gets in the checkpoint. A name is
                made of letters, digits, `_` and `-`.

        Raises:
            InvalidUseError: The name is taken or not allowed, or the object is immutable or a
                handle, such as a number or a file.
            UnsupportedError: The object holds a value that cannot be stored without pickle. The
                message gives its path.
        """
        for name in [name for name, value in items.items() if is_tokenizer(value)]:
            self._add_writer(name, TokenizerWriter(items.pop(name)))
        self._tracked.add(items)
        for name, value in (each for given in items.items() for each in parts_of(*given).items()):
            if writer := writer_for(value):
                self._pretrained[name] = self._model_writers[name] = writer

    def track_files(self, name: str, path: StrPath) -> None:
        """Copies a file, or a folder's contents, into `assets/<name>/` of every checkpoint.

        A restore leaves `path` alone. Read the saved copy under `start.path / "assets" / name`.

        Args:
            name: The name of the copy's folder. It may have slashes, as in `"data/vocabulary"`.
            path: The file or folder. It is read again at every save.

        Raises:
            NotFoundError: `path` does not exist.
            InvalidUseError: The name is taken or not allowed, or the run folder is inside `path`.
        """
        self._session.call(abi.track_files, text(name, "the name"), text(path, "the path"))
        self._tracked.writers.add(name)

    def track_writer(self, name: str, writer: Writer | Shared[Writer]) -> None:
        """Calls a function of yours in every save, to write files into the checkpoint.

        Training waits while it runs. Its files are checksummed and published with the rest. A
        restore does not load them: read them under `Start.path`.

        ```python
        checkpoints.track_writer("notes", lambda folder: (folder / "notes.txt").write_text(notes))
        ```

        Args:
            name: The name by which `skip` and error messages refer to the writer.
            writer: A function that takes the checkpoint's folder. An exception in it fails the
                save, and reaches you unchanged. With several ranks it runs on rank 0 only, unless
                you wrap it in `per_rank` or `per_position`.

        Raises:
            InvalidUseError: The name is taken or not allowed, or `writer` is not callable.
        """
        write, sharing = unwrap(writer)
        arguments.require_callable(write, "the writer")
        is_replicated = sharing in (None, abi.Sharing.REPLICATED)
        self._add_writer(name, WatchedWriter(write) if is_replicated else write, sharing)

    def _add_writer(self, name: str, write: Writer, sharing: abi.Sharing | None = None) -> None:
        callback = self._session.callback(partial(_run_writer, write))
        sharing = sharing or abi.Sharing.REPLICATED
        self._session.call(abi.track_writer, text(name, "the name"), callback, None, sharing)
        self._tracked.writers.add(name)

    def pin_contract(self, contract: Any) -> None:
        """Sets the values that must be the same on resume. It replaces any earlier contract.

        Put in whatever would make a resume wrong if it changed: the data set, the batch size, the
        tokenizer. A resume with other values raises `ContractMismatchError`. To change one on
        purpose, name it in the setting `accept_changes`.

        Args:
            contract: Usually a dict. The order of keys does not matter, `1` equals `1.0`, a tuple
                equals a list, a path equals its text, and a dataclass or an `argparse.Namespace`
                equals the dict of its fields.

        Raises:
            UnsupportedError: It holds an array, or a value that cannot be stored without pickle.
        """
        self._session.call(abi.pin_contract, dump(encode_value(plain(contract), "contract")))

    def set_metadata(self, metadata: Any) -> None:
        """Sets facts about the run to record in later checkpoints, such as a git commit.

        They are never compared. A resume returns the saved ones as `Start.metadata`.

        Args:
            metadata: Usually a dict. It is copied now, so later changes to it are not saved.

        Raises:
            UnsupportedError: It holds an array, or a value that cannot be stored without pickle.
        """
        self._session.call(abi.set_metadata, dump(encode_value(metadata, "metadata")))

    def set_progress(self, progress: Any) -> None:
        """Sets the loop's own record of where it stands, to save in later checkpoints.

        A resume returns it as `Start.progress`. Set it before the `on_step_end` that it describes.

        Args:
            progress: A value such as `{"shard": 7}`. It is copied now, so call this again when it
                changes, or `track` the dict instead.

        Raises:
            UnsupportedError: It holds an array, or a value that cannot be stored without pickle.
        """
        encoded = dump(encode_value(progress, "progress"))
        self._session.call(abi.set_progress, encoded)
        self._first_steps.loaders.progress = encoded

    def add_listener(self, listener: Callable[[Event], object]) -> None:
        """Calls a function with each `Event`, such as a finished save or a warning.

        The listener runs on your thread, inside your next call to the Checkpointer, so it needs no
        locks. It runs on every rank, and also with `quiet=True`.

        Args:
            listener: A function that takes the event. It may call no method of the Checkpointer
                but `request_save`. An exception in it reaches you unchanged.

        Raises:
            InvalidUseError: `listener` is not callable.
        """
        arguments.require_callable(listener, "the listener")
        listen = self._session.callback(lambda event: listener(read_event(event)))
        self._session.call(abi.add_listener, listen, None)

    # The hooks

    def on_train_begin(self) -> Start:
        """Locks the run folder and resumes the run. Call it once, after `track`.

        By default it loads the newest good checkpoint into the tracked objects, and starts at step
        0 if the folder has none. A checkpoint that is damaged, holds NaN or is a partial save is
        passed over, with a `fell_back` event. The settings `resume` and `init_from` choose another
        start. If you have called `restore` or `rollback` before, it goes on from that checkpoint.

        It prints one line that says where the run starts, unless `quiet` is set.

        Returns:
            Where the run stands. The next update is `step + 1`.

        Raises:
            InvalidSettingError: `skip` names something that is not tracked.
            LockedError: Another job is writing to the run folder.
            ContractMismatchError: The contract differs from the saved one.
            StateMismatchError: Names, shapes or dtypes differ from the saved ones, or the
                checkpoint holds an item that is neither tracked nor named in `skip`.
            WorldMismatchError: The checkpoint was saved by another number of ranks.
            NoneUsableError: The folder has checkpoints, but none can be resumed, or the newest
                lacks a tracked item that `skip` does not name.
            NotFoundError: `resume` or `init_from` names a checkpoint that does not exist.
            BehindError: `resume` names an older checkpoint than the newest. Use `rollback`.
            AlreadyExistsError: `resume` is `"never"`, and the folder has checkpoints.
        """
        self._is_exiting = False
        self._check_sigint_handler()
        if self._rehearsal and (self._tracked.has_loader or self._is_under_trainer):
            self._rehearsal.expect_epochs()
        start = self._start(abi.on_train_begin)
        if not self._is_under_trainer:
            self._first_steps.begin(start.step, refuses_state=not self._rehearsal)
        if self._prints_notices:
            announce_start(start, self._settings, self._fresh_start_line)
        if self._rehearsal:
            self._rehearsal.begin()
        return start

    def on_before_optimizer_step(self) -> None:
        """Says that the parameters are about to change. Most Python loops need not call it.

        With `mode="overlap"`, a save copies the state during the next forward and backward pass,
        and this call waits for that copy. Each tracked torch optimizer makes the call by itself.
        Make it yourself before anything else that changes parameters or optimizer state, such as
        a CUDA graph's replay. After a step without it, saves are `async`.

        Raises:
            InvalidUseError: `on_train_begin` has not been called.
        """
        self._hooks.note_call_by_loop()
        self._tracked.updates.began()
        self._session.call(abi.on_before_optimizer_step)

    def on_step_end(self, step: SupportsIndex) -> Control:
        """Reports a finished update, and saves it if a save is due.

        Call it after the optimizer's and the scheduler's `step`. With gradient accumulation you
        may call it after every micro-batch, with the same number until the next update. A save
        that falls due in between waits for that update.

        Args:
            step: The count of completed optimizer updates, so 1 after the first.

        Returns:
            Whether to stop, after one of `signals` or for `stop_after_seconds`. If `stop` is true,
                this step is already saved, and you must leave the loop.

        Raises:
            InvalidUseError: `on_train_begin` has not been called, the loop has ignored `stop`, or
                `step` is lower than the run's. Count on from the step that `on_train_begin` gave.
                In the first steps also: `step` does not count the updates, or training uses a
                loader, a scheduler or a scaler that a resume would start afresh.
            UnhealthyError: A save has found NaN or infinity. See the setting `on_nan`.
            Error: This save or an earlier one failed, such as with `IoError` for a full disk.
        """
        number = self._note_step(step)
        self._tracked.note_step(number)
        self._first_steps.note_step(number)
        self._tracked.updates.ended(number)
        self._tracked.gradients.note_step_end()
        if time.monotonic() >= self._next_sigint_check:
            self._check_sigint_handler()
        return self._session.control(abi.on_step_end, number)

    def on_evaluation(self, step: SupportsIndex, metrics: Mapping[str, SupportsFloat]) -> Control:
        """Records metrics for a step. If `keep_best` would keep that step, it is saved.

        Call it before or after that step's `on_step_end`, and before the next update. Later, the
        metrics are recorded only if the step has a checkpoint.

        An evaluation that draws random numbers or steps a scheduler changes the state, so run it
        before `on_step_end`. At an epoch's end, evaluate, call `on_epoch_end`, and then call this.

        Another process may call it for a saved step, without `on_train_begin`, to add metrics.

        Args:
            step: The step whose weights were evaluated.
            metrics: Numbers or one-element tensors by name, such as `{"val_loss": 0.31}`.

        Returns:
            Whether to stop, as for `on_step_end`.

        Raises:
            InvalidUseError: A metric is not a single number.
            LockedError: You are adding metrics to a run that another job is training.
            Error: A save failed.
        """
        self._join()
        numbers = arguments.metrics(metrics)
        count = len(numbers)
        names, values = (c_char_p * count)(*numbers), (c_double * count)(*numbers.values())
        return self._session.control(abi.on_evaluation, self._note_step(step), names, values, count)

    def on_epoch_end(self) -> Control:
        """Reports the end of an epoch, and saves if `every_epochs` says so.

        Call it after the epoch's evaluation. `Start.epoch` counts these calls. With a tracked
        loader, a run that was saved at an epoch's last step resumes before this call, so that
        evaluation runs again. Without one, this call saves that step once more.

        Returns:
            Whether to stop, as for `on_step_end`.

        Raises:
            InvalidUseError: `on_train_begin` has not been called.
            Error: A save failed.
        """
        self._tracked.note_epoch_end()
        return self._session.control(abi.on_epoch_end)

    def poll(self) -> Control:
        """Acts on signals, timers and `request_save` during a long pause between two steps.

        Call it now and then in a long evaluation, so that a preemption is answered in time. Do not
        call it inside an evaluation that changes tracked state, as it may save.

        Returns:
            Whether to stop, as for `on_step_end`.

        Raises:
            InvalidUseError: `on_train_begin` has not been called.
            Error: A save failed.
        """
        return self._session.control(abi.poll)

    def on_train_end(self) -> None:
        """Saves the last step, waits for all saves and uploads, and unlocks the run folder.

        The `with` block calls this for you. The last step is not saved again if it is saved
        already, and not at all with `save_final=False`. If the setting `export` is on and training
        has finished, rather than been stopped, it also exports the weights.

        Raises:
            Error: The final save failed, or an earlier one did and none has succeeded since.
        """
        self._training = False
        self._first_steps.end()
        if self._rehearsal:
            self._rehearsal.report(self._world.rank, self._tracked.saved_objects)
        self._session.call(abi.on_exit if self._is_exiting else abi.on_train_end)

    def on_failure(self) -> None:
        """Waits for a save in progress, starts no new one, and unlocks the run folder.

        Call it in place of `on_train_end` when the loop has raised, as the state may then be half
        updated. The `with` block does that for you.

        If several ranks have not yet started or saved together, this waits up to ten seconds for
        the others, so that they get the error too.
        """
        if self._tracked.is_meant_to_save:
            with suppress(Error):  # It would hide the failure that has led here.
                self._join()
        self._end_without_saving()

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
        """Saves the tracked state now, whatever the settings say about when to save.

        It returns once the state is copied, so you may train on. The files are written in the
        background: call `wait` if you need them on disk. It also works without `on_train_begin`.

        ```python
        path = checkpoints.save(step, tag="before-finetuning")
        checkpoints.wait()
        ```

        Args:
            step: The count of completed optimizer updates.
            tag: A name for the checkpoint and its folder. Retention never deletes a tagged
                checkpoint, and `restore` finds it by its tag.
            folder: A name for the folder, without that protection. By default the folder is named
                after `tag`, or else by the setting `name`.
            skip: The names of items, or the paths of attributes such as `"model.cache"`, to leave
                out of this save. `None` uses the setting.
            trainable_only: Whether to leave out frozen parameters. `None` uses the setting.
            epoch: The count of completed epochs to record, as when you convert another tool's
                checkpoint. `None` uses the run's own count.
            metrics: Metrics to record, besides those that `on_evaluation` has given for `step`.

        Returns:
            The checkpoint's folder. It may not exist until `wait` returns.

        Raises:
            AlreadyExistsError: A checkpoint has that name. See the setting `on_existing`.
            BehindError: The run has a later step. Use `rollback` to go back.
            InvalidUseError: Nothing is tracked, the name is not allowed, or an update is half done.
            UnsupportedError: An item holds a value that cannot be stored without pickle.
            Error: An earlier save failed in the background.
        """
        self._join()
        self._track_companions()
        self._has_restored, self._has_saved_or_started = False, True
        skip = arguments.reusable(skip)
        given: dict[str, Any] = {
            "tag": tag,
            "folder": folder,
            "skip": skip,
            "trainable_only": trainable_only,
        }
        given |= {"epoch": epoch, "metrics": metrics}
        number = self._note_step(step)
        self._tracked.updates.ended(number, by_save=True)
        self._tracked.gradients.settle()
        encoded = options(given, "options")
        with self._tracked.found.skipping(skip):
            return as_path(self._session.text(abi.save, number, encoded))

    def request_save(self) -> None:
        """Asks for a save at the next hook between two updates, and returns at once.

        That is usually the next `on_step_end`, so the loop must be calling the hooks. Training goes
        on afterwards. Several requests before that hook make one save, and a step that is saved
        already is not saved again. With several ranks, a request on any one makes all of them save,
        at a step that they agree on.

        Unlike the other methods, it may be called from any thread, a signal handler or a listener.

        ```python
        signal.signal(signal.SIGUSR1, lambda *_: checkpoints.request_save())
        ```

        To save and then stop on a signal, use the setting `signals` instead.

        Raises:
            InvalidUseError: The Checkpointer is closed.
        """
        self._session.request_save()

    def wait(self) -> None:
        """Waits until every save begun so far is on stable storage.

        It does not wait for uploads to a `mirror`. `on_train_end` does.

        Raises:
            Error: A save failed, such as with `IoError` for a full disk.
        """
        self._session.call(abi.wait)

    def restore(
        self,
        which: Which = "latest",
        *,
        skip: Iterable[str] | None = None,
        trainable_only: bool | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> Start:
        """Loads a checkpoint into the tracked objects.

        You do not need it to resume: `on_train_begin` does that. Use it to evaluate or export a
        checkpoint, or to resume with other options. Checksums, the contract, names, shapes and
        dtypes are all checked before any tracked object changes.

        ```python
        checkpoints.restore("latest", skip=["ema"])  # The checkpoint has no "ema" yet.
        start = checkpoints.on_train_begin()  # Goes on from there, and saves "ema" from now on.
        ```

        During training, the current step is saved first, unless `save_final` is off. After you
        restore an older checkpoint than the newest, saving raises `BehindError`. To train on from
        an older one, use `rollback`.

        Args:
            which: `"latest"`, `"best"`, a step, a tag, or the path of a checkpoint, a run folder
                or a pointer file. A string is tried in that order, so write `"./best"` for a
                folder of that name. `"latest"` passes over checkpoints that cannot be used.
            skip: The names of items, or the paths of attributes such as `"model.cache"`, to leave
                as they are. `None` uses the setting.
            trainable_only: Whether to accept a checkpoint that was saved without its frozen
                parameters. `None` uses the setting.
            rename: Rules for weights whose names have changed, as in `load_weights`. They also
                apply to the parameter names in an optimizer's state.

        Returns:
            The checkpoint's step, epoch, path, progress and metadata.

        Raises:
            NotFoundError: There is no such checkpoint.
            ContractMismatchError: The contract differs from the saved one.
            StateMismatchError: An item is missing, or names, shapes or dtypes differ.
            WorldMismatchError: The checkpoint was saved by another number of ranks.
            NoneUsableError: `which` is `"latest"`, and no checkpoint can be used.
            Error: The checkpoint is damaged, as with `ChecksumMismatchError`.
        """
        skip = arguments.reusable(skip)
        given = options(
            {"skip": skip, "trainable_only": trainable_only, "rename": rename}, "options"
        )
        return self._start(abi.restore, arguments.which(which), given, skip=skip)

    def rollback(self, which: Which) -> Start:
        """Goes back to an earlier checkpoint of this run, so that training continues from there.

        It restores that checkpoint and moves the newer ones to `set-aside/`. Later resumes ignore
        those. Call it before `on_train_begin` or during training, and count on from the step that
        it returns. If you are looping over a tracked loader, start that loop again.

        Do not leave a fixed `rollback(1000)` in a script that is restarted, or it goes back at
        every start. For a single time, run `stepkeep rollback DIR --to 1000` instead.
        `stepkeep rollback DIR --undo` reverses either.

        Args:
            which: The checkpoint, named as in `restore`.

        Returns:
            The checkpoint's step, epoch, path, progress and metadata.

        Raises:
            InvalidUseError: The checkpoint belongs to another run, or has been set aside.
            UnhealthyError: The checkpoint holds NaN or infinity.
            LockedError: Another job is writing to the run folder.
            Error: Any error of `restore`.
        """
        return self._start(abi.rollback, arguments.which(which))

    def load_weights(
        self,
        which: Which,
        *,
        item: str = "model",
        from_item: str | None = None,
        strict: bool = True,
        rename: Mapping[str, str] | None = None,
        exclude: Iterable[str] | None = None,
        convert: bool = False,
    ) -> LoadReport:
        """Loads weights into one tracked item, and leaves the step and all other items alone.

        Use it to start from pretrained weights. Call it before `on_train_begin`: a new run then
        starts from these weights, and a resumed run replaces them with its own. During training,
        the current step is saved first, unless `save_final` is off.

        Saved names and shapes that a module's load hooks convert are loaded as `load_state_dict`
        would load them, unless the module is sharded. The hooks then run twice, first as a trial.
        A Hugging Face model also takes the names and shapes that its `save_pretrained` writes.

        ```python
        checkpoints.track(model=model, optimizer=optimizer)
        report = checkpoints.load_weights(
            "pretrained/model.safetensors", rename={"module.": ""}, exclude=["head.*"]
        )
        print(report.missing)  # ["head.weight", "head.bias"]
        ```

        Args:
            which: A checkpoint, named as in `restore`. It may also be a safetensors file, a
                safetensors index, or a folder that holds `model.safetensors` or its index. Files
                of `torch.save` are refused, as loading them can run code.
            item: The tracked item to load into.
            from_item: The checkpoint's item to read. `None` means the same name as `item`. For
                example, `from_item="ema"` loads the saved item `ema` into `model`.
            strict: Whether the saved names must match the item's. With `False`, as in torch's
                `load_state_dict`, names that only one side has are skipped and reported. A
                different shape is still an error, so `exclude` that tensor. So is having no name
                in common.
            rename: Rules that turn saved names into the item's. A key without `*` is a prefix, as
                in `{"module.": ""}`. A key with `*` is a pattern for the whole name, as in
                `{"*.gamma": "*.weight"}`. Each name gets the first prefix that matches, and then
                the first pattern that matches. A rule that matches nothing gives a warning.
            exclude: Shell patterns for tensors not to load, such as `["head.*"]`. They must match
                the whole name, after `rename`. A pattern that matches nothing gives a warning.
            convert: Whether to convert between float16, bfloat16, float32 and float64. By default
                a different dtype is an error.

        Returns:
            The names of the item's tensors that were not loaded, and of the saved ones that were
                not used.

        Raises:
            StateMismatchError: Names, shapes or dtypes differ, or the checkpoint lacks the item.
                Nothing has changed. The message suggests a `rename` and an `exclude` if any fit.
            ContractMismatchError: They are an adapter that was trained with other settings, such
                as `lora_alpha`, or on other frozen weights. `accept_changes` lifts that.
            NotFoundError: There is no such checkpoint or file.
            MalformedError: The file is not safetensors.
            InvalidUseError: `item` is not tracked, or `exclude` matches every saved tensor.
        """
        self._join()
        writer = self._model_writers.get(item)
        given: dict[str, Any] = {
            "item": item,
            "from_item": from_item,
            "rename": rename,
            "exclude": exclude,
        }
        if isinstance(which, str | os.PathLike) and os.path.exists(which):
            given["contract"] = self._tracked.contract_beside(Path(which), item)
            given["export_plan"] = writer and writer.plan_for_loading()
        encoded = options({**given, "convert": convert, "strict": bool(strict)}, "options")
        report = json.loads(self._session.text(abi.load_weights, arguments.which(which), encoded))
        if writer and isinstance(which, str | os.PathLike):
            writer.note_loaded(Path(which), from_item or item)
        return LoadReport(report["missing"], report["unused"])

    def export_weights(
        self, *, module: str | None = None, dtype: Literal["bf16", "f16", "none"] | None = None
    ) -> Path:
        """Writes the current weights, without the training state, to a new folder in `exports/`.

        It returns when the export is on stable storage. Exports are never overwritten or pruned.
        That of a Hugging Face model has its config and a tracked tokenizer, and opens with
        `from_pretrained`. That of a PEFT model is its adapter. To export an earlier checkpoint,
        `restore` it first.

        Args:
            module: An item, such as `"model"`, or a submodule, such as `"model.encoder"`. A
                submodule's prefix is dropped from the names. `None` means every item that has
                parameters.
            dtype: `"bf16"` or `"f16"` rounds floats to that type, and `"none"` keeps each tensor's
                dtype. `None` uses the setting `export`, whose default is `"none"`. A tensor that
                would overflow keeps its dtype, and a warning names it.

        Returns:
            The export's folder. If an equal export is there already, that one is returned.

        Raises:
            InvalidUseError: There are no such weights, or an update is half done.
            IoError: The files could not be written.
        """
        self._join()
        self._track_companions()
        given = options({"module": module, "dtype": dtype}, "options")
        return as_path(self._session.text(abi.export_weights, given))

    def list(self) -> builtins.list[CheckpointInfo]:
        """Lists the run's checkpoints. It takes no lock, and reads no tensors.

        Returns:
            The checkpoints, oldest first, and then those that are set aside. A save that is still
                being written is not among them.
        """
        return [read_info(row) for row in json.loads(self._session.text(abi.list_checkpoints))]

    def verify(self, which: Which = "latest") -> None:
        """Checks every byte of a checkpoint, and its contract if you have set one.

        It loads nothing and takes no lock. It returns only if all is well.

        Args:
            which: The checkpoint, named as in `restore`. There is no fallback to an older one.

        Raises:
            NotFoundError: There is no such checkpoint.
            ChecksumMismatchError: A file's bytes have changed.
            FileListMismatchError: A file is missing.
            MalformedError: A file is not in its format.
            ContractMismatchError: The contract differs from the saved one.
        """
        self._session.call(abi.verify, arguments.which(which))

    def _track_companions(self) -> None:
        """Adds the generators and the models' configs, late, so that the user's writers go first."""
        self._tracked.add_found_optimizers()
        self._first_steps.add_items(is_own_loop=not self._is_under_trainer)
        world = self._world  # An item must not keep the Checkpointer alive.
        self._tracked.add_companions(lambda: world.size)
        writers, self._pretrained = self._pretrained, {}
        # The value of such an item would be the same file.
        is_top_free = not self._tracked.has_any("config", "generation_config")
        for name, writer in writers.items():
            self._add_writer(f"{name}.pretrained", partial(writer.write_unasked, name, is_top_free))
        for name, writer in writers.items():
            if name == "model" or not self._tracked.has_any("model"):
                self._require_exportable(writer)

    def _add_model_writer(self, name: str, item: str, writer: ModelWriter) -> None:
        """For a trainer's adapter, which lays the checkpoint out itself."""
        self._add_writer(name, writer)
        self._model_writers[item] = writer
        self._require_exportable(writer)

    def _require_exportable(self, writer: ModelWriter) -> None:
        if self._settings["export"] != "none" or self._settings["export_every_steps"]:
            writer.require_exportable()

    def _join(self) -> None:
        """Joins the process group, which may be new at any call that the ranks make together."""
        if not self._training:
            self._session.join(self._world)
            self._session.waiting.is_shown = self._prints_notices

    @property
    def _prints_notices(self) -> bool:
        return self._world.rank == 0 and not self._settings["quiet"]

    def _set_runtime_handler(self, number: signal.Signals) -> None:
        self._session.call(abi.set_runtime_handler, number)

    def _check_sigint_handler(self) -> None:
        """Tells the library if Ctrl-C has Python's own handler. It is called again and again, as
        `asyncio.run` and others swap that handler out and back."""
        self._next_sigint_check = time.monotonic() + 1e-3
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            self._set_runtime_handler(signal.SIGINT)

    def _may_end_after(self, error: BaseException) -> bool:
        """Whether `error` leaves the loop as a return would. If so, the end is that of an exit."""
        if not is_deliberate_exit(error):
            return False
        # A trainer calls the program's code only after drawing a batch, or before its own records.
        self._is_exiting = not (self._is_under_trainer or self._tracked.updates.is_under_way)
        if self._training and not self._is_exiting:
            warnings.warn(
                "stepkeep: sys.exit came in the middle of a step, which is not saved. To end with a "
                "save, exit right after on_step_end, or ask the trainer to stop",
                stacklevel=3,
            )
        return self._is_exiting

    def _wait_for_copy(self) -> None:
        if self._training:
            self._session.call(abi.on_before_optimizer_step)

    def _note_step(self, step: SupportsIndex) -> int:
        number = arguments.step(step)
        if self._hooks.note_step(number):
            self._tracked.updates.began()
        if self._rehearsal and number >= self._rehearsal.last_step:
            self._rehearsal.report(self._world.rank, self._tracked.saved_objects)
        return number

    def _start(self, function: Any, *given: object, skip: Iterable[str] | None = None) -> Start:
        self._join()
        found = self._tracked.found
        if not self._has_saved_or_started:
            found.start_over()
        self._track_companions()
        self._tracked.note_settings(self._settings)
        start = abi.Start(sizeof(abi.Start))
        begins = function is abi.on_train_begin
        if begins:
            self._tracked.require_skipped_paths()
        # After a restore, `on_train_begin` goes on from there and loads nothing.
        loads = not (begins and self._has_restored)

        def record() -> None:
            self._training |= begins
            found.has_begun |= begins
            self._has_saved_or_started = True
            self._has_restored = not self._training
            self._hooks.start_at(start.step)

        with found.skipping(skip):
            self._session.call(function, *given, start, then=record)
        result = read_start(start)
        self._tracked.updates.started(result.step)
        self._tracked.gradients.note_start()
        self._first_steps.end()
        for name, writer in self._model_writers.items():
            if loads and result.path:
                writer.note_loaded(result.path, name)
        for listener in self._restore_listeners if loads and result.path else ():
            listener(result)
        return result

    # For CallbackList

    def _hold_saves(self) -> None:
        self._session.call(abi.hold_saves)

    def _release_saves(self, failed: bool, stopped: bool) -> Control:
        return self._session.control(abi.release_saves, failed, stopped)

    def _wait_for_saves_and_uploads(self) -> None:
        """Waits for saves and uploads where Ctrl-C is answered, which it is not in a destructor."""
        self.wait()
        if self._tracked.has_refused:
            self.on_failure()
        elif self._settings["mirror"]:
            self._end_without_saving()

    def _end_without_saving(self) -> None:
        self._training = False
        self._first_steps.end()
        self._session.call(abi.on_failure)

    def _close_after(self, last_call: Callable[[], None]) -> None:
        """After Ctrl-C nothing is closed, as that would wait. The save then ends at exit."""
        try:
            last_call()
        except Exception:
            self._release()
            raise
        self._release()

    def _release(self) -> None:
        self._session.close()
        self._training = False
        self._first_steps.end()
        self._tracked.clear()
        self._model_writers.clear()
        self._restore_listeners.clear()
