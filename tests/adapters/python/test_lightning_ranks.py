"""StepkeepCheckpoint with Lightning's DDP strategy, under torchrun."""

import os
import signal

import pytest
import torch
from launch import assert_same, under_torchrun
from test_lightning import Act, Model, Scripted, fit, make_trainer
from trainer_runs import WARNINGS_ARE_ERRORS, checkpoints, saved_steps, send

from stepkeep.lightning import StepkeepCheckpoint

pytestmark = pytest.mark.filterwarnings("ignore", *WARNINGS_ARE_ERRORS)


class Synced(Model):
    def on_train_epoch_start(self):
        """Draws no noise, as what `on_save_checkpoint` adds is rank 0's."""

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch) + torch.rand(()), sync_dist=True)


def fit_on(ranks, folder, *callbacks, seed=0, model=Synced, settings=None, **options):
    """Returns each rank's outcome. Nine rows each make three batches, and so three steps."""

    def run(rank):
        saving = StepkeepCheckpoint(folder, **settings or {})
        module = fit(
            *(saving, *callbacks),
            **{"accumulate_grad_batches": 1} | options,
            model=model,
            seed=seed + rank,
            strategy="ddp",
            devices=ranks,
        )
        return {
            "weights": module.state_dict(),
            "step": module.trainer.global_step,
            "mean loss": module.trainer.callback_metrics.get("train_loss_epoch"),
            "losses": module.losses,
            "stopped": saving.stopped,
            "best": saving.best_model_path,
        }

    return under_torchrun(ranks, run)


def assert_continue(resumed, unbroken):
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert ours["losses"] == theirs["losses"][-len(ours["losses"]) :]
        for key in ("weights", "step", "mean loss"):
            assert_same(ours[key], theirs[key])


def test_a_run_cut_in_mid_epoch_resumes_exactly_on_each_rank(tmp_path):
    unbroken = fit_on(2, tmp_path / "unbroken")
    assert unbroken[0]["losses"] != unbroken[1]["losses"]
    fit_on(2, tmp_path / "broken", max_steps=7)
    assert_continue(fit_on(2, tmp_path / "broken", seed=5), unbroken)


def test_a_signal_to_one_rank_stops_both_at_a_step_that_resumes_exactly(tmp_path):
    signal_rank_1 = Act(
        "on_train_batch_end", 2, lambda: os.environ["RANK"] == "1" and send(signal.SIGTERM)()
    )
    options = {
        "settings": {"signals": ["SIGTERM"], "every_epochs": None},
        "accumulate_grad_batches": 2,
    }
    first, second = fit_on(2, tmp_path / "broken", signal_rank_1, max_epochs=-1, **options)
    assert first["stopped"] and second["stopped"]
    assert saved_steps(tmp_path / "broken") == [first["step"]] == [second["step"]]
    options["max_epochs"] = first["step"] // 2 + 2
    unbroken = fit_on(2, tmp_path / "unbroken", **options)
    assert_continue(fit_on(2, tmp_path / "broken", seed=5, **options), unbroken)


class ScoredOnRankZero(Scripted):
    def validation_step(self, batch):
        if self.global_rank == 0:
            self.log("val_loss", abs(self.global_step - 5.0), rank_zero_only=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


def test_rank_0s_metric_keeps_the_best_which_one_process_can_test(tmp_path):
    settings = {"keep_last": 1, "keep_best": 1, "best_metric": "val_loss"}
    ended = fit_on(2, tmp_path, model=ScoredOnRankZero, settings=settings, val_check_interval=1)
    assert saved_steps(tmp_path) == [5, 9]
    assert [each["best"] for each in ended] == [str(checkpoints(tmp_path)[0].path)] * 2

    model = Scripted()
    trainer = make_trainer([StepkeepCheckpoint(tmp_path, **settings)])
    trainer.test(model, ckpt_path=checkpoints(tmp_path)[1].path, verbose=False)
    assert_same(model.state_dict(), ended[0]["weights"])


def test_a_run_carries_on_with_three_ranks_and_then_with_one(tmp_path):
    settings = {"on_world_change": "reshard"}
    fit_on(2, tmp_path, max_steps=5)
    three = fit_on(3, tmp_path, settings=settings)
    assert three[0]["step"] == 5 + 1 + 2  # The rest of its epoch, and one more.
    assert_same(three[2]["weights"], three[0]["weights"])
    one = fit(StepkeepCheckpoint(tmp_path, **settings), max_epochs=4, accumulate_grad_batches=1)
    assert one.trainer.global_step == three[0]["step"] + 5
