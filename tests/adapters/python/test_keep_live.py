"""Changing a run on purpose."""

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import stepkeep


def cosine(optimizer, total):
    return [schedulers.CosineAnnealingLR(optimizer, total, eta_min=1e-4)]


def warmed_up(optimizer, total):
    parts = [schedulers.LinearLR(optimizer, 0.1, total_iters=3), *cosine(optimizer, total - 3)]
    return [schedulers.SequentialLR(optimizer, parts, [3])]


def two(optimizer, total):
    return [schedulers.ExponentialLR(optimizer, 1 - 1 / total), schedulers.StepLR(optimizer, 3)]


class Holding(schedulers.LRScheduler):
    def __init__(self, optimizer, total):
        self.inner = schedulers.CosineAnnealingLR(optimizer, total)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.inner.step()


SCHEDULES = {
    "one inside another": lambda *given: [Holding(*given)],
    "cosine": cosine,
    "warm-up and cosine": warmed_up,
    "one cycle": lambda optimizer, total: [schedulers.OneCycleLR(optimizer, 1 / total, total)],
    "lambda": lambda optimizer, total: [schedulers.LambdaLR(optimizer, lambda n: 1 - n / total)],
    "restarts": lambda optimizer, total: [
        schedulers.CosineAnnealingWarmRestarts(optimizer, total // 4, 2)
    ],
    "chained": lambda *given: [schedulers.ChainedScheduler(two(*given))],
    "two apart": two,
}


class Run:
    def __init__(self, folder, last, schedule=None, layers="ab", options=(), **settings):
        self.model = nn.ParameterDict({name: torch.ones(2) for name in layers})
        groups = [{"params": [each]} for each in self.model.values()]
        self.optimizer = optim.AdamW(groups, **{"lr": 0.01, **dict(options)})
        self.schedulers = schedule(self.optimizer, last) if schedule else []
        self.rates, self.warnings = [], []
        self.checkpoints = stepkeep.Checkpointer(folder, quiet=True, **settings)
        self.checkpoints.add_listener(self.note)
        named = dict(zip(("scheduler", "second"), self.schedulers, strict=False))
        self.checkpoints.track(model=self.model, optimizer=self.optimizer, **named)
        self.last = last

    def note(self, event):
        if event.kind == "warning":
            self.warnings.append(event.message)

    def take(self, step):
        self.rates.append(self.optimizer.param_groups[-1]["lr"])
        self.optimizer.zero_grad()
        sum(self.model.values()).sum().backward()
        self.optimizer.step()
        for each in self.schedulers:
            each.step()
        self.checkpoints.on_step_end(step)

    def train(self, until=None):
        with self.checkpoints:
            for step in range(self.checkpoints.on_train_begin().step, until or self.last):
                self.take(step + 1)
        return self

    def updates(self):
        return [int(self.optimizer.state[each]["step"]) for each in self.model.values()]


@pytest.mark.parametrize("key", ["scheduler", "optimizer.lr"])
@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_the_programs_schedule_takes_over_at_the_resumed_step(tmp_path, schedule, key):
    Run(tmp_path / "run", 8, schedule).train()
    changed = {"options": {"lr": 0.03}, "keep_live": [key]}
    extended = Run(tmp_path / "run", 16, schedule, **changed).train()
    assert extended.rates == Run(tmp_path / "whole", 16, schedule, **changed).train().rates[8:]
    assert extended.updates() == [16, 16] and not extended.warnings


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_an_unchanged_program_gets_no_warning(tmp_path, schedule):
    Run(tmp_path, 8, schedule).train(until=5)
    assert not Run(tmp_path, 8, schedule).train().warnings


def test_a_rollback_keeps_to_the_programs_schedule(tmp_path):
    Run(tmp_path, 8, cosine, every_steps=1).train()
    run = Run(tmp_path, 16, cosine, keep_live=["scheduler"])
    with run.checkpoints as checkpoints:
        run.take(checkpoints.on_train_begin().step + 1)
        run.take(checkpoints.rollback(4).step + 1)
    assert run.rates[-1] == Run(tmp_path / "whole", 16, cosine).train().rates[4]


def test_a_change_that_yields_is_warned_of_with_advice_that_works(tmp_path):
    Run(tmp_path, 2).train()
    options = {"lr": 0.5, "weight_decay": 0.25}
    for last in (3, 4):
        run = Run(tmp_path, last, options=options).train()
        [warning] = run.warnings
        assert run.rates == [0.01]
        assert "optimizer.lr stays 0.01, though the program has 0.5" in warning
        assert "keep_live=optimizer.lr" in warning
    run = Run(tmp_path, 5, options=options, keep_live=["optimizer.lr"]).train()
    [warning] = run.warnings
    assert "optimizer.lr" not in warning and "keep_live=optimizer.weight_decay" in warning
    assert run.rates == [0.5] and run.updates() == [5, 5]
    assert run.optimizer.param_groups[0]["weight_decay"] == 0.01
    run = Run(tmp_path, 6, options=options, keep_live=["optimizer"]).train()
    assert run.optimizer.param_groups[0]["weight_decay"] == 0.25
    assert not Run(tmp_path, 7, options=options).train().warnings


def test_a_longer_schedule_is_warned_of(tmp_path):
    Run(tmp_path, 4, cosine).train()
    [warning] = Run(tmp_path, 8, cosine).train().warnings
    assert "scheduler.T_max stays 4, though the program has 8" in warning
    assert "keep_live=scheduler)" in warning


def test_other_milestones_are_warned_of(tmp_path):
    def halfway(optimizer, total):
        return [schedulers.MultiStepLR(optimizer, [total // 2])]

    Run(tmp_path, 4, halfway).train()
    [warning] = Run(tmp_path, 8, halfway).train().warnings
    assert "scheduler.milestones" in warning


def test_the_rate_of_a_scheduler_of_another_kind_is_refused(tmp_path):
    class Own:
        def __init__(self, optimizer):
            self.optimizer, self.step = optimizer, dict
            self.state_dict, self.load_state_dict = dict, dict

    def schedule(optimizer, _):
        return [Own(optimizer)]

    Run(tmp_path, 1, schedule).train()
    with pytest.raises(stepkeep.UnsupportedError, match="Own, which is no LRScheduler"):
        Run(tmp_path, 2, schedule, keep_live=["optimizer.lr"]).train()
    assert Run(tmp_path, 2, schedule).train().updates() == [2, 2]


def test_a_plateau_takes_the_programs_arguments_and_keeps_its_drops(tmp_path):
    def resume(factor, **settings):
        run = Run(
            tmp_path,
            0,
            lambda each, _: [schedulers.ReduceLROnPlateau(each, "min", factor, 0)],
            **settings,
        )
        with run.checkpoints as checkpoints:
            step = checkpoints.on_train_begin().step
            for loss in (1.0, 2.0):
                run.schedulers[0].step(loss)
            checkpoints.on_step_end(step + 1)
        return run.optimizer.param_groups[0]["lr"]

    assert resume(0.5) == 0.01 * 0.5
    assert resume(0.25, keep_live=["scheduler"]) == 0.01 * 0.5 * 0.25 * 0.25


@pytest.mark.parametrize(("layers", "updates"), [("abc", [4, 4, 1]), ("b", [4]), ("cb", [1, 4])])
def test_the_parameters_that_remain_keep_their_state(tmp_path, layers, updates):
    Run(tmp_path / "run", 4, cosine).train(until=3)
    with pytest.raises(stepkeep.StateMismatchError):
        Run(tmp_path / "run", 4, cosine, layers).train()
    run = Run(tmp_path / "run", 4, cosine, layers, keep_live=["params"]).train()
    whole = Run(tmp_path / "whole", 4, cosine).train()
    assert dict(zip(run.model, run.updates(), strict=True)) == dict(
        zip(layers, updates, strict=True)
    )
    assert torch.equal(run.model["b"], whole.model["b"])


@pytest.mark.parametrize("key", ["optimizer.rate", "model", "scheduler"])
def test_a_key_that_names_nothing_is_refused_at_the_start(tmp_path, key):
    with pytest.raises(stepkeep.InvalidSettingError, match=f"'{key}'.*optimizer.lr"):
        Run(tmp_path, 1, keep_live=[key]).train()


def test_a_settings_file_gives_keyword_arguments(tmp_path):
    file = tmp_path / "settings.json"
    file.write_text('{"every_steps": 2, // Often.\n "keep_live": ["optimizer.lr"],}')
    settings = stepkeep.read_settings(file)
    assert settings == {"every_steps": 2, "keep_live": ["optimizer.lr"]}
    Run(tmp_path / "run", 5, **settings).train()
    assert len(list((tmp_path / "run").glob("step-*"))) == 3
    file.write_text('{"every_step": 2}')
    with pytest.raises(stepkeep.InvalidSettingError, match="settings.json.*every_step"):
        stepkeep.read_settings(file)
