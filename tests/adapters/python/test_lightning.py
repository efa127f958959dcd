"""StepkeepCheckpoint under the real Lightning Trainer."""

import csv
import dataclasses
import functools
import logging
import operator
import pickle
import random
import signal

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch import callbacks as stock
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.optim import lr_scheduler
from torch.utils import data
from trainer_runs import (
    WARNINGS_ARE_ERRORS,
    Acting,
    checkpoints,
    damage,
    end_workers,
    exit_code_of,
    files_in,
    observed,
    same_weights,
    saved_steps,
    send,
    signal_own_job,
)

import stepkeep
from stepkeep.lightning import StepkeepCheckpoint, load_from_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore", *WARNINGS_ARE_ERRORS, "error:You're resuming")
logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)

# Five batches, of which two make an update: each epoch has three steps, and the last is short.
ROWS = torch.randn(18, 4, generator=torch.Generator().manual_seed(0))


def loader(**options):
    return stepkeep.ResumableLoader(data.DataLoader(ROWS, batch_size=4, shuffle=True, **options))


class Model(pl.LightningModule):
    """Its training and its validation both draw random numbers, and every loss moves a plateau."""

    monitor, plateau_interval = "val_loss", "epoch"
    losses = observed(list)

    def __init__(self, activation=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.3), nn.Linear(8, 4))
        self.noise, self.epochs_begun = 0.0, 0

    def loss(self, batch):
        return (self.net(batch) - batch).square().mean() + self.noise

    def training_step(self, batch):
        loss = self.loss(batch)
        self.losses.append(loss.item())
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + torch.rand(()))

    def val_dataloader(self):
        return data.DataLoader(ROWS, batch_size=9)

    def train_dataloader(self):
        return loader()

    def on_train_start(self):
        torch.rand(())

    def on_train_epoch_start(self):
        self.epochs_begun += 1
        self.noise = random.random()

    def on_save_checkpoint(self, checkpoint):
        checkpoint["own"] = self.noise, self.epochs_begun

    def on_load_checkpoint(self, checkpoint):
        self.noise, self.epochs_begun = checkpoint["own"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9)
        return [optimizer], [
            {"scheduler": lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.9), "interval": "step"},
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.9), "interval": "epoch"},
            {"scheduler": plateau, "monitor": self.monitor, "interval": self.plateau_interval},
        ]


class StepPlateau(Model):
    monitor, plateau_interval = "train_loss", "step"


class EpochMeanPlateau(Model):
    def on_train_epoch_end(self):
        self.optimizers().param_groups[0]["lr"] *= self.trainer.callback_metrics[
            "train_loss"
        ].item()


class OneCycle(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)
        steps = self.trainer.estimated_stepping_batches  # Builds the loader before the restore.
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class TwoOptimizers(Model):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()

    def configure_optimizers(self):
        first, _, last = self.net
        return torch.optim.Adam(first.parameters()), torch.optim.RMSprop(last.parameters())


class TwoLoaders(Model):
    def train_dataloader(self):
        short = data.DataLoader(ROWS[:8], batch_size=4, shuffle=True)
        return [loader(), stepkeep.ResumableLoader(short)]

    def training_step(self, batch):
        return super().training_step(torch.cat(batch))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(ROWS[torch.randperm(len(ROWS))])


class Streaming(Model):
    def train_dataloader(self):
        return stepkeep.ResumableLoader(data.DataLoader(Stream(), batch_size=4))


class PersistentWorkers(Model):
    def train_dataloader(self):
        return loader(num_workers=1, persistent_workers=True)

    def val_dataloader(self):
        return data.DataLoader(ROWS, batch_size=9, num_workers=1, persistent_workers=True)


class Counting:
    """A stateful loader of a user's own, which rewinds only when it is exhausted."""

    index = 0

    def __len__(self):
        return 5

    def __iter__(self):
        while self.index < len(self):
            self.index += 1
            yield ROWS[self.index : self.index + 4]
        self.index = 0

    def state_dict(self):
        return {"index": self.index}

    def load_state_dict(self, state):
        self.index = state["index"]


class OwnLoader(Model):
    def train_dataloader(self):
        return Counting()


class PlainLoader(Model):
    def train_dataloader(self):
        return data.DataLoader(ROWS, batch_size=4, shuffle=True)


class Thawing(Model):
    def configure_optimizers(self):
        self.net[0].requires_grad_(False)
        return torch.optim.AdamW(self.parameters(), lr=0.05)

    def on_train_epoch_start(self):
        super().on_train_epoch_start()
        if self.current_epoch == 1:
            self.net[0].requires_grad_(True)
            self.net[1].eval()


