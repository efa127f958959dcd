"""Every sample resumes exactly."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.rehearsal import PROGRAMS, TWO_RANKS, findings
from support.tiny_model import save_tiny_model

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "docs/explanation/reliability.md"
SETTINGS = json.dumps({"dir": "real"})


def script(name):
    return ROOT / "samples" / name


def require_exact(program, steps="3"):
    report = findings(program, "--at", steps)
    assert report["exact"] and report["not_tracked"] == [], report
    assert list(Path().glob("real/*")) == []


def built(path):
    if not path.exists():
        pytest.skip(f"this build leaves {path.name} out")
    return path


@pytest.mark.parametrize("path", ["bin/train_c", "cargo/release/train_rust"])
def test_over_the_c_abi(path):
    require_exact([built(PROGRAMS.parent / path), 1000, SETTINGS])


def test_train_lm():
    program = [built(PROGRAMS / "train_lm"), "--data", TEXT, "--dir", "real", "--steps", 100]
    require_exact(program, "3,25")


def test_train_ranks():
    program = [built(PROGRAMS / "train_ranks"), "--dir", "real", "--steps", 100]
    require_exact([*TWO_RANKS, "--no-python", *program], "25")


def test_finetune_script():
    program = [
        built(PROGRAMS / "finetune_script"),
        "--module",
        "module.pt",
        "--data",
        "data.safetensors",
    ]
    classifier = ROOT / "tests/adapters/torchscript/classifier.py"
    subprocess.run([sys.executable, classifier, "module.pt"], check=True)
    examples = {"inputs": torch.randn(200, 3, 4), "labels": torch.randint(2, [200])}
    save_file(examples, "data.safetensors")
    require_exact([*program, "--dir", "real", "--steps", 100], "1,3,25")


@pytest.mark.parametrize("name", ["numpy", "torch", "lightning"])
def test_in_python(name):
    require_exact([sys.executable, script(f"train_{name}/train.py"), "--dir", "real"])


def test_in_python_on_two_ranks():
    require_exact([*TWO_RANKS, script("train_torch/train_ranks.py"), "--dir", "real"], "30")


def test_train_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "1")
    require_exact([*TWO_RANKS, script("train_accelerate/train.py"), "--dir", "real"], "16")


def test_train_fabric():
    program = [sys.executable, script("train_fabric/train.py"), "--dir", "real", "--devices", 2]
    require_exact(program, "17")


def test_train_sharded():
    save_tiny_model("tiny")
    program = [*TWO_RANKS, script("train_sharded/train.py"), "--model", "tiny"]
    require_exact([*program, "--data", TEXT, "--dir", "real"])


def test_train_transformers():
    save_tiny_model("tiny")
    program = [sys.executable, script("train_transformers/train.py"), "--model", "tiny"]
    require_exact([*program, "--data", TEXT, "--dir", "real"])
