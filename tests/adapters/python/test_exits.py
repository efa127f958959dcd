"""SIGTERM, Ctrl-C and `sys.exit` under the default settings."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import stepkeep

LOOP = """
import os, signal, sys, time, numpy, stepkeep
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
def send(number): os.kill(os.getpid(), number)
with stepkeep.Checkpointer(sys.argv[1], every_steps=4) as checkpoints:
    checkpoints.track(model={{"w": numpy.zeros(2)}})
    for step in range(checkpoints.on_train_begin().step + 1, 20):
        if step == 6:
            {at_step_6}
        checkpoints.on_step_end(step)
"""
SWAP = (
    "[signal.signal(n, signal.signal(n, print)) for n in (2, 15)]; time.sleep(0.01); "
    "checkpoints.on_step_end(step); step += 1"
)


def steps_in(run):
    return [each.step for each in stepkeep.Reader(run).list()]


@pytest.mark.parametrize(
    ("at_step_6", "status", "saved"),
    [
        ("send(15)", -signal.SIGTERM, [4, 6]),
        ("send(15); time.sleep(1.2); send(15)", -signal.SIGTERM, [4, 6]),
        ("send(2); send(2)", -signal.SIGINT, [4, 6]),
        ("send(2); time.sleep(1.2); send(2)", -signal.SIGINT, [4]),
        (f"{SWAP}; send(15)", -signal.SIGTERM, [4, 7]),
        (f"{SWAP}; send(2)", -signal.SIGINT, [4, 7]),
        ("send(15); time.sleep(600)", -signal.SIGTERM, [4]),
        ("send(2); time.sleep(600)", -signal.SIGINT, [4]),
        ("signal.signal(15, lambda *_: sys.exit(0)); send(15)", 0, [4]),
        (
            "os.fork() or (send(15), time.sleep(600)); assert os.wait()[1] == 15; sys.exit()",
            0,
            [4, 5],
        ),
    ],
    ids=[
        *("SIGTERM", "a launcher's repeat", "Ctrl-C through a launcher", "a second Ctrl-C"),
        *("SIGTERM after a swap of handlers", "Ctrl-C after a swap of handlers"),
        *("no hook comes", "no hook comes after Ctrl-C", "own handler", "a forked child"),
    ],
)
def test_a_signal_saves_the_step_and_takes_its_course(tmp_path, at_step_6, status, saved):
    command = [sys.executable, "-B", "-c", LOOP.format(at_step_6=at_step_6), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert (done.returncode, steps_in(tmp_path)) == (status, saved), done.stderr


def test_a_loop_that_ignores_stop_gets_an_error_and_no_further_save(tmp_path):
    with (
        pytest.raises(stepkeep.InvalidUseError, match='"stop" at step 3'),
        stepkeep.Checkpointer(tmp_path, signals=["SIGUSR1"]) as checkpoints,
    ):
        checkpoints.track(model={"w": np.zeros(2)})
        for step in range(checkpoints.on_train_begin().step + 1, 20):
            if step == 3:
                signal.raise_signal(signal.SIGUSR1)
            checkpoints.on_step_end(step)
    assert steps_in(tmp_path) == [3]


class Preempted(SystemExit):
    pass


@pytest.mark.filterwarnings("ignore:.*in the middle of a step")
@pytest.mark.parametrize("in_a_list", [False, True])
@pytest.mark.parametrize(
    ("error", "updates_again", "fused", "saved"),
    [
        (SystemExit(0), False, False, [3]),
        (SystemExit(), False, True, [3]),
        (SystemExit(0), True, False, []),
        (SystemExit(0), True, True, []),
        (SystemExit(1), False, False, []),
        (Preempted(), False, False, []),
    ],
)
def test_only_a_clean_exit_between_updates_saves(
    tmp_path, in_a_list, error, updates_again, fused, saved
):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    model(torch.ones(2)).backward()
    checkpoints = stepkeep.Checkpointer(tmp_path)
    checkpoints.track(model=model, optimizer=optimizer)
    hooks = stepkeep.CallbackList([checkpoints]) if in_a_list else checkpoints
    with pytest.raises(SystemExit), hooks:
        for step in range(hooks.on_train_begin().step + 1, 4):
            optimizer.step()
            hooks.on_step_end(step)
        if updates_again:
            optimizer.step()
        raise error
    assert steps_in(tmp_path) == saved


@pytest.mark.parametrize(("total_steps", "exports"), [(None, True), (1, True), (1000, False)])
def test_an_exit_short_of_the_last_step_exports_nothing(tmp_path, total_steps, exports):
    checkpoints = stepkeep.Checkpointer(tmp_path, export="bf16", total_steps=total_steps)
    with pytest.raises(SystemExit), checkpoints:
        checkpoints.track(model=torch.nn.Linear(2, 1))
        checkpoints.on_step_end(checkpoints.on_train_begin().step + 1)
        sys.exit(0)
    assert (steps_in(tmp_path), (tmp_path / "exports").exists()) == ([1], exports)


TRAINERS = """
import os, signal, sys, torch
signal.signal(signal.SIGINT, signal.default_int_handler)
run, trainer, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
data = torch.utils.data.TensorDataset(torch.ones(400, 2))

def signal_the_job(step):
    if step == 5:
        os.killpg(0, number)  # With the loaders' workers.

if trainer == "lightning":
    import lightning
    from stepkeep.lightning import StepkeepCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            signal_the_job(self.global_step)
            return self.layer(batch[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    lightning.Trainer(
        max_epochs=1, accelerator="cpu", logger=False, callbacks=[StepkeepCheckpoint(run)]
    ).fit(Model(), torch.utils.data.DataLoader(data, num_workers=1))
else:
    import transformers
    from stepkeep.transformers import StepkeepTrainer

    class Model(torch.nn.Linear):
        def forward(self, x):
            signal_the_job(trainer.state.global_step)
            return {"loss": super().forward(x).sum()}

    args = transformers.TrainingArguments(run, use_cpu=True, report_to=[], dataloader_num_workers=1)
    trainer = StepkeepTrainer(Model(2, 1), args, train_dataset=[{"x": x} for x, in data])
    trainer.train()
print("trained to the end")
"""


@pytest.mark.parametrize(
    ("trainer", "number"), [("lightning", signal.SIGTERM), ("transformers", signal.SIGINT)]
)
def test_under_a_trainer_too(tmp_path, trainer, number):
    command = [sys.executable, "-B", "-c", TRAINERS, tmp_path, trainer, str(number.value)]
    done = subprocess.run(
        command, capture_output=True, text=True, check=False, timeout=300, start_new_session=True
    )
    assert steps_in(tmp_path) == [6], done.stderr
    assert "trained to the end" not in done.stdout
