"""stepkeep.h, as ctypes sees it."""

import ctypes
import os
from ctypes import (
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from pathlib import Path
from typing import Any

DL_CPU = 1
DL_CUDA = 2


class Role(IntEnum):
    OTHER = 0
    PARAMETER = 1
    FROZEN_PARAMETER = 2
    BUFFER = 3
    OPTIMIZER_STATE = 4


class Sharing(IntEnum):
    REPLICATED = 0
    PER_RANK = 1
    PER_POSITION = 2
    PARTITIONED = 3


class GroupRule(IntEnum):
    SAME_PARAMETERS = 0
    SAME_ORDER = 1
    MOST_IN_COMMON = 2


class Phase(IntEnum):
    BEGIN = 0
    TRAINING = 1
    END = 2


class Member(IntEnum):
    HAS_STATE = 1
    IS_CHECKPOINTER = 2


class Action(IntEnum):
    HOOK = 0
    HOLD_SAVES = 1
    RELEASE_SAVES = 2


class DLDevice(Structure):
    _fields_ = (("device_type", c_int32), ("device_id", c_int32))


class DLDataType(Structure):
    _fields_ = (("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16))


class DLTensor(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", DLDevice),
        ("ndim", c_int32),
        ("dtype", DLDataType),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class Tensor(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("name", c_char_p),
        ("view", DLTensor),
        ("role", c_int32),
        ("stream", c_void_p),
        ("owner", c_void_p),
        ("release", c_void_p),
        ("read", c_void_p),
        ("write", c_void_p),
        ("has_changed", c_void_p),
        ("whole", POINTER(c_int64)),
        ("offset", POINTER(c_int64)),
    )


class Item(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("user", c_void_p),
        ("capture", c_void_p),
        ("check", c_void_p),
        ("apply", c_void_p),
        ("contract", c_char_p),
        ("sharing", c_int32),
        ("reshard", c_void_p),
        ("options", c_char_p),
        ("optimizer", c_void_p),
        ("keep_live", c_void_p),
        ("identity", c_char_p),
        ("is_optional", c_bool),
        ("holds_data_place", c_bool),
    )


class Resharding(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("first", c_void_p),
        ("saved_ranks", c_int64),
        ("seed", c_uint64),
        ("goes_on", c_bool),
    )


class Event(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kind", c_int32),
        ("step", c_int64),
        ("path", c_char_p),
        ("message", c_char_p),
        ("line", c_char_p),
        ("bytes", c_uint64),
        ("seconds", c_double),
    )


class Start(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("step", c_int64),
        ("epoch", c_int64),
        ("path", c_char_p),
        ("progress", c_char_p),
        ("metadata", c_char_p),
        ("left_behind", c_char_p),
        ("changed_options", c_char_p),
    )


class Call(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("member", c_size_t),
        ("action", c_int32),
        ("failed", c_bool),
        ("stopped", c_bool),
        ("stop", c_bool),
        ("has_resumed", c_bool),
        ("step", c_int64),
    )


class World(Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rank", c_int32),
        ("size", c_int32),
        ("position", c_int32),
        ("user", c_void_p),
        ("set", c_void_p),
        ("get", c_void_p),
        ("remove", c_void_p),
        ("send", c_void_p),
        ("receive", c_void_p),
        ("begin", c_void_p),
        ("release", c_void_p),
    )


_path = os.environ.get("STEPKEEP_LIBRARY") or Path(__file__).parents[1] / "libstepkeep.so"
try:
    _library = ctypes.CDLL(str(_path))
except OSError as error:
    raise ImportError(f"{error}. Install stepkeep with pip, or set STEPKEEP_LIBRARY") from error


def _quick(name: str, result: Any, *arguments: Any) -> Any:
    """Keeps the GIL, which a busy thread would otherwise take for milliseconds at each call."""
    return ctypes.PYFUNCTYPE(result, *arguments)((f"stepkeep_{name}", _library))


def _call(name: str, *arguments: Any) -> Any:
    """Takes a handle, returns an error, and releases the GIL meanwhile."""
    return ctypes.CFUNCTYPE(c_void_p, c_void_p, *arguments)((f"stepkeep_{name}", _library))


_Stop, _Text = POINTER(c_bool), POINTER(c_char_p)

version = _quick("version", c_char_p)
can_copy_cuda = _quick("can_copy_cuda", c_bool)
tensor_digest = _quick("tensor_digest", c_void_p, POINTER(Tensor), POINTER(c_uint64))

error_create = _quick("error_create", c_void_p, c_int32, c_char_p)
error_code = _quick("error_code", c_int32, c_void_p)
error_message = _quick("error_message", c_char_p, c_void_p)
error_errno = _quick("error_errno", c_int32, c_void_p)
error_destroy = _quick("error_destroy", None, c_void_p)

state_add = _quick("state_add", c_void_p, c_void_p, POINTER(Tensor))
state_add_flat = _quick(
    "state_add_flat", c_void_p, c_void_p, POINTER(Tensor), POINTER(c_int64), c_size_t, c_int64
)
state_set_value = _quick("state_set_value", c_void_p, c_void_p, c_char_p)
state_ignore = _quick("state_ignore", c_void_p, c_void_p, c_char_p)
saved_value = _quick("saved_value", c_char_p, c_void_p)
saved_count = _quick("saved_count", c_size_t, c_void_p)
saved_tie = _quick("saved_tie", c_size_t, c_void_p, c_size_t)
saved_describe = _quick("saved_describe", c_void_p, c_void_p, c_size_t, POINTER(Tensor))
saved_read = _call("saved_read", c_size_t, c_size_t, c_void_p, c_size_t)
match_groups = _quick("match_groups", c_void_p, c_char_p, c_char_p, c_int32, _Text)

create = _quick("create", c_void_p, c_char_p, c_char_p, POINTER(c_void_p))
read_settings = _quick("read_settings", c_void_p, c_char_p, _Text)
effective_settings = _quick("effective_settings", c_void_p, c_char_p, c_char_p, _Text)
inspect_settings = _quick("inspect_settings", c_void_p, c_char_p, _Text)
destroy = ctypes.CFUNCTYPE(None, c_void_p)(("stepkeep_destroy", _library))
request_save = _quick("request_save", c_void_p, c_void_p)

join = _call("join", POINTER(World))
track = _call("track", c_char_p, POINTER(Item))
track_files = _call("track_files", c_char_p, c_char_p)
track_writer = _call("track_writer", c_char_p, c_void_p, c_void_p, c_int32)
pin_contract = _call("pin_contract", c_char_p)
set_metadata = _call("set_metadata", c_char_p)
set_progress = _call("set_progress", c_char_p)
add_listener = _call("add_listener", c_void_p, c_void_p)
set_interrupt = _call("set_interrupt", c_void_p, c_void_p)
set_runtime_handler = _call("set_runtime_handler", c_int32)

on_train_begin = _call("on_train_begin", POINTER(Start))
on_before_optimizer_step = _call("on_before_optimizer_step")
on_step_end = _call("on_step_end", c_int64, _Stop)
on_evaluation = _call("on_evaluation", c_int64, _Text, POINTER(c_double), c_size_t, _Stop)
on_epoch_end = _call("on_epoch_end", _Stop)
poll = _call("poll", _Stop)
on_train_end = _call("on_train_end")
on_exit = _call("on_exit")
on_failure = _call("on_failure")
dispatch = _quick(
    "dispatch", c_void_p, c_int32, c_void_p, c_size_t, c_void_p, c_void_p, _Stop, POINTER(c_int64)
)
hold_saves = _call("hold_saves")
release_saves = _call("release_saves", c_bool, c_bool, _Stop)

save = _call("save", c_int64, c_char_p, _Text)
wait = _call("wait")
restore = _call("restore", c_char_p, c_char_p, POINTER(Start))
rollback = _call("rollback", c_char_p, POINTER(Start))
load_weights = _call("load_weights", c_char_p, c_char_p, _Text)
export_weights = _call("export_weights", c_char_p, _Text)
list_checkpoints = _call("list", _Text)
verify = _call("verify", c_char_p)

_Handle = POINTER(c_void_p)

reader_create = _quick("reader_create", c_void_p, c_char_p, _Handle)
reader_destroy = _quick("reader_destroy", None, c_void_p)
reader_set_interrupt = _call("reader_set_interrupt", c_void_p, c_void_p)
reader_list = _call("reader_list", _Text)
reader_open = _call("reader_open", c_char_p, _Handle)
reader_follow = _call("reader_follow", c_char_p)
reader_next = _call("reader_next", _Handle)
checkpoint_info = _quick("checkpoint_info", c_char_p, c_void_p)
checkpoint_read = _call("checkpoint_read", c_char_p, c_char_p, _Handle)
checkpoint_read_into = _call("checkpoint_read_into", c_size_t, c_void_p, c_void_p)
checkpoint_close = _quick("checkpoint_close", None, c_void_p)
