"""One checkpointer of the library: its lifetime, and the callbacks that lead to its items."""

import json
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from ctypes import byref, c_bool, c_char_p, c_void_p, sizeof, string_at
from typing import Any

from .._binding import abi
from .._binding.abi import Role
from .._binding.bridge import Bridge
from .._binding.errors import Error, InvalidUseError, raise_if
from .._codec.results import Control
from .._codec.saved import NewArrays, SavedItem
from .._codec.tree import dump
from .._items.deferred import DeferredTensors
from .._items.reserved_memory import ReservedMemory
from .._items.state import Descriptions, Item, RankChange, Saved, State
from .._torch.optimizer_hooks import OptimizerHooks
from .notices import Waiting
from .world import World

_CLOSED = "the Checkpointer is closed; call it inside its `with` block, or make a new one"

_READING = set(
    map(id, [abi.on_train_begin, abi.restore, abi.rollback, abi.load_weights, abi.verify])
)


class _Destroyer:
    """Destroys the checkpointer. It must not lead to the session's owner, as a listener may: so it
    holds only the side bridges, which are in use to the last."""

    def __init__(self, handle: c_void_p, lock: threading.Lock, bridge: Bridge) -> None:
        self.side_bridges: list[Bridge] = []
        self._handle, self._lock, self._bridge = handle, lock, weakref.ref(bridge)
        self._process = os.getpid()

    def now(self) -> None:
        if os.getpid() != self._process:  # A forked worker, in which the lock may be held for ever.
            return
        with self._lock:
            pointer, self._handle.value = self._handle.value, None
            abi.destroy(pointer)
        for bridge in filter(None, (self._bridge(), *self.side_bridges)):
            bridge.close()

    def when_dropped(self) -> None:
        """The collector may run in a side bridge's callback, on a thread that `now` would wait for."""
        if self.side_bridges and threading.get_ident() != threading.main_thread().ident:
            threading.Thread(target=self.now, daemon=False).start()
        else:
            self.now()


class _Refused(Item):
    def __init__(self, refusal: Error) -> None:
        self._kind, self._message = type(refusal), str(refusal)

    def capture(self, state: State) -> None:
        raise self._kind(self._message)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        raise self._kind(self._message)


def deferral(hooks: OptimizerHooks | None, trainable_only: bool) -> Callable[[Role], bool] | None:
    """With `hooks`, saves may overlap. Without, only weights that a save leaves out are read later."""
    if hooks:
        return lambda _: hooks.may_defer
    return (lambda role: role == Role.FROZEN_PARAMETER) if trainable_only else None


