"""Moves the copies of local saves between ranks, through `torch.distributed`."""

import weakref
from contextlib import suppress
from ctypes import c_char, c_int32
from datetime import timedelta
from typing import Any

from .._binding.errors import IoError


class Transport:
    """The callbacks `send` and `receive` of `stepkeep_world`."""

    def __init__(self, group: Any) -> None:
        # torch.distributed owns the group, and must be able to end its threads.
        self._group = weakref.ref(group)
        weakref.finalize(self, _destroy, self._group).atexit = False  # type: ignore[misc]

    def send(self, _user: int, rank: int | None, address: int, size: int) -> None:
        self._move("send", rank, address, size)

    def receive(self, _user: int, rank: int | None, address: int, size: int) -> None:
        self._move("recv", rank, address, size)

    def _move(self, method: str, rank: int | None, address: int, size: int) -> None:
        import torch

        block = torch.frombuffer((c_char * size).from_address(address), dtype=torch.uint8)
        if (group := self._group()) is None:
            raise IoError("the process group has been destroyed")
        try:
            getattr(group, method)([block], c_int32(rank or 0).value, 0).wait()
        except RuntimeError as error:  # Each of c10d's errors is one.
            raise IoError(str(error).partition("\n")[0]) from None


def open_transport(group: Any, timeout_seconds: float) -> Transport | None:
    """A Gloo group of the same ranks, so that no copy waits behind the trainer's collectives or
    needs a device. None if torch has no Gloo, or does not know `group`."""
    from torch import distributed
    from torch.distributed.distributed_c10d import _world

    if not distributed.is_gloo_available() or group not in _world.pg_map:
        return None
    ranks = distributed.get_process_group_ranks(group)
    own = distributed.new_group(
        ranks,
        timeout=timedelta(seconds=timeout_seconds),
        backend="gloo",
        use_local_synchronization=len(ranks) < distributed.get_world_size(),
    )
    return Transport(own)


def _destroy(reference: "weakref.ref[Any]") -> None:
    from torch import distributed

    if (group := reference()) is not None:
        with suppress(ValueError, AssertionError):  # The job has destroyed all its groups.
            distributed.destroy_process_group(group)
