"""One exception for each of the library's error codes."""

from typing import ClassVar

from . import abi


class Error(Exception):
    """The base class of every exception that stepkeep raises.

    The message names the cause. An exception in your own `state_dict`, writer or listener is not
    wrapped: it reaches you unchanged.

    Attributes:
        code: The error's number, which is the same in C++ and C, and never changes.
    """

    code: ClassVar[int]


class InvalidSettingError(Error):
    """A setting is unknown, has a bad value, or contradicts another.

    The message names the setting. If your program does not set it, look at the environment
    variable `STEPKEEP_SET`.
    """

    code = 1


class InvalidUseError(Error):
    """An argument is bad, or a call came at the wrong moment.

    Common causes are a hook before `on_train_begin`, `track` after it, and a loop that counts from
    1 again after a resume.
    """

    code = 2


class UnsupportedError(Error):
    """Some state cannot be stored, usually because it would need pickle.

    The message gives the value's path. Replace it with plain values and tensors, give its class
    `state_dict` and `load_state_dict`, or leave the item out with the setting `skip`.
    """

    code = 3


class IoError(Error, OSError):
    """A file or a bucket could not be read or written, as when the disk is full.

    It is also an `OSError`, and `errno` has the system's code, if there is one. A failed save
    leaves the earlier checkpoints as they were, so you may catch this and train on.
    """

    code = 4


class LockedError(Error):
    """Another job is writing to the run folder.

    Stop that job, or give this one another `dir`. To read a running job's checkpoints, use
    `Reader`, which takes no lock.
    """

    code = 5


class NotFoundError(Error):
    """The checkpoint, file, item or tensor that you named does not exist.

    `stepkeep ls DIR` lists a run's checkpoints.
    """

    code = 6


class AlreadyExistsError(Error):
    """Going on would overwrite a checkpoint or another folder.

    Usually a step was saved twice, or `resume="never"` met a folder with checkpoints. Use another
    `dir` or a `tag`, or set `on_existing` to `"skip"` or `"replace"`.
    """

    code = 7


class BehindError(Error):
    """You are going on from an older step, and the run has newer checkpoints.

    To give those up, call `Checkpointer.rollback` or run `stepkeep rollback`, once. To keep them,
    start a new `dir` with `init_from` set to the older checkpoint.
    """

    code = 8


class ContractMismatchError(Error):
    """A value that must be the same on resume differs from the saved one.

    The message lists each field with both values. If the change is on purpose, name the field in
    the setting `accept_changes`. If this is a new experiment, give it another `dir`.
    """

    code = 9


class StateMismatchError(Error):
    """The checkpoint does not fit the tracked objects: items, names, shapes or dtypes differ.

    Nothing was loaded. Build the model as it was saved, leave the item out with `skip`, or take
    only the weights that fit with `Checkpointer.load_weights`.
    """

    code = 10


class ChecksumMismatchError(Error):
    """The checkpoint is damaged: a file's bytes are not those that were saved.

    Trying again does not help. Use another checkpoint, as a resume does by default.
    """

    code = 11


class FileListMismatchError(Error):
    """The checkpoint is damaged: a file is missing, or its lists of files disagree.

    If you have copied the checkpoint, copy the whole folder again. Otherwise use another.
    """

    code = 12


class MalformedError(Error):
    """A file is not in its format, or exceeds one of the format's limits.

    Either the checkpoint is damaged, or the file is of another kind, such as one from `torch.save`.
    """

    code = 13


class NewerFormatError(Error):
    """A later release of stepkeep wrote the checkpoint. Upgrade stepkeep to read it."""

    code = 14


class UnhealthyError(Error):
    """The model or the optimizer holds NaN or infinity.

    The hook after such a save raises it, unless `on_nan` is `"flag"` or `"ignore"`. So does an
    export, or a rollback to such a checkpoint. A restart resumes from the last healthy checkpoint,
    and so does `Checkpointer.restore`.
    """

    code = 15


class NoneUsableError(Error):
    """The run has checkpoints, but none can be resumed. stepkeep never starts over in that case.

    The message gives the reason for each. If they lack an item that you have begun to track since,
    call `restore(skip=["that_item"])` before `on_train_begin`.
    """

    code = 16


class CallbackFailedError(Error):
    """Code that stepkeep called has failed, such as a `state_dict` or a writer.

    Your own exception is raised first, unchanged. This error reports that failure again in a later
    call, or on the other ranks.
    """

    code = 17


class RankFailedError(Error):
    """Another rank has exited or has not answered in time, or the ranks' store has failed.

    Look at that rank's log, and restart the job. If the rank was only slow, raise the setting
    `timeout_seconds`. If only rank 0 is meant to call stepkeep, pass `group="alone"`.
    """

    code = 18


class RanksDisagreeError(Error):
    """The ranks differ in their calls, steps, settings, contracts, items or run folders.

    Every rank must make the same calls with the same arguments, and see the same run folder. Look
    for a call under `if rank == 0`.
    """

    code = 19


class WorldMismatchError(Error):
    """The checkpoint was saved by another number of ranks, or with other positions.

    To resume on another number of ranks, set `on_world_change="reshard"`.
    """

    code = 20


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def take_error(pointer: int) -> Error:
    """The exception for an error of the library, which is destroyed."""
    kind = _BY_CODE.get(abi.error_code(pointer), Error)
    error = kind(abi.error_message(pointer).decode(errors="backslashreplace"))
    if isinstance(error, IoError):
        error.errno = abi.error_errno(pointer) or None
    abi.error_destroy(pointer)
    return error


def raise_if(pointer: int | None) -> None:
    if pointer:
        raise take_error(pointer)
