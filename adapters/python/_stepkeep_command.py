"""Starts the `stepkeep` command, which a wheel keeps beside its libraries.

This module is outside the package, because importing that takes much longer than most commands.
"""

import os
import signal
import sys


def main() -> None:
    # Python ignores these two, and the command and its children would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    if sys.argv[1:2] == ["migrate"]:  # The `python3` on PATH may be another, without the package.
        os.execv(sys.executable, [sys.executable, "-P", "-m", "stepkeep.migrate", *sys.argv[2:]])
    os.execv(os.path.join(os.path.dirname(__file__), "stepkeep", "stepkeep"), sys.argv)