class Session:
    """A session ends with `close`, its owner or the interpreter. Each finishes a save."""

    def __init__(
        self, owner: object, settings: bytes, may_defer: Callable[[Role], bool] | None
    ) -> None:
        """`may_defer` says which tensors the library may read while training goes on."""
        self._handle = c_void_p()
        self._lock = threading.Lock()
        self._bridge = Bridge()
        self._items: dict[bytes, Item] = {}
        # What the library borrows, and each item's second phase, until the call returns.
        self._borrowed: list[State] = []
        self._pending: dict[Item, tuple[State, Callable[[], object]]] = {}
        self._captured: dict[str, State] = {}
        self._before_apply: list[Callable[[], object]] = []
        self._reserved: ReservedMemory | None = None
        self._weights_only = False
        self._world: World | None = None
        raise_if(abi.create(None, settings, byref(self._handle)))
        self._destroyer = _Destroyer(self._handle, self._lock, self._bridge)
        self._deferred = DeferredTensors(self._side_bridge(), may_defer) if may_defer else None
        self._finalize = weakref.finalize(owner, self._destroyer.when_dropped)
        self.waiting = Waiting()
        self.call(abi.set_interrupt, self._bridge.callback(self._while_waiting, 1), None)

    def _while_waiting(self, user: int) -> int | None:
        self.waiting.show()
        return self._bridge.check_interrupt(user)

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
                raise InvalidUseError(_CLOSED)
            self._weights_only = function is abi.load_weights
            self.waiting.begin(
                "reading a checkpoint" if id(function) in _READING else "waiting for a save"
            )
            self._pending, self._reserved = {}, None  # Ctrl-C may have cut the last clean-up short.
            try:
                self._bridge.call(function, (self._handle, *arguments), result)
            finally:
                self._borrowed.clear()
                self._pending.clear()
                self._captured.clear()
                self._before_apply.clear()
                self._reserved = None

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
        self._world = world
        if group := world.several_ranks():
            self.call(
                abi.join,
                world.describe(group, self._side_bridge()),
                then=lambda: world.enter(group),
            )

    def _side_bridge(self) -> Bridge:
        bridge = self._bridge.side_bridge()
        self._destroyer.side_bridges.append(bridge)
        return bridge

    def limit_waits(self, seconds: float) -> None:
        """Later waits that can be interrupted end that long from now."""
        self._bridge.wait_until = time.monotonic() + seconds

    def request_save(self) -> None:
        if not self._handle:
            raise InvalidUseError(_CLOSED)
        raise_if(abi.request_save(self._handle))  # It keeps the GIL, so `close` cannot cut in.

    def close(self) -> None:
        self._require_idle()
        if self._finalize.detach():
            self._destroyer.now()
        self._items.clear()

    def _require_idle(self) -> None:
        if self._lock.locked():
            raise InvalidUseError(
                "the Checkpointer is in use, by another thread or by the call that runs this "
                "listener or writer; only request_save may be called now"
            )

    def callback(self, function: Callable[[int], object]) -> int | None:
        """For a listener or a writer, which get one pointer."""

        def run(_user: int, pointer: int) -> None:
            function(pointer)

        return self._bridge.callback(run, 2)

    def note_refusal(self, name: str, refusal: Error) -> None:
        """Lets the library see a refusal as it sees its own, which it passes on to other ranks."""
        with suppress(Error):
            self.track(name.encode(errors="replace"), _Refused(refusal), lambda: None)

    def track(self, name: bytes, item: Item, then: Callable[[], object]) -> None:
        earlier: Descriptions = {}
        item.tracked_as = name.decode()

        def capture(_user: Any, pointer: int) -> None:
            nonlocal earlier
            state = State(pointer, earlier=earlier, deferred=self._deferred, others=self._captured)
            self._borrowed.append(state)
            item.capture(state)
            self._captured[name.decode()] = state
            earlier = state.descriptions

        def check(_user: Any, saved: int, pointer: int) -> None:
            if self._reserved is None:
                self._reserved = ReservedMemory(
                    [each for other in self._items.values() for each in other.fixed()]
                )
            source = Saved(
                saved, self._reserved, self._before_apply, weights_only=self._weights_only
            )
            targets = State(pointer, restoring=True)
            self._borrowed.append(targets)
            self._pending[item] = (targets, item.check(source, targets))
            targets.settle_parts(source)

        def apply(_user: Any, _saved: int) -> None:
            while self._before_apply:
                self._before_apply.pop()()
            targets, finish = self._pending.pop(item)
            targets.write_back()
            finish()

        def reshard(_user: Any, pointer: int) -> None:
            given = abi.Resharding.from_address(pointer)
            rank, ranks = (self._world.rank, self._world.size) if self._world else (0, 1)
            first = SavedItem(given.first)
            change = RankChange(given.saved_ranks, ranks, rank, given.seed, first)
            given.goes_on = item.reshard(NewArrays(first, None).tree, change)

        def keep_live(_user: Any, options: int) -> None:
            item.kept = frozenset(json.loads(string_at(options)))

        described = abi.Item(
            struct_size=sizeof(abi.Item),
            capture=self._bridge.callback(capture, 2),
            check=self._bridge.callback(check, 3),
            apply=self._bridge.callback(apply, 2),
            contract=None if item.contract is None else dump(item.contract),
            sharing=item.sharing,
            reshard=self._bridge.callback(reshard, 2),
            options=None if item.options is None else dump(item.options),
            optimizer=item.optimizer_id,
            keep_live=self._bridge.callback(keep_live, 2),
            identity=None if item.identity is None else dump(item.identity),
            is_optional=item.is_optional,
            holds_data_place=item.follows_the_loop,
        )

        def record() -> None:
            self._items[name] = item
            then()

        self.call(abi.track, name, described, then=record)
