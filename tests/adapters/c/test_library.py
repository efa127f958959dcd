"""What libstepkeep.so shows to the process that loads it."""

import os
import re
import subprocess
from pathlib import Path

LIBRARY = os.environ["PROGRAM"]


def inspect(*command):
    return subprocess.run([*command, LIBRARY], capture_output=True, text=True, check=True).stdout


def test_it_exports_the_listed_symbols_and_no_others():
    """A name may be added to the list, but never removed."""
    listed = (Path(__file__).parent / "exported_symbols.txt").read_text().split()
    lines = inspect("nm", "--dynamic", "--defined-only").splitlines()
    assert sorted(line.split()[-1] for line in lines) == listed


def test_it_has_a_versioned_soname_and_needs_no_torch_and_of_boost_at_most_filesystem():
    dynamic = inspect("readelf", "--dynamic")
    assert re.search(r"\(SONAME\).*\[libstepkeep\.so\.1\]", dynamic)
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)
    assert any(name.startswith("libcrypto") for name in needed)
    assert not [name for name in needed if re.search("torch|c10|boost(?!_filesystem)", name)]
