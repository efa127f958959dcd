"""Runs `stepkeep rehearse`, from the folder of programs that the test was given."""

import json
import os
import subprocess
import sys
from pathlib import Path

PROGRAMS = Path(os.environ["PROGRAM"])
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TWO_RANKS = [*TORCHRUN, "--nproc-per-node=2"]


def command_line(program, flags=()):
    return list(map(str, [PROGRAMS / "stepkeep", "rehearse", *flags, "--", *program]))


def rehearse(program, *flags):
    line = command_line(program, flags)
    return subprocess.run(line, capture_output=True, text=True, check=False, timeout=500)


def findings(program, *flags):
    result = rehearse(program, "--json", *flags)
    assert result.returncode < 2, result.stderr
    report = json.loads(result.stdout)
    assert report["exact"] == (result.returncode == 0)
    return report
