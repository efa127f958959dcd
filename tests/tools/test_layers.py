"""The lint step that keeps includes and imports pointing one way."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("path", "line", "is_right"),
    [
        ("src/store/a.cpp", '#include "tensor/b.hpp"', True),
        ("src/tensor/a.hpp", '#include "store/b.hpp"', False),
        ("src/store/bucket/a.hpp", '#include "ranks/b.hpp"', False),
        ("src/save/a.hpp", '#include "restore/b.hpp"', False),
        ("src/restore/a.hpp", '#include "save/b.hpp"', False),
        ("src/weights/a.hpp", '#include "save/b.hpp"', True),
        ("src/mirror/a.cpp", "", False),
        ("adapters/c/src/a.cpp", '#include "base/fail.hpp"', False),
        ("adapters/python/stepkeep/_items/a.py", "from .._codec import tree", True),
        (
            "adapters/python/stepkeep/_codec/a.py",
            "def f():\n    from .._items.state import Item",
            False,
        ),
        ("adapters/python/stepkeep/_run/a.py", "from .. import Checkpointer", False),
        ("adapters/python/stepkeep/lightning/a.py", "import stepkeep.transformers", False),
    ],
)
def test_only_the_wrong_way_fails(tmp_path, path, line, is_right):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text(line)
    check = [sys.executable, ROOT / "tools/check_layers.py", tmp_path]
    result = subprocess.run(check, capture_output=True, text=True, check=False)
    assert (result.returncode, path in result.stdout) == (int(not is_right), not is_right)
