"""Makes the checkout's package importable, here and in the processes that tests start."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PACKAGE = str(ROOT / "adapters/python")

sys.path.insert(0, PACKAGE)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [PACKAGE, os.environ.get("PYTHONPATH")]))
os.environ.setdefault("STEPKEEP_LIBRARY", str(ROOT / "build/lib/libstepkeep.so"))
os.environ.setdefault("OMP_NUM_THREADS", "1")
