"""Calls several callbacks as one. The library decides which is called when."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from copy import deepcopy
from ctypes import c_bool, c_int32, c_int64
from functools import partial
from operator import setitem
from typing import Any, Self, SupportsFloat, cast

from .._binding import abi
from .._binding.bridge import Bridge
from .._binding.errors import CallbackFailedError, InvalidUseError
from .._binding.events import Event
from .._codec.arrays import can_be_made, is_tensor
from .._codec.results import Control, Start
from .._items.sharing import unwrap
from .callback import Callback
from .checkpointer import Checkpointer
from .exits import is_deliberate_exit


class CallbackList(Callback):
    """Calls several callbacks as one, in the order in which they were added.

    ```python
    with stepkeep.CallbackList([checkpoints, TokenCount()]) as callbacks:
        for step in range(callbacks.on_train_begin().step + 1, 1_000_000):
            train_one_step()
            if callbacks.on_step_end(step).stop:
                break
    ```

    Leaving the `with` block calls `on_train_end`, or `on_failure` after an exception, as a
    `Checkpointer`'s block does.

    It does not matter where in the list a `Checkpointer` stands:

    - It saves after all other callbacks have returned from the hook, so the checkpoint has their
      state for that step. To get such a save from a callback, call `request_save`. `save` would
      not wait for the callbacks after yours.
    - If a callback raises, on any rank, that step is not saved, and there is a `skipped` event.
      If the loop goes on, its next step is saved instead.
    - If a callback asks to stop, call the step's `on_step_end` unless you have, and leave the
      loop. `on_train_end` then saves the step. It exports only if the run has reached
      `total_steps`. All ranks must leave their loops at the same step.

    If a callback raises, the others are still called, and then the first exception is raised.
    Only `on_train_begin` ends at the first exception.

    Args:
        callbacks: The callbacks to start with. One of them may be another `CallbackList`.

    Raises:
        InvalidUseError: As for `add`.
    """

    def __init__(self, callbacks: Iterable[Callback] = ()) -> None:
        self._members: list[_Member] = []
        self._training = False
        for callback in callbacks:
            self.add(callback)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if not self._training:
            return
        has_ended = error is None or (
            is_deliberate_exit(error)
            and all(each._may_end_after(error) for each in self._checkpointers())
        )
        (self.on_train_end if has_ended else self.on_failure)()

    def add(self, callback: Callback) -> None:
        """Appends a callback, and tracks its `checkpoint_state`. Call it before `on_train_begin`.

        Args:
            callback: A `Callback`, such as a `Checkpointer`.

        Raises:
            InvalidUseError: It is not a `Callback`, or the name of its state is taken.
        """
        if not isinstance(callback, Callback):
            raise InvalidUseError(
                f"{callback!r} is not a stepkeep.Callback; pass an instance of a subclass"
            )
        self._members.append(_Member(callback))
        try:
            self._connect()
        except BaseException:
            self._members.pop()
            raise

    def on_train_begin(self) -> Start:
        """Calls each callback's `on_train_begin`, which makes a Checkpointer resume the run.

        Callbacks with state are called first, so that their set-up cannot overwrite what the resume
        loads. If you have called `restore` before, their restored state is put back after their
        set-up.

        Returns:
            Where the run stands, from the first callback that has resumed it, or else step 0.
        """
        self._connect()  # A nested list may have grown.
        self._training = True
        _, start = self._dispatch(abi.Phase.BEGIN, _Member.begin)
        for member in self._all_members():
            member.is_restored = False
        return start

    def on_before_optimizer_step(self) -> None:
        """Calls each callback's `on_before_optimizer_step`."""
        self._in_training(lambda each: each.on_before_optimizer_step())

    def on_step_end(self, step: int) -> Control:
        """Calls each callback's `on_step_end`, and then saves if a save is due.

        Args:
            step: The count of completed optimizer updates.

        Returns:
            Whether any callback asks to stop.
        """
        return self._in_training(lambda each: each.on_step_end(step))

    def on_evaluation(self, step: int, metrics: Mapping[str, SupportsFloat]) -> Control:
        """Calls each callback's `on_evaluation`, and then saves if a save is due.

        Args:
            step: The step whose weights were evaluated.
            metrics: The results by name.

        Returns:
            Whether any callback asks to stop.
        """
        return self._in_training(lambda each: each.on_evaluation(step, metrics))

    def on_epoch_end(self) -> Control:
        """Calls each callback's `on_epoch_end`, and then saves if a save is due.

        Returns:
            Whether any callback asks to stop.
        """
        return self._in_training(lambda each: each.on_epoch_end())

    def poll(self) -> Control:
        """Calls each callback's `poll`, and then saves if a save is due.

        Returns:
            Whether any callback asks to stop.
        """
        return self._in_training(lambda each: each.poll())

    def on_train_end(self) -> None:
        """Calls each callback's `on_train_end`.

        Callbacks with state are called last, so that their clean-up comes after the final save.
        """
        self._end(lambda each: each.on_train_end())

    def on_failure(self) -> None:
        """Calls each callback's `on_failure`. Use it in place of `on_train_end` after an error.

        Callbacks with state are called last, so that their clean-up comes after a save in progress.
        """
        self._end(lambda each: each.on_failure())

    def _all_members(self) -> Iterator["_Member"]:
        for member in self._members:
            if isinstance(member.callback, CallbackList):
                yield from member.callback._all_members()
            else:
                yield member

    def _checkpointers(self) -> list[Checkpointer]:
        callbacks = (member.callback for member in self._all_members())
        return [each for each in callbacks if isinstance(each, Checkpointer)]

    def _connect(self) -> None:
        for checkpoints in self._checkpointers():
            for member in self._all_members():
                member.connect(checkpoints)

    def _in_training(self, hook: Callable[[Callback], Any]) -> Control:
        return self._dispatch(abi.Phase.TRAINING, lambda member: hook(member.callback))[0]

    def _end(self, hook: Callable[[Callback], Any]) -> None:
        self._training = False
        for member in self._all_members():
            member.is_restored = False
        self._dispatch(abi.Phase.END, lambda member: hook(member.callback))

    def _dispatch(self, phase: abi.Phase, hook: "_Hook") -> tuple[Control, Start]:
        return _Dispatch(list(self._all_members()), phase, hook).run()