class WithBackbone(Model):
    @property
    def backbone(self):
        return self.net[0]

    def configure_optimizers(self):
        return torch.optim.AdamW(self.net[2].parameters(), lr=0.05)


class OneScheduler(Model):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.9)]


class Normalized(OneScheduler):
    def __init__(self):
        super().__init__()
        self.net.append(nn.BatchNorm1d(4))


def stochastic_averaging(model):
    averaging = stock.StochasticWeightAveraging(0.01, 2, annealing_epochs=2, device="cpu")
    return {"model": model, "others": [averaging], "max_epochs": 4}


SCORES = {3: 0.9, 6: 0.2, 9: 0.5, 12: 0.7}  # The loss that Scripted reports at each step.


class Scripted(Model):
    def validation_step(self, batch):
        self.log("val_loss", SCORES.get(self.global_step, 1.0))

    def test_step(self, batch):
        self.log("weight", self.net[0].weight[0, 0])

    test_dataloader = Model.val_dataloader


class Act(Acting, pl.Callback):
    pass


def make_trainer(callbacks, **options):
    defaults = {
        "max_epochs": 3,
        "accumulate_grad_batches": 2,
        "logger": False,
        "accelerator": "cpu",
    }
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return pl.Trainer(callbacks=list(callbacks), **defaults | quiet | options)


def fit(*callbacks, model=Model, seed=0, datamodule=None, **options):
    pl.seed_everything(seed, verbose=False)
    module = model()
    make_trainer(callbacks, **options).fit(module, datamodule=datamodule)
    end_workers()
    return module


@pytest.fixture(scope="module")
def unbroken():
    return fit(enable_checkpointing=False)


def assert_continues(resumed, unbroken):
    assert resumed.losses == unbroken.losses[len(unbroken.losses) - len(resumed.losses) :]
    assert same_weights(resumed, unbroken)
    assert resumed.epochs_begun == unbroken.epochs_begun
    ours, theirs = resumed.trainer, unbroken.trainer
    assert (ours.global_step, ours.current_epoch) == (theirs.global_step, theirs.current_epoch)
    assert ours.optimizers[0].param_groups[0]["lr"] == theirs.optimizers[0].param_groups[0]["lr"]


def scaled():
    return {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**18))]}


SITUATIONS = {
    "validation at each epoch's end": dict,
    "validation in mid-epoch and in mid-update": lambda: {"val_check_interval": 3},
    "validation every other epoch": lambda: {"model": StepPlateau, "check_val_every_n_epoch": 2},
    "a plateau at every step": lambda: {"model": StepPlateau, "val_check_interval": 2},
    "a rate that follows the epoch's mean loss": lambda: {"model": EpochMeanPlateau},
    "a limit in steps": lambda: {"max_steps": 9, "max_epochs": None},
    "epochs cut short": lambda: {"limit_train_batches": 3},
    "loaders that are built anew": lambda: {"reload_dataloaders_every_n_epochs": 1},
    "a schedule from the estimated steps": lambda: {"model": OneCycle},
    "two optimizers": lambda: {
        "model": TwoOptimizers,
        "accumulate_grad_batches": 1,
        "max_epochs": 2,
    },
    "a loader without a length": lambda: {"model": Streaming},
    "two loaders, of which the short one cycles": lambda: {"model": TwoLoaders},
    "persistent workers": lambda: {"model": PersistentWorkers},
    "a plain loader that is built anew": lambda: {
        "model": PlainLoader,
        "reload_dataloaders_every_n_epochs": 1,
    },
    "a stateful loader of the user's": lambda: {"model": OwnLoader},
    "a gradient scaler that skips steps": scaled,
    "a thaw at an epoch's start": lambda: {"model": Thawing},
    "BackboneFinetuning": lambda: {"model": WithBackbone, "others": [stock.BackboneFinetuning(1)]},
    "StochasticWeightAveraging": lambda: stochastic_averaging(OneScheduler),
    "the same with batch normalization": lambda: stochastic_averaging(Normalized),
    "ModelPruning": lambda: {
        "others": [
            stock.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=False)
        ]
    },
    "scheduled accumulation": lambda: {
        "others": [stock.GradientAccumulationScheduler({0: 3, 1: 2})],
        "accumulate_grad_batches": 1,
    },
}


if hasattr(stock, "WeightAveraging"):
    SITUATIONS["averaged weights"] = lambda: {"others": [stock.WeightAveraging()]}


@pytest.mark.parametrize("situation", SITUATIONS)
def test_a_resume_from_any_step_gives_the_bits_of_an_unbroken_run(tmp_path, situation):
    def run(callback, seed):
        options = SITUATIONS[situation]()
        return fit(callback, *options.pop("others", []), seed=seed, **options)

    whole = run(StepkeepCheckpoint(tmp_path / "whole", every_steps=1), seed=0)
    *earlier, _ = checkpoints(tmp_path / "whole")
    assert len(earlier) >= 5
    for found in earlier:
        resumed = run(StepkeepCheckpoint(tmp_path / str(found.step), init_from=found.path), seed=1)
        assert 0 < len(resumed.losses) < len(whole.losses)
        assert_continues(resumed, whole)


