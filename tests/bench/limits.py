"""What the machine can do at best with as many bytes."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import torch
from machine import CORES, timed, warm_memory

BLOCK = 8 << 20
FILES = 4
COPY, DISK = "limit: copy into warm memory", "limit: direct I/O"


def in_threads(count, work, items):
    with ThreadPoolExecutor(count) as pool:
        list(pool.map(work, items))


def copy(work, memory):
    """Returns a function that copies the state into `memory`, or from a GPU into pinned memory."""
    if work.device.type == "cuda":
        pairs = [
            (each, torch.empty_like(each, device="cpu", pin_memory=True))
            for each in work.state.values()
        ]

        def from_device():
            for source, target in pairs:
                target.copy_(source, non_blocking=True)
            work.synchronize()

        return from_device

    target, pieces = ctypes.addressof(ctypes.c_char.from_buffer(memory)), []
    for tensor in work.state.values():
        for start in range(0, tensor.nbytes, BLOCK):
            size = min(BLOCK, tensor.nbytes - start)
            pieces.append((target, tensor.data_ptr() + start, size))
            target += size

    def copy_share(core):
        for piece in pieces[core::CORES]:
            ctypes.memmove(*piece)

    return lambda: in_threads(CORES, copy_share, range(CORES))


def shares(memory, count):
    size = len(memory) // count // mmap.PAGESIZE * mmap.PAGESIZE
    return [memoryview(memory)[index * size : (index + 1) * size] for index in range(count)]


def direct_io(folder, memory, writing):
    def transfer(numbered):
        number, share = numbered
        flags = os.O_WRONLY | os.O_CREAT if writing else os.O_RDONLY
        descriptor = os.open(folder / str(number), flags | os.O_DIRECT)
        if writing:
            os.posix_fallocate(descriptor, 0, len(share))
        for start in range(0, len(share), BLOCK):
            (os.pwritev if writing else os.preadv)(
                descriptor, [share[start : start + BLOCK]], start
            )
        os.fsync(descriptor)
        os.close(descriptor)

    in_threads(FILES, transfer, enumerate(shares(memory, FILES)))


def measure_copy(work, memory):
    copy_state = copy(work, memory)
    copy_state()
    return {"stall": timed(copy_state)}


def measure_limits(work, folder):
    memory = warm_memory(work.bytes)
    copying = measure_copy(work, memory)
    return {
        COPY: copying,
        DISK: {
            "durable": timed(direct_io, folder, memory, True),
            "restore": timed(direct_io, folder, memory, False),
        },
    }
