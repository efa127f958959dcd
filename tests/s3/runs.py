"""A run whose state is a function of its step. As a program, it saves step 1 and awaits orders."""

import ctypes
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from seaweed import BUCKET

import stepkeep

PROGRAMS = Path(os.environ["PROGRAM"])
SMALL, THREE_PARTS = 1000, 9_000_000  # Elements of four bytes.


def command(*arguments, program=PROGRAMS / "stepkeep"):
    line = [program, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, timeout=120)


class Run(stepkeep.Checkpointer):
    def __init__(self, folder, address, size=SMALL, **settings):
        super().__init__(folder, mirror=address, quiet=True, **{"every_steps": 1} | settings)
        self.folder = folder
        self.weights = np.zeros(size, np.int32)
        self.events = []
        self.track(model={"weights": self.weights})
        self.add_listener(self.events.append)

    def weights_at(self, step):
        return np.arange(len(self.weights), dtype=np.int32) * 7 + step

    def train(self, *steps):
        for step in steps:
            self.weights[:] = self.weights_at(step)
            self.on_step_end(step)
            self.wait()

    def resume(self):
        """Returns the step, whose weights it must then have."""
        step = self.on_train_begin().step
        assert step == 0 or np.array_equal(self.weights, self.weights_at(step))
        return step

    def heard(self, kind):
        return [event for event in self.events if event.kind == kind]

    def has_heard(self, kind):
        self.poll()
        return bool(self.heard(kind))


class Mirror:
    def __init__(self, server, prefix, disks):
        self.server = server
        self.prefix = prefix
        self.address = f"s3://{BUCKET}/{prefix}"
        self._folders = (disks / f"disk-{number}" for number in itertools.count())

    def run(self, size=SMALL, folder=None, **settings):
        """On an empty disk, unless `folder` is given."""
        return Run(folder or next(self._folders), self.address, size, **settings)

    def process(self, size=SMALL):
        folder = next(self._folders)
        line = [sys.executable, "-B", __file__, folder, self.address, str(size)]
        return subprocess.Popen(line, stdin=subprocess.PIPE, text=True)

    def fill(self, *steps, size=SMALL, **settings):
        with self.run(size, **settings) as run:
            run.resume()
            run.train(*steps)
        assert not run.heard("upload_failed")
        return run

    def resumed_step(self, size=SMALL):
        with self.run(size) as run:
            return run.resume()

    def objects(self):
        return self.server.keys(self.prefix)

    def folders(self):
        return {key.split("/")[0] for key in self.objects() if "/" in key}

    def committed(self):
        return [key.split("/")[0] for key in self.objects() if key.endswith("/XXH128SUMS")]

    def damage(self, key):
        content = bytearray(self.server.request("GET", f"{self.prefix}/{key}"))
        content[-1] ^= 1
        self.server.request("PUT", f"{self.prefix}/{key}", bytes(content))


if __name__ == "__main__":
    run = Run(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    run.resume()
    run.train(1)
    order = input()
    if order == "exit":  # As a C program does, with the upload's threads running.
        ctypes.CDLL(None).exit(7)
    elif order == "fork":
        if (child := os.fork()) == 0:
            sys.exit(7)
        os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