_Hook = Callable[["_Member"], Any]


class _Dispatch:
    """Makes the calls that the library asks for, for one hook."""

    def __init__(self, members: list["_Member"], phase: abi.Phase, hook: _Hook) -> None:
        self._members, self._phase, self._hook = members, phase, hook
        self._bridge = Bridge()  # One for each hook, as a callback may call its own list.
        self._starts = {-1: Start(0, 0, None, None, None)}
        self._failures: list[Exception] = []

    def run(self) -> tuple[Control, Start]:
        flags = (c_int32 * len(self._members))(*(each.flags for each in self._members))
        stop, start_from = c_bool(), c_int64()
        try:
            make_call = self._bridge.callback(self._make_call, 2)
            arguments = (self._phase, flags, len(flags), make_call, None, stop, start_from)
            self._bridge.call(abi.dispatch, arguments, [])
        except CallbackFailedError:
            if not self._failures:
                raise
        finally:
            self._bridge.close()
        if self._failures:
            raise self._failures[0]
        return Control(stop.value), self._starts[start_from.value]

    def _make_call(self, user: int, pointer: int) -> int | None:
        call = abi.Call.from_address(pointer)
        member = self._members[call.member]
        checkpoints = cast(Checkpointer, member.callback)
        # After Ctrl-C or an exit, no other hook runs, and the step is not saved.
        interruption = self._bridge.check_interrupt(user)
        if interruption and call.action != abi.Action.RELEASE_SAVES:
            return interruption
        abi.error_destroy(interruption)
        try:
            if call.action == abi.Action.HOLD_SAVES:
                checkpoints._hold_saves()
            elif call.action == abi.Action.RELEASE_SAVES:
                failed = call.failed or bool(interruption)
                call.stop = checkpoints._release_saves(failed, call.stopped).stop
            else:
                self._pass_on(self._hook(member), call)
        except Exception as failure:
            self._failures.append(failure)  # The bridge would make a stepkeep.Error anew.
            raise CallbackFailedError("a callback has failed") from failure
        return None

    def _pass_on(self, answer: Any, call: abi.Call) -> None:
        if self._phase == abi.Phase.TRAINING:
            call.stop = bool(answer)
        elif self._phase == abi.Phase.BEGIN and answer:
            call.step, call.has_resumed = answer.step, bool(answer.path)
            self._starts[call.member] = answer


class _Member:
    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self.state = callback.checkpoint_state()
        self.flags = abi.Member.HAS_STATE * bool(self.state)
        self.flags |= abi.Member.IS_CHECKPOINTER * isinstance(callback, Checkpointer)
        self.is_restored = False
        self._connected: list[Checkpointer] = []

    def begin(self) -> Start | None:
        undo = [_snapshot(unwrap(item)[0]) for item in self.state.values() if self.is_restored]
        answer = self.callback.on_train_begin()
        for put_back in undo:
            put_back()
        return answer

    def connect(self, checkpoints: Checkpointer) -> None:
        """Has `checkpoints` track the callback's state, and report its restores and commits."""
        if checkpoints is self.callback or checkpoints in self._connected:
            return
        checkpoints.track(**self.state)
        checkpoints.add_listener(partial(_tell_of_commit, self.callback))
        checkpoints._restore_listeners.append(self._tell_of_restore)
        self._connected.append(checkpoints)

    def _tell_of_restore(self, start: Start) -> None:
        self.is_restored = True
        self.callback.on_restore(start)


def _snapshot(item: Any) -> Callable[[], object]:
    """Returns a function that gives `item` its present state again."""
    if hasattr(item, "load_state_dict"):
        return partial(item.load_state_dict, deepcopy(item.state_dict()))
    if isinstance(item, MutableMapping):
        members, undo = dict(item), [_snapshot(each) for each in item.values()]
        steps: list[Callable[[], object]] = [item.clear, partial(item.update, members), *undo]
        return lambda: [step() for step in steps]
    if isinstance(item, list):
        return partial(setitem, item, slice(None), deepcopy(item))
    if can_be_made(item):
        array = item.detach() if is_tensor(item) else item
        return partial(setitem, array, ..., deepcopy(array))
    return lambda: None


def _tell_of_commit(callback: Callback, event: Event) -> None:
    if event.kind == "committed":
        callback.on_commit(event)
