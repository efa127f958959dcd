"""Calls several callbacks as one. The library decides what their failures and answers mean."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from operator import methodcaller, setitem
from typing import Any, Self, SupportsFloat

from .._binding.errors import InvalidUseError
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
        start = Start(0, 0, None, None, None)
        for member in sorted(self._all_members(), key=lambda each: not each.state):
            answer = member.begin()
            if answer and not start.path and (answer.path or answer.step > start.step):
                start = answer
        for member in self._all_members():
            member.is_restored = False
        return start

    def on_before_optimizer_step(self) -> None:
        """Calls each callback's `on_before_optimizer_step`."""
        self._dispatch(methodcaller("on_before_optimizer_step"))

    def on_step_end(self, step: int) -> Control:
        """Calls each callback's `on_step_end`, and then saves if a save is due.

        Args:
            step: The count of completed optimizer updates.

        Returns:
            Whether any callback asks to stop.
        """
        return self._dispatch(methodcaller("on_step_end", step))

    def on_evaluation(self, step: int, metrics: Mapping[str, SupportsFloat]) -> Control:
        """Calls each callback's `on_evaluation`, and then saves if a save is due.

        Args:
            step: The step whose weights were evaluated.
            metrics: The results by name.

        Returns:
            Whether any callback asks to stop.
        """
        return self._dispatch(methodcaller("on_evaluation", step, metrics))

    def on_epoch_end(self) -> Control:
        """Calls each callback's `on_epoch_end`, and then saves if a save is due.

        Returns:
            Whether any callback asks to stop.
        """
        return self._dispatch(methodcaller("on_epoch_end"))

    def poll(self) -> Control:
        """Calls each callback's `poll`, and then saves if a save is due.

        Returns:
            Whether any callback asks to stop.
        """
        return self._dispatch(methodcaller("poll"))

    def on_train_end(self) -> None:
        """Calls each callback's `on_train_end`.

        Callbacks with state are called last, so that their clean-up comes after the final save.
        """
        self._end(methodcaller("on_train_end"))

    def on_failure(self) -> None:
        """Calls each callback's `on_failure`. Use it in place of `on_train_end` after an error."""
        self._end(methodcaller("on_failure"))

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

    def _dispatch(self, hook: Callable[[Callback], Any]) -> Control:
        """A Checkpointer hears of a hook first, so that the others find it at the right step, and
        acts on it last."""
        checkpointers = self._checkpointers()
        own, others = _Failures(), _Failures()
        stopped = finished = stop = False
        try:
            for checkpoints in checkpointers:
                with own.kept():
                    checkpoints._hold_saves()
                    hook(checkpoints)
            for member in self._all_members():
                if not isinstance(member.callback, Checkpointer):
                    with others.kept():
                        stopped |= bool(hook(member.callback))
            finished = not others
        finally:
            for checkpoints in checkpointers:
                with (others or own).kept():
                    stop |= checkpoints._release_saves(not finished, stopped).stop
        _Failures(own + others).raise_first()
        return Control(stop or stopped)

    def _end(self, hook: Callable[[Callback], Any]) -> None:
        """Callbacks with state end last, so that the final checkpoint holds that of its step."""
        self._training = False
        failures = _Failures()
        for member in sorted(self._all_members(), key=lambda each: bool(each.state)):
            member.is_restored = False
            with failures.kept():
                hook(member.callback)
        failures.raise_first()


class _Member:
    def __init__(self, callback: Callback) -> None:
        self.callback = callback
        self.state = callback.checkpoint_state()
        self.is_restored = False
        self._connected: list[Checkpointer] = []

    def begin(self) -> Start | None:
        undo = [_remember(unwrap(item)[0]) for item in self.state.values() if self.is_restored]
        answer = self.callback.on_train_begin()
        for put_back in undo:
            put_back()
        return answer

    def connect(self, checkpoints: Checkpointer) -> None:
        """Has it track this callback's state, and tell of its restores and commits."""
        if checkpoints is self.callback or checkpoints in self._connected:
            return
        checkpoints.track(**self.state)
        checkpoints.add_listener(partial(_tell_of_commit, self.callback))
        checkpoints._restore_listeners.append(self._tell_of_restore)
        self._connected.append(checkpoints)

    def _tell_of_restore(self, start: Start) -> None:
        self.is_restored = True
        self.callback.on_restore(start)


def _remember(item: Any) -> Callable[[], object]:
    """Returns what gives `item` its present state again."""
    if hasattr(item, "load_state_dict"):
        return partial(item.load_state_dict, deepcopy(item.state_dict()))
    if isinstance(item, MutableMapping):
        members, undo = dict(item), [_remember(each) for each in item.values()]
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


class _Failures(list[Exception]):
    """Lets every call run, and keeps the exceptions for afterwards. Ctrl-C is not kept waiting."""

    @contextmanager
    def kept(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:  # noqa: BLE001
            self.append(failure)

    def raise_first(self) -> None:
        if self:
            raise self[0]
