"""One checkpointer of the library: its lifetime, and the callbacks that lead to its items."""

import os
import threading
import weakref
from collections.abc import Callable
from ctypes import byref, c_bool, c_char_p, c_void_p, sizeof
from typing import Any

from . import _abi
from ._claims import Claims
from ._errors import InvalidUseError, raise_if
from ._gate import Gate
from ._loans import Loans
from ._results import Control
from ._state import Descriptions, Item, Saved, State, dump
from ._world import World


class _Ending:
    """Destroys the checkpointer. It must not lead to the session's owner, as a listener may: so it
    holds only the side gates, which are in use to the last."""

    def __init__(self, handle: c_void_p, lock: threading.Lock, gate: Gate) -> None:
        self.side_gates: list[Gate] = []
        self._handle, self._lock, self._gate = handle, lock, weakref.ref(gate)
        self._process = os.getpid()

    def now(self) -> None:
        if os.getpid() != self._process:  # A forked worker, in which the lock may be held for ever.
            return
        with self._lock:
            pointer, self._handle.value = self._handle.value, None
            _abi.destroy(pointer)
        for gate in filter(None, (self._gate(), *self.side_gates)):
            gate.close()

    def when_dropped(self) -> None:
        """The collector may run in a side gate's callback, on a thread that `now` would wait for."""
        if self.side_gates and threading.get_ident() != threading.main_thread().ident:
            threading.Thread(target=self.now, daemon=False).start()
        else:
            self.now()


class Session:
    """It ends with `close`, with its owner, or with the interpreter. Each finishes a save."""

    def __init__(self, owner: object, settings: bytes, *, overlap: bool) -> None:
        self._handle = c_void_p()
        self._lock = threading.Lock()
        self._gate = Gate()
        self._items: dict[bytes, Item] = {}
        # What the library borrows, and each item's second phase, until the call returns.
        self._borrowed: list[State] = []
        self._pending: dict[Item, tuple[State, Callable[[], object]]] = {}
        self._claims: Claims | None = None
        self._weights_only = False
        raise_if(_abi.create(None, settings, byref(self._handle)))
        self._ending = _Ending(self._handle, self._lock, self._gate)
        self._loans = Loans(self._side_gate()) if overlap else None
        self._finalize = weakref.finalize(owner, self._ending.when_dropped)
        self.call(_abi.set_interrupt, self._gate.callback(self._gate.check_interrupt, 1), None)

    @property
    def is_open(self) -> bool:
        return bool(self._handle)

    def call(
        self,
        function: Callable[..., int | None],
        *arguments: object,
        then: Callable[[], object] = lambda: None,
    ) -> None:
        """`then` records in Python what the call has done in the library. It runs if and only if
        the call has succeeded there, also after Ctrl-C, which may make it run twice."""
        result: list[int | None] = []
        try:
            self._call(function, arguments, result)
            then()
        except BaseException:
            if result == [None]:
                then()
            raise

    def _call(
        self,
        function: Callable[..., int | None],
        arguments: tuple[object, ...],
        result: list[int | None],
    ) -> None:
        self._require_idle()
        with self._lock:
            if not self._handle:
                raise InvalidUseError("the Checkpointer is closed")
            self._weights_only = function is _abi.load_weights
            self._pending, self._claims = {}, None  # Ctrl-C may have cut the last clean-up short.
            try:
                self._gate.call(function, (self._handle, *arguments), result)
            finally:
                self._borrowed.clear()
                self._pending.clear()
                self._claims = None

    def control(self, hook: Callable[..., int | None], *arguments: object) -> Control:
        """Calls a hook whose last argument is its answer."""
        stop = c_bool()
        self.call(hook, *arguments, stop)
        return Control(stop.value)

    def text(self, function: Callable[..., int | None], *arguments: object) -> str:
        """Calls a function whose last argument is its result."""
        result = c_char_p()
        self.call(function, *arguments, result)
        return os.fsdecode(result.value or b"")

    def join(self, world: World) -> None:
        if group := world.several_ranks():
            self.call(
                _abi.join, world.describe(group, self._side_gate()), then=lambda: world.enter(group)
            )

    def _side_gate(self) -> Gate:
        gate = self._gate.side_gate()
        self._ending.side_gates.append(gate)
        return gate

    def request_save(self) -> None:
        if not self._handle:
            raise InvalidUseError("the Checkpointer is closed")
        raise_if(_abi.request_save(self._handle))  # It keeps the GIL, so `close` cannot cut in.

    def close(self) -> None:
        self._require_idle()
        if self._finalize.detach():
            self._ending.now()
        self._items.clear()

    def _require_idle(self) -> None:
        if self._lock.locked():
            raise InvalidUseError(
                "the Checkpointer is in use, by another thread or around this callback; "
                "only request_save may be called now"
            )

    def callback(self, function: Callable[[int], object]) -> int | None:
        """For a listener or a writer, which get one pointer."""

        def run(_user: int, pointer: int) -> None:
            function(pointer)

        return self._gate.callback(run, 2)

    def track(self, name: bytes, item: Item, then: Callable[[], object]) -> None:
        earlier: Descriptions = {}

        def capture(_user: Any, pointer: int) -> None:
            nonlocal earlier
            state = State(pointer, earlier=earlier, loans=self._loans)
            self._borrowed.append(state)
            item.capture(state)
            earlier = state.descriptions

        def check(_user: Any, saved: int, pointer: int) -> None:
            targets = State(pointer, restoring=True)
            self._borrowed.append(targets)
            if self._claims is None:
                self._claims = Claims(
                    [each for other in self._items.values() for each in other.fixed()]
                )
            finish = item.check(
                Saved(saved, self._claims, weights_only=self._weights_only), targets
            )
            self._pending[item] = (targets, finish)

        def apply(_user: Any, _saved: int) -> None:
            targets, finish = self._pending.pop(item)
            targets.write_back()
            finish()

        described = _abi.Item(
            struct_size=sizeof(_abi.Item),
            capture=self._gate.callback(capture, 2),
            check=self._gate.callback(check, 3),
            apply=self._gate.callback(apply, 2),
            contract=None if item.contract is None else dump(item.contract),
            sharing=item.sharing,
        )

        def record() -> None:
            self._items[name] = item
            then()

        self.call(_abi.track, name, described, then=record)