@pytest.mark.parametrize("mode", ["async", "sync", "overlap"])
def test_saving_changes_nothing_and_writes_no_pickle(tmp_path, unbroken, mode):
    run = tmp_path / "run"
    saving = StepkeepCheckpoint(run, every_steps=2, at_steps=[0], mode=mode)
    assert_continues(fit(saving, default_root_dir=tmp_path), unbroken)
    assert saved_steps(run) == [0, 2, 4, 6, 8, 9]
    assert {path.suffix for path in files_in(tmp_path)} == {".json", ".safetensors", ""}
    for step in (0, 4):
        again = StepkeepCheckpoint(tmp_path / str(step), init_from=run / f"step-{step:08d}")
        assert_continues(fit(again, seed=1), unbroken)


@pytest.mark.parametrize(
    ("hook", "count", "last_saved"),
    [
        ("on_train_batch_end", 8, 4),  # In mid-epoch, between two micro-batches.
        ("on_train_batch_end", 10, 5),  # After an epoch's last update.
        ("on_validation_batch_end", 5, 5),
        ("on_train_epoch_end", 2, 5),
        ("on_train_epoch_start", 3, 6),
    ],
)
def test_a_killed_run_resumes(tmp_path, unbroken, hook, count, last_saved):
    saving = StepkeepCheckpoint(tmp_path, every_steps=1, keep_last=2, mode="sync")
    kill = Act(hook, count, send(signal.SIGKILL))
    assert exit_code_of(lambda: fit(saving, kill)) == -signal.SIGKILL
    assert saved_steps(tmp_path) == [last_saved - 1, last_saved]
    assert_continues(fit(saving, seed=1), unbroken)


@pytest.mark.parametrize(
    ("hook", "count", "stops_at"),
    [("on_train_batch_start", 6, 4), ("on_validation_batch_end", 5, 6)],
)
def test_sigterm_stops_at_the_end_of_the_step_and_is_no_finish(
    tmp_path, unbroken, hook, count, stops_at
):
    saving = StepkeepCheckpoint(tmp_path, every_epochs=None, signals=["SIGTERM"], export="bf16")

    def preempted():
        model = fit(saving, Act(hook, count, send(signal.SIGTERM)), min_epochs=3)
        assert saving.stopped and model.global_step == stops_at
        assert not model.trainer.received_sigterm
        send(signal.SIGTERM)()

    assert exit_code_of(preempted) == -signal.SIGTERM  # The default handler is back.
    assert saved_steps(tmp_path) == [stops_at]
    assert not (tmp_path / "exports").exists()
    assert_continues(fit(saving, seed=1), unbroken)
    assert not saving.stopped and (tmp_path / "exports").exists()


@pytest.mark.parametrize(
    ("hook", "count", "stops_at"), [("on_train_batch_end", 1, 1), ("on_validation_batch_end", 3, 3)]
)
def test_sigterm_to_the_workers_too_still_ends_in_a_save(tmp_path, hook, count, stops_at):
    class Workers(Model):
        def train_dataloader(self):
            return data.DataLoader(ROWS, batch_size=4, num_workers=1)

        val_dataloader = train_dataloader

    def preempted():
        saving = StepkeepCheckpoint(tmp_path, signals=["SIGTERM"])
        fit(saving, Act(hook, count, signal_own_job()), model=Workers)

    assert exit_code_of(preempted) == 0
    assert saved_steps(tmp_path) == [stops_at]


def test_sigterm_that_is_not_named_saves_the_step_and_then_lightning_exits(tmp_path):
    saving = StepkeepCheckpoint(tmp_path, every_steps=3)
    with pytest.raises(SystemExit):
        fit(saving, Act("on_train_batch_start", 6, send(signal.SIGTERM)))
    assert saved_steps(tmp_path) == [3, 4]


def test_a_run_that_is_always_out_of_time_advances_by_a_step_each_time(tmp_path, unbroken):
    saving = StepkeepCheckpoint(tmp_path, stop_after_seconds=1e-6)
    runs = [fit(saving, seed=seed) for seed in range(9)]
    assert [model.global_step for model in runs] == list(range(1, 10))
    assert functools.reduce(operator.iadd, (model.losses for model in runs), []) == unbroken.losses


