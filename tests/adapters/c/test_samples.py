"""The C and Rust samples as real processes, killed in mid-run."""

import json
import os
import re
import signal

from support.trainer import ending, finish, first_step, interrupt, saved_steps


def command(folder, steps):
    settings = {"dir": str(folder), "every_steps": 250, "keep_last": 2}
    return [os.environ["PROGRAM"], str(steps), json.dumps(settings)]


def test_it_learns_and_after_sigkill_ends_with_the_same_weights(tmp_path):
    folder = tmp_path / "killed"
    assert interrupt(command(folder, 10**9), folder, signal.SIGKILL)[0] == -signal.SIGKILL
    killed_at = saved_steps(folder)[-1]
    steps = killed_at + 3000
    resumed = finish(command(folder, steps)).stdout
    unbroken = finish(command(tmp_path / "unbroken", steps)).stdout
    assert first_step(resumed) == killed_at
    assert ending(resumed) == ending(unbroken)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", unbroken)]
    assert losses[-1] < losses[0] / 100
