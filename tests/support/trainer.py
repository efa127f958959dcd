"""Runs a sample as a real process, and reads what every sample prints."""

import re
import subprocess
import time


def attempt(command):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)


def finish(command):
    result = attempt(command)
    assert result.returncode == 0, result.stderr
    return result


def saved_steps(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("step-*"))


def interrupt(command, folder, signal_number):
    """Sends the signal once `folder` holds a checkpoint. Returns the exit status and the output."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            deadline = time.monotonic() + 120
            while not saved_steps(folder):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.002)
            process.send_signal(signal_number)
            output, _ = process.communicate(timeout=120)
        finally:
            process.kill()
    return process.returncode, output


def first_step(output):
    return int(re.match(r"starting after step (\d+)", output)[1])


def ending(output):
    step, weights = re.search(r"step (\d+) weights ([0-9a-f]{16,})\n\Z", output).groups()
    return int(step), weights
