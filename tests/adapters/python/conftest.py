"""Makes the checkout's package importable, here and in the processes that tests start."""

import gc
import os
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = str(ROOT / "adapters/python")

sys.path.insert(0, PACKAGE)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGE, os.environ.get("PYTHONPATH")]))
os.environ.setdefault("STEPKEEP_LIBRARY", str(ROOT / "build/lib/libstepkeep.so"))
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector away from the frameworks' imports. It would walk them during the
    imports, at each start of a run, and in each forked rank, which then copies their pages."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