def test_slurms_warning_requeues_after_a_stepkeep_save(tmp_path, monkeypatch):
    run, scontrol = tmp_path / "run", tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\ncd "${0%/*}" && echo "$@" run/step-* >> requeued\n')
    scontrol.chmod(0o755)
    job = {
        "SLURM_NTASKS": 1,
        "SLURM_JOB_NAME": "j",
        "SLURM_JOB_ID": 7,
        "SLURM_PROCID": 0,
        "SLURM_LOCALID": 0,
    }
    for name, value in (job | {"SLURM_NODEID": 0, "PATH": tmp_path}).items():
        monkeypatch.setenv(name, str(value))
    warn = Act("on_train_batch_start", 6, send(signal.SIGUSR1))
    fit(StepkeepCheckpoint(run, every_epochs=None, mode="sync"), warn, default_root_dir=tmp_path)
    assert (tmp_path / "requeued").read_text() == "requeue 7 run/step-00000004\n"
    assert not list(tmp_path.rglob("*.ckpt"))


def test_a_damaged_checkpoint_is_passed_over(tmp_path, unbroken):
    saving = StepkeepCheckpoint(tmp_path, every_steps=4)
    fit(saving, max_steps=8)
    damage(tmp_path / "step-00000008")
    resumed = fit(saving, seed=1)
    assert len(resumed.losses) == 8
    assert_continues(resumed, unbroken)


@pytest.mark.parametrize("limit", [{"max_epochs": 2}, {"max_steps": 4}])
def test_a_finished_run_does_nothing_until_it_is_given_longer(tmp_path, unbroken, limit):
    saving = StepkeepCheckpoint(tmp_path)
    finished = fit(saving, **limit)
    files = files_in(tmp_path)
    with pytest.warns(UserWarning, match=f"had finished at step {finished.global_step}"):
        again = fit(saving, **limit)
    with pytest.raises(stepkeep.ContractMismatchError, match="experiment.global_seed was 0"):
        fit(saving, seed=1, **limit)
    assert again.losses == [] and same_weights(again, finished) and files_in(tmp_path) == files
    assert_continues(fit(saving, seed=1), unbroken)


def test_a_second_fit_goes_on_from_the_last_weights_and_not_from_the_best(tmp_path, unbroken):
    model = fit(StepkeepCheckpoint(tmp_path, every_steps=1), max_epochs=2)
    model.trainer.validate(ckpt_path=tmp_path / "step-00000002", verbose=False)
    model.trainer.fit_loop.max_epochs = 3
    model.trainer.fit(model)
    assert_continues(model, unbroken)


def test_early_stopping_keeps_its_count_and_its_verdict_until_its_patience_is_raised(tmp_path):
    def run(patience=2, **options):
        early = stock.EarlyStopping("val_loss", patience=patience)
        return fit(StepkeepCheckpoint(tmp_path), early, model=Scripted, **options)

    run(max_epochs=3)
    assert run(max_epochs=9).global_step == 12
    with pytest.warns(UserWarning, match="had finished"):
        assert run(max_epochs=9).losses == []
    with pytest.raises(stepkeep.ContractMismatchError, match="max_epochs.*raise the patience"):
        run(max_epochs=20)
    assert run(4, max_epochs=5).global_step == 15
    assert run(4, max_epochs=20).global_step == 18


def test_the_best_is_saved_though_not_due_and_ckpt_path_loads_it(tmp_path):
    saving = StepkeepCheckpoint(
        tmp_path, every_steps=4, keep_last=1, keep_best=1, best_metric="val_loss"
    )
    model = fit(saving, model=Scripted, max_epochs=4)
    best, last = checkpoints(tmp_path)
    assert (best.step, last.step) == (6, 12)
    assert (saving.best_model_path, saving.last_model_path) == (str(best.path), str(last.path))

    at_six = fit(model=Scripted, max_epochs=2, enable_checkpointing=False)
    model.trainer.test(ckpt_path="best", verbose=False)
    assert same_weights(model, at_six) and model.epochs_begun == 2
    (scores,) = make_trainer([saving]).test(Scripted(), ckpt_path="best", verbose=False)
    assert scores["weight"] == pytest.approx(at_six.net[0].weight[0, 0].item())


def test_ckpt_path_loads_a_best_that_has_shed_its_training_state(tmp_path):
    saving = StepkeepCheckpoint(
        tmp_path, every_steps=3, keep_last=4, keep_full_last=2, keep_best=1, best_metric="val_loss"
    )
    model = fit(saving, model=Scripted, max_epochs=4)
    assert [each.step for each in checkpoints(tmp_path) if each.shed] == [3, 6]

    at_six = fit(model=Scripted, max_epochs=2, enable_checkpointing=False)
    model.trainer.test(ckpt_path="best", verbose=False)
    assert same_weights(model, at_six)


