"""The C programs that the manual quotes resume exactly."""

import os
import shutil
from pathlib import Path

import pytest
from support.trainer import finish


@pytest.mark.parametrize("name", ["minimal", "lazy_state"])
def test_a_resumed_run_saves_the_same_bytes(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = [Path(os.environ["PROGRAM"], f"train_c_{name}")]
    run = tmp_path / "runs" / name

    def final_tensors():
        return {file.name: file.read_bytes() for file in run.glob("step-00000300/*.safetensors")}

    assert "began after step 0," in finish(program).stdout
    unbroken = final_tensors()
    assert len(unbroken) == (2 if name == "lazy_state" else 1)
    shutil.rmtree(run / "step-00000300")
    assert "began after step 200," in finish(program).stdout
    assert final_tensors() == unbroken
