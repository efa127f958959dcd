"""A torch.export module resumes exactly, and C++ computes the same with its weights."""

import math
import os
import runpy
import sys
from pathlib import Path

import pytest
from support.trainer import finish

SAMPLE = Path(__file__).parents[3] / "samples/train_exported/train.py"


@pytest.fixture
def train(monkeypatch, capsys):
    """Runs the sample in this process, so that torch is imported once. Returns its predictions."""

    def run(folder, steps):
        monkeypatch.setattr(sys, "argv", ["train.py", "--dir", str(folder), "--steps", str(steps)])
        runpy.run_path(SAMPLE, run_name="__main__")
        return [float(line) for line in capsys.readouterr().out.split()]

    return run


def test_a_resumed_run_saves_the_same_bytes(train, tmp_path):
    train(tmp_path / "unbroken", 30)
    trained = train(tmp_path / "resumed", 13)
    assert train(tmp_path / "resumed", 0) == trained
    train(tmp_path / "resumed", 30)
    for item in ("model", "optimizer"):
        unbroken, resumed = tmp_path.glob(f"*/step-00000030/{item}.safetensors")
        assert resumed.read_bytes() == unbroken.read_bytes()


def test_cpp_predicts_what_python_does(train, tmp_path):
    predictions = train(tmp_path, 400)
    assert predictions == pytest.approx([math.sin(1.5 * x) for x in range(-2, 3)], abs=0.3)
    output = finish([os.environ["PROGRAM"], tmp_path]).stdout
    assert [float(line) for line in output.split()] == pytest.approx(predictions, abs=1e-5)