@pytest.mark.parametrize(
    ("trained", "tested"), [("bf16-true", "bf16-true"), ("64-true", "64-true"), (32, "bf16-true")]
)
def test_ckpt_path_loads_under_a_precision_that_converts_the_module(tmp_path, trained, tested):
    model = fit(StepkeepCheckpoint(tmp_path), model=Scripted, max_epochs=1, precision=trained)
    trainer = make_trainer([StepkeepCheckpoint(tmp_path)], precision=tested)
    trainer.test(fresh := Scripted(), ckpt_path="best", verbose=False)
    assert same_weights(fresh, model.to(fresh.dtype))


@pytest.mark.parametrize("options", [{}, {"model": StepPlateau, "limit_val_batches": 0}])
def test_a_misspelt_best_metric_is_warned_of(tmp_path, caplog, options):
    fit(StepkeepCheckpoint(tmp_path, keep_best=1, best_metric="loss"), max_epochs=1, **options)
    assert "'loss' has not been reported" in caplog.text and "'train_loss'" in caplog.text


@pytest.mark.parametrize(("settings", "steps"), [({}, [3, 6, 9]), ({"every_epochs": None}, [9])])
def test_without_a_trigger_it_saves_every_epoch(tmp_path, settings, steps):
    fit(StepkeepCheckpoint(tmp_path, **settings))
    assert [found.step for found in checkpoints(tmp_path)] == steps


def test_a_metric_belongs_only_to_the_step_that_logged_it(tmp_path):
    class Occasional(Model):
        def training_step(self, batch, batch_idx):
            if (self.current_epoch, batch_idx) == (1, 1):
                self.log("rare", 1.0)
            return super().training_step(batch)

    saving = StepkeepCheckpoint(tmp_path, every_steps=1, best_metric="rare", best_mode="min")
    fit(saving, model=Occasional)
    saved = checkpoints(tmp_path)
    assert [found.step for found in saved if "rare" in found.metrics] == [4]
    assert [found.step for found in saved if "val_loss" in found.metrics] == [3, 6, 9]


def test_every_epochs_keeps_count_across_a_resume(tmp_path):
    for epochs in (1, 5):
        saving = StepkeepCheckpoint(tmp_path, every_epochs=2)
        fit(saving, model=PlainLoader, max_epochs=epochs)
    assert saved_steps(tmp_path) == [3, 6, 12, 15]


@pytest.mark.parametrize("steps", [3, 4])
def test_a_plain_loader_resumes_to_the_bits_of_a_stock_run(tmp_path, steps):
    fit(StepkeepCheckpoint(tmp_path), model=PlainLoader, max_steps=steps)
    resumed = fit(StepkeepCheckpoint(tmp_path), model=PlainLoader, seed=1)
    assert_continues(resumed, fit(model=PlainLoader, enable_checkpointing=False))


def test_a_loader_that_is_wrapped_only_for_the_resume_keeps_its_place(tmp_path):
    fit(StepkeepCheckpoint(tmp_path), model=PlainLoader, max_steps=4)
    whole = fit(model=PlainLoader, enable_checkpointing=False, max_epochs=2)
    assert_continues(fit(StepkeepCheckpoint(tmp_path), max_epochs=2), whole)


def test_one_loader_may_serve_training_and_validation(tmp_path):
    class Both(Model):
        @functools.cache  # noqa: B019
        def train_dataloader(self):
            return data.DataLoader(ROWS, batch_size=4, shuffle=True)

        val_dataloader = train_dataloader

    run = functools.partial(fit, model=Both, val_check_interval=2)
    whole = run(StepkeepCheckpoint(tmp_path / "a", at_steps=[4]))
    assert_continues(
        run(StepkeepCheckpoint(tmp_path / "b", init_from=tmp_path / "a/step-00000004")), whole
    )


def test_a_stock_ckpt_file_with_a_resumable_loaders_state_loads_as_weights(tmp_path):
    trainer = fit(max_steps=1, enable_checkpointing=False).trainer
    trainer.save_checkpoint(tmp_path / "stock.ckpt")
    loops = torch.load(tmp_path / "stock.ckpt", weights_only=True)["loops"]
    (resumed := loader()).load_state_dict(loops["fit_loop"]["state_dict"]["combined_loader"][0])
    assert len(list(resumed)) == len(resumed) - 2


