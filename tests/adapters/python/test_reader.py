"""Reader, with torch and without."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from round_trips import assert_same
from torch import nn, optim

import stepkeep


@pytest.fixture
def run(tmp_path):
    model = nn.Sequential(nn.Embedding(4, 2), nn.Linear(2, 4), nn.BatchNorm1d(4))
    model[1].weight = model[0].weight
    optimizer = optim.Adam(model.parameters())
    model(torch.tensor([0, 1])).pow(3).sum().backward()
    optimizer.step()
    extras = {
        "sums": np.arange(3.0),
        "shape": torch.Size([2]),
        "half": torch.tensor(1.5).bfloat16(),
    }
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer, extras=extras)
        checkpoints.save(5)
    return model, optimizer, extras


def test_items_come_back_as_they_were_tracked(tmp_path, run):
    model, optimizer, extras = run
    with stepkeep.Reader(tmp_path).open() as checkpoint:
        assert (checkpoint.step, checkpoint.items) == (5, ["extras", "model", "optimizer", "rng"])
        weights = checkpoint.read("model")
        assert_same(dict(sorted(weights.items())), dict(sorted(model.state_dict().items())))
        assert weights["0.weight"] is weights["1.weight"]
        assert_same(checkpoint.read("extras"), extras)
        assert_same(checkpoint.read("extras", names=["sums"]), {"sums": extras["sums"]})
        moment = checkpoint.read("optimizer")["state"]["1.bias"]["exp_avg"]
        assert torch.equal(moment, optimizer.state[model[1].bias]["exp_avg"])
        assert torch.is_tensor(checkpoint.read("extras", framework="torch")["sums"])
        with pytest.raises(stepkeep.NotFoundError, match="no tensor 'bias'"):
            checkpoint.read("model", names=["bias"])
    with pytest.raises(stepkeep.InvalidUseError, match="closed"):
        checkpoint.read("model")


def test_later_reads_by_name_keep_each_arrays_kind_and_objects_get_their_values(tmp_path):
    state = {"array": np.arange(3.0), "tensor": torch.ones(2), "sparse": torch.eye(2).to_sparse()}
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(state=state)
        checkpoints.save(1)
    with stepkeep.Reader(tmp_path).open() as checkpoint:
        for name in ("tensor", "array"):
            assert_same(checkpoint.read("state", names=[name]), {name: state[name]})
        assert torch.equal(checkpoint.read("state")["sparse"].to_dense(), torch.eye(2))


def test_numpy_needs_no_torch(tmp_path, run):
    program = f"""
import sys, stepkeep
checkpoint = stepkeep.Reader({str(tmp_path)!r}).open(5)
items = {{item: checkpoint.read(item, framework="numpy") for item in checkpoint.items}}
assert "torch" not in sys.modules
print(items["model"]["1.bias"].tolist(), items["extras"]["shape"], items["extras"]["half"])
"""
    out = subprocess.check_output([sys.executable, "-B", "-c", program], text=True)
    assert out == f"{run[0][1].bias.tolist()} (2,) 1.5\n"


def test_a_follower_reads_each_commit_though_it_is_pruned_and_ends_with_the_run(tmp_path):
    weights, taken = np.zeros(2), threading.Semaphore(0)

    def train():
        with stepkeep.Checkpointer(tmp_path / "run", every_steps=1, keep_last=1) as checkpoints:
            checkpoints.track(model={"w": weights})
            checkpoints.on_train_begin()
            for step in (1, 2, 3):
                weights[:] = step
                checkpoints.on_step_end(step)
                taken.acquire(timeout=60)

    commits = stepkeep.Reader(tmp_path / "run").follow()
    trainer = threading.Thread(target=train)
    trainer.start()
    checkpoints = [(each, taken.release())[0] for each in commits]
    trainer.join()
    assert [each.read("model")["w"][0] for each in checkpoints] == [1, 2, 3]


def test_a_follower_gives_what_has_been_shed_before_its_turn(tmp_path):
    with stepkeep.Checkpointer(tmp_path, keep_full_last=2, quiet=True) as checkpoints:
        checkpoints.track(model={"w": np.ones(2)})
        for step in (1, 2, 3, 4):
            checkpoints.save(step)
        checkpoints.wait()
        commits = stepkeep.Reader(tmp_path).follow(after=0, timeout_seconds=0)
        assert [next(commits).step for _ in range(2)] == [1, 2]
        checkpoints.save(5)
    third = next(commits)
    assert (third.step, third.items, third.read("model")["w"][0]) == (3, ["model"], 1)


def test_ctrl_c_ends_the_wait_for_a_commit(tmp_path):
    commits = stepkeep.Reader(tmp_path).follow(timeout_seconds=60)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            next(commits)
    finally:
        signal.signal(signal.SIGINT, earlier)
