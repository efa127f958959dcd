"""A checkpointer's place among the ranks of `torch.distributed`, and their store."""

import logging
import sys
from ctypes import c_char_p, sizeof, string_at
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from .._binding import abi
from .._binding.bridge import Bridge
from .._binding.errors import InvalidUseError, RankFailedError
from .._binding.events import LEVELS, Event, log_event
from .._codec.arrays import is_instance
from .transport import open_transport

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Group: TypeAlias = "ProcessGroup | Literal['world', 'alone']"

_ABSENT = b"\0"  # No value of the library's holds a NUL.


class World:
    """This process's place among the ranks: a world of one, until it enters a process group."""

    def __init__(self, group: Group, position: int) -> None:
        is_named = isinstance(group, str) and group in ("world", "alone")
        if not (is_named or is_instance(group, "torch.distributed", "ProcessGroup")):
            raise InvalidUseError(
                f'group = {group!r}: expected "world", "alone" or a process group of this rank'
            )
        if type(position) is not int or position not in range(2**31):
            raise InvalidUseError(f"position = {position!r}: expected an integer from 0")
        self.rank, self.size = 0, 1
        self.transport_timeout: float | None = None  # If there are local saves to copy.
        self._group: Any = group
        self._position = position

    def log(self, event: Event) -> None:
        """Ranks other than 0 log only failures."""
        if self.rank == 0 or LEVELS[event.kind] >= logging.ERROR:
            log_event(event)

    def several_ranks(self) -> Any:
        """The process group that is yet to be entered, or None."""
        group = self._group
        if group == "world":
            distributed = sys.modules.get("torch.distributed")
            if not (distributed and distributed.is_available() and distributed.is_initialized()):
                return None
            group = distributed.group.WORLD
        return None if group == "alone" or group.size() == 1 else group

    def enter(self, group: Any) -> None:
        # The group is let go of, or `destroy_process_group` could not end its threads.
        self.rank, self.size, self._group = group.rank(), group.size(), "alone"

    def describe(self, group: Any, bridge: Bridge) -> abi.World:
        store = _Store(group)
        world = abi.World(
            struct_size=sizeof(abi.World),
            rank=group.rank(),
            size=group.size(),
            position=self._position,
            set=bridge.callback(store.set, 3),
            get=bridge.callback(store.get, 3),
            remove=bridge.callback(store.remove, 2),
        )
        if self.transport_timeout and (transport := open_transport(group, self.transport_timeout)):
            world.send = bridge.callback(transport.send, 4)
            world.receive = bridge.callback(transport.receive, 4)
        return world


class _Store:
    """The callbacks of `stepkeep_world`, over a c10d Store."""

    def __init__(self, group: Any) -> None:
        from torch.distributed.distributed_c10d import _world

        # Older torch has only its map of groups, which lacks one that was constructed directly.
        listed = _world.pg_map.get(group)
        # The original may host the server. It is not used, as the trainer may block in it.
        self._original: Any = listed[1] if listed else group.get_group_store()
        self._store = self._original.clone() if hasattr(self._original, "clone") else self._original
        self._value = b""

    def set(self, _user: int, key: int, value: int) -> None:
        self._ask("set", key, string_at(value))

    def get(self, _user: int, key: int, result: int) -> None:
        # This changes nothing, and returns the expected value if the key is absent. A `get` after
        # a `check` would block if another rank removed the key in between.
        self._value = self._ask("compare_set", key, _ABSENT, _ABSENT)
        if self._value != _ABSENT:
            c_char_p.from_address(result).value = self._value

    def remove(self, _user: int, key: int) -> None:
        self._ask("delete_key", key)

    def _ask(self, method: str, key: int, *values: bytes) -> Any:
        try:
            return getattr(self._store, method)(string_at(key).decode(), *values)
        except RuntimeError as error:  # Each of c10d's errors is one.
            raise RankFailedError(str(error).partition("\n")[0]) from None