def test_under_pytorch_lightning_it_is_the_one_checkpoint_callback(tmp_path):
    import pytorch_lightning as standalone

    class Worsening(standalone.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))

        def training_step(self, batch):
            return -self.weight

        def validation_step(self, batch):
            self.log("score", self.weight.item())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1.0)

    saving = StepkeepCheckpoint(tmp_path, best_metric="score", best_mode="min", keep_best=1)
    trainer = standalone.Trainer(default_root_dir=tmp_path, callbacks=[saving], max_epochs=3)
    trainer.fit(Worsening(), once := data.DataLoader([0]), once)
    assert trainer.validate(Worsening(), once, ckpt_path="best") == [{"score": 1.0}]
    assert list(tmp_path.rglob("*.ckpt")) == []
    with pytest.raises(stepkeep.InvalidUseError, match="ModelCheckpoint"):
        standalone.Trainer(
            default_root_dir=tmp_path, callbacks=[saving, standalone.callbacks.ModelCheckpoint()]
        ).fit(Worsening(), once)


def test_a_loader_that_rewinds_when_exhausted_has_no_empty_epoch(tmp_path):
    fit(StepkeepCheckpoint(tmp_path), model=OwnLoader, max_epochs=1)
    assert len(fit(StepkeepCheckpoint(tmp_path), model=OwnLoader).losses) == 10


def test_the_datamodule_is_restored_before_it_builds_its_loader(tmp_path):
    class Data(pl.LightningDataModule):
        def __init__(self, size):
            super().__init__()
            self.size = size

        def train_dataloader(self):
            return data.DataLoader(ROWS[: self.size], batch_size=4)

        def val_dataloader(self):
            return data.DataLoader(ROWS)

        def state_dict(self):
            return {"size": self.size}

        def load_state_dict(self, state):
            self.size = state["size"]

    fit(StepkeepCheckpoint(tmp_path), datamodule=Data(8), max_epochs=1)
    assert len(fit(StepkeepCheckpoint(tmp_path), datamodule=Data(16), max_epochs=2).losses) == 2


def test_on_load_checkpoint_can_change_the_rate(tmp_path):
    class Frozen(Model):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["param_groups"][0]["lr"] = 0.0

    first = fit(StepkeepCheckpoint(tmp_path), max_epochs=1)
    resumed = fit(StepkeepCheckpoint(tmp_path), model=Frozen)
    assert resumed.global_step == 9 and same_weights(resumed, first)


def test_other_schedulers_are_refused_unless_on_load_checkpoint_drops_the_saved_ones(tmp_path):
    class Cosine(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, 9)]

    class OnPurpose(Cosine):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["lr_schedulers"] = []

    fit(StepkeepCheckpoint(tmp_path), max_epochs=1)
    with pytest.raises(stepkeep.StateMismatchError, match="MultiStepLR.*CosineAnnealingLR"):
        fit(StepkeepCheckpoint(tmp_path), model=Cosine)
    assert fit(StepkeepCheckpoint(tmp_path), model=OnPurpose).lr_schedulers().last_epoch == 2


def test_a_module_without_an_optimizer_resumes(tmp_path):
    class Fixed(Model):
        def configure_optimizers(self):
            return None

    fit(StepkeepCheckpoint(tmp_path), model=Fixed, max_epochs=1)
    assert len(fit(StepkeepCheckpoint(tmp_path), model=Fixed).losses) == 10


def test_what_cannot_be_stored_is_refused_after_the_first_step_though_no_save_is_due(tmp_path):
    class Unstorable(Model):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["own"] = object()

    model = Unstorable()
    with pytest.raises(stepkeep.UnsupportedError, match=r"'trainer'.*\['own'\]"):
        make_trainer([StepkeepCheckpoint(tmp_path, every_epochs=None)]).fit(model)
    assert model.global_step == 1


class Unwrapped(TwoOptimizers):
    def optimizers(self):
        return super().optimizers(use_pl_optimizer=False)


class Late(TwoOptimizers):
    def training_step(self, batch):
        pass

    def on_train_batch_end(self, outputs, batch, index):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            optimizer.step()


@pytest.mark.parametrize("model", [Unwrapped, Late])
def test_updates_that_lightning_does_not_count_are_steps_too(tmp_path, model):
    run = functools.partial(fit, model=model, accumulate_grad_batches=1, max_epochs=2)
    whole = run(StepkeepCheckpoint(tmp_path / "a", every_steps=3))
    start = tmp_path / "a/step-00000003"
    assert same_weights(run(StepkeepCheckpoint(tmp_path / "b", init_from=start), seed=1), whole)
    assert (saved_steps(tmp_path / "a"), saved_steps(tmp_path / "b")) == ([3, 6, 9, 10], [5, 10])


