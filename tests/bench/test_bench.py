"""The benchmark still runs, and every contender restores what it saved. No time is asserted."""

import os
import sys
from pathlib import Path
from xml.etree import ElementTree

from support.trainer import finish


def test_a_tiny_round_fills_both_tables_and_the_chart(tmp_path):
    # Beside the library, because a temporary folder in memory has no direct I/O.
    folder = Path(os.environ["PROGRAM"]).parent
    chart = tmp_path / "chart.svg"
    options = ["--size", "tiny", "--rounds", "1", "--dir", folder, "--chart", chart]
    output = finish([sys.executable, "-B", Path(__file__).with_name("bench.py"), *options]).stdout
    for row in (
        "stepkeep, overlap",
        "Python less",
        "C++ torch::save",
        "dcp.async_save",
        "10 times the tensors",
        "frozen backbone",
    ):
        assert row in output
    assert "torch.save" in "".join(ElementTree.parse(chart).getroot().itertext())


def test_the_loaders_benchmark_has_a_row_for_each_sampler():
    command = [sys.executable, "-B", Path(__file__).with_name("loader.py"), "--batches", "100"]
    assert len(finish(command).stdout.splitlines()) == 2 + 3
