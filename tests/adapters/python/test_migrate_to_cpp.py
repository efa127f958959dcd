"""Runs of the five routines go on in C++. PROGRAM is continue_routine.cpp."""

import json
import os
import subprocess

import old_routines as old
import pytest
import torch
from safetensors.torch import load_file

import stepkeep
from stepkeep.migrate.__main__ import main

ADAPTERS = ("libtorch", "torchscript")
CHANGE, LAST = 4, 8


@pytest.mark.parametrize("routine", old.ROUTINES, ids=lambda routine: routine.__name__)
def test_it_ends_with_the_bits_of_a_run_that_never_used_the_routine(routine, tmp_path):
    run, contract, archive = old.Run(routine), old.CONTRACTS.get(routine), tmp_path / "model.pt"
    lacking = ["scheduler", "rng"] if routine is old.interval else []
    if not lacking:  # LibTorch has no MultiStepLR.
        run.scheduler = torch.optim.lr_scheduler.StepLR(run.optimizer, 3, 0.5)
        run.items["scheduler"] = run.scheduler
    routine(run.train_to(CHANGE), tmp_path / "old")
    for adapter in ADAPTERS:
        with stepkeep.Checkpointer(tmp_path / "native" / adapter, contract=contract) as checkpoints:
            checkpoints.track(**run.items)
            checkpoints.save(CHANGE)
    for adapter in ADAPTERS:
        assert main([str(tmp_path / "old"), str(tmp_path / "migrated" / adapter)]) == 0
    torch.jit.script(old.Model()).save(archive)

    def go_on(folder, *skipped):
        arguments = [folder, str(LAST), json.dumps(contract), archive, *lacking, *skipped]
        subprocess.run([os.environ["PROGRAM"], *arguments], check=True)
        return [
            load_file(folder / f"{each}/step-{LAST:08d}/model.safetensors") for each in ADAPTERS
        ]

    migrated = go_on(tmp_path / "migrated", *["rng_tracker"] * (routine is old.model_parallel))
    torch.testing.assert_close(migrated, go_on(tmp_path / "native"), rtol=0, atol=0)
    assert [each["body.1.num_batches_tracked"] for each in migrated] == [LAST, LAST]