class Slim(Model):
    def __init__(self, width=8, activation=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.strict_loading = False
        self.net = nn.Sequential(nn.Linear(4, width), nn.Dropout(0.3), nn.Linear(width, 4))
        nn.init.ones_(self.net[0].weight.requires_grad_(False))

    def on_save_checkpoint(self, checkpoint):
        super().on_save_checkpoint(checkpoint)
        del checkpoint["state_dict"]["net.0.weight"]


def test_weights_that_a_hook_drops_are_not_stored(tmp_path):
    fit(StepkeepCheckpoint(tmp_path), model=Slim, max_steps=4)
    resumed = fit(StepkeepCheckpoint(tmp_path), model=Slim, seed=1)
    assert_continues(resumed, fit(model=Slim, enable_checkpointing=False))
    assert "net.0.weight" not in stepkeep.Reader(tmp_path).open().read("model")


def test_a_hyperparameter_whose_class_has_changed_does_not_stop_a_resume(tmp_path, monkeypatch):
    for epochs, names in enumerate([["old"], ["old", "new"]], 1):
        kind = dataclasses.make_dataclass("Config", names)
        kind.__module__ = __name__
        monkeypatch.setitem(globals(), "Config", kind)  # Lightning drops what it cannot pickle.
        config = kind(*names)
        model = fit(
            StepkeepCheckpoint(tmp_path), model=functools.partial(Model, config), max_epochs=epochs
        )
    assert (len(model.losses), model.hparams.activation.new) == (5, "new")


def test_load_from_checkpoint_makes_the_module_that_lightnings_own_does(tmp_path):
    trained = fit(StepkeepCheckpoint(tmp_path), model=lambda: Slim(5, nn.Tanh()), max_epochs=1)
    trained.trainer.save_checkpoint(tmp_path / "stock.ckpt")
    theirs = Slim.load_from_checkpoint(tmp_path / "stock.ckpt", weights_only=False)
    ours = load_from_checkpoint(Slim, tmp_path, activation="given")
    assert same_weights(ours, theirs) and ours.noise == theirs.noise
    assert (ours.hparams.width, ours.hparams.activation) == (5, "given")


def test_a_resume_without_the_trainers_item_is_refused(tmp_path):
    fit(StepkeepCheckpoint(tmp_path), max_epochs=1)
    with pytest.raises(stepkeep.InvalidUseError, match="without the item 'trainer'"):
        fit(StepkeepCheckpoint(tmp_path, skip=["trainer"]))


def test_saves_are_reported_to_the_logger(tmp_path):
    class Logger(CSVLogger):
        def after_save_checkpoint(self, callback):
            paths.append(callback.last_model_path)

    paths, logger = [], Logger(tmp_path)
    saving = StepkeepCheckpoint(tmp_path / "run", every_steps=4, mode="sync")
    fit(saving, logger=logger, enable_progress_bar=True)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["checkpoint/bytes"]]
    assert [int(row["step"]) for row in rows] == [4, 8, 9]
    assert all(float(row["checkpoint/waited_seconds"]) > 0 for row in rows)
    assert paths == [str(found.path) for found in checkpoints(tmp_path / "run")]


def test_a_run_goes_on_from_a_ckpt_file_only_until_it_has_a_checkpoint(tmp_path):
    old = tmp_path / "old.ckpt"
    fit(model=PlainLoader, max_epochs=1, enable_checkpointing=False).trainer.save_checkpoint(old)
    for epochs in (2, 3):
        model = PlainLoader()
        trainer = make_trainer([StepkeepCheckpoint(tmp_path / "run")], max_epochs=epochs)
        trainer.fit(model, ckpt_path=old)
        assert len(model.losses) == 5
    assert saved_steps(tmp_path / "run") == [6, 9]


def test_a_failure_saves_nothing_and_leaves_the_callback_as_it_was(tmp_path, unbroken):
    saving = StepkeepCheckpoint(tmp_path, every_steps=2)
    with pytest.raises(ZeroDivisionError) as failure:
        fit(saving, Act("on_train_batch_end", 9, lambda: 1 / 0))
    assert failure.traceback[-1].name == "<lambda>"
    assert saved_steps(tmp_path) == [2, 4]
    assert_continues(fit(saving, seed=1), unbroken)


def test_a_worker_process_gets_the_callback_and_its_parent_finds_the_checkpoints(tmp_path):
    def run(steps):
        saving = pickle.loads(pickle.dumps(StepkeepCheckpoint(tmp_path)))
        model = fit(saving, strategy="ddp_fork", devices=1, max_steps=steps)
        assert saving.best_model_path == str(tmp_path / f"step-{steps:08d}")
        return model

    run(4)
    whole = fit(strategy="ddp_fork", devices=1, max_steps=8, enable_checkpointing=False)
    assert same_weights(run(8), whole)


def test_trial_runs_leave_no_checkpoint(tmp_path):
    saving = StepkeepCheckpoint(tmp_path / "run", every_steps=1)
    fit(saving, fast_dev_run=3, accumulate_grad_batches=1)
    tuner = Tuner(make_trainer([saving], default_root_dir=tmp_path))
    tuner.lr_find(OneCycle(), num_training=5, update_attr=False)
    assert not (tmp_path / "run").exists()


class LateFinder(stock.LearningRateFinder):
    def on_train_epoch_start(self, trainer, module):
        self.lr_find(trainer, module)


@pytest.mark.parametrize("other", [stock.ModelCheckpoint, LateFinder])
def test_a_callback_that_would_save_too_or_search_in_mid_run_is_refused(tmp_path, other):
    with pytest.raises(stepkeep.InvalidUseError, match=other.__name__):
        fit(StepkeepCheckpoint(tmp_path), other(), default_root_dir=tmp_path)


def test_fit_refuses_a_folder_as_ckpt_path(tmp_path):
    with pytest.raises(stepkeep.InvalidUseError, match="init_from"):
        make_trainer([StepkeepCheckpoint(tmp_path)]).fit(Model(), ckpt_path=tmp_path)


def test_another_contract_is_refused(tmp_path):
    fit(StepkeepCheckpoint(tmp_path, contract={"batch": 4}), max_epochs=1)
    with pytest.raises(stepkeep.ContractMismatchError, match="batch"):
        fit(StepkeepCheckpoint(tmp_path, contract={"batch": 8}))


class Configured(PlainLoader):
    def __init__(self, **config):
        super().__init__()
        self.save_hyperparameters(config)


def fit_with(folder, epochs=1, settings=None, **config):
    saving = StepkeepCheckpoint(folder, **settings or {})
    return fit(saving, model=lambda: Configured(**config), max_epochs=epochs)


@pytest.mark.parametrize("name", ["fold", "test_fold", "num_heads", "seed"])
def test_a_hyperparameter_that_makes_another_experiment_is_refused(tmp_path, name):
    fit_with(tmp_path, **{name: 1})
    with pytest.raises(stepkeep.ContractMismatchError, match=f"experiment.hparams.{name} was 1"):
        fit_with(tmp_path, 2, **{name: 2})
    accepted = {"accept_changes": [f"experiment.hparams.{name}"]}
    assert fit_with(tmp_path, 2, accepted, **{name: 2}).global_step == 6


def test_another_option_applies_if_a_step_is_left(tmp_path, capfd):
    fit_with(tmp_path, net={"dropout": 0.1, "frozen_layers": 1})
    with pytest.raises(stepkeep.ContractMismatchError, match="dropout.*raise max_epochs"):
        fit_with(tmp_path, net={"dropout": 0.2, "frozen_layers": 1})
    assert fit_with(tmp_path, 2, net={"dropout": 0.2, "frozen_layers": 2}).global_step == 6
    assert "hparams.net.dropout was 0.1 and is now 0.2" in capfd.readouterr().err


def test_what_belongs_to_a_job_refuses_nothing_and_no_secret_is_recorded(tmp_path, monkeypatch):
    def run(job):
        monkeypatch.setenv("SCHEDULER_JOB", f"{job}042")
        config = {"model_name": f"net-2031-01-0{job}", "data": f"/tmp/{job}/data", "on": f"n{job}7"}
        config |= {"began": 1.9e9 + job, "number": job * 1000 + 42, "slot": 123450 + job}
        config |= {"host": "ab"[job - 1], "workers": job, "api_key": f"hidden{'ab'[job - 1]}"}
        return fit_with(tmp_path, classes=["cat", "dog"][:: 3 - 2 * job], **config)

    run(1)
    with pytest.warns(UserWarning, match="had finished"):
        run(2)
    assert "hidden" not in repr(stepkeep.Reader(tmp_path).open().read("experiment"))


def test_a_finished_run_is_refused_under_other_examples_of_the_same_count(tmp_path):
    def run(rows, epochs):
        trainer = make_trainer([StepkeepCheckpoint(tmp_path)], max_epochs=epochs)
        trainer.fit(model := Model(), data.DataLoader(rows, 4))
        return model

    run(ROWS[:8], 1)
    with pytest.raises(stepkeep.ContractMismatchError, match="experiment.data"):
        run(ROWS[8:16], 2)
    assert run(ROWS[:8].clone(), 2).global_step == 2


def test_a_torchmetrics_object_keeps_its_sums_in_mid_epoch(tmp_path):
    class Measuring(Model):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def training_step(self, batch):
            self.mean(batch)
            self.log("mean", self.mean, on_step=False, on_epoch=True)
            return super().training_step(batch)

    fit(StepkeepCheckpoint(tmp_path), model=Measuring, max_steps=1)
    resumed = fit(StepkeepCheckpoint(tmp_path), model=Measuring, max_epochs=1)
    assert resumed.trainer.callback_metrics["mean"] == pytest.approx(ROWS.mean())
