"""With mode="overlap", a loop that never calls on_before_optimizer_step still gets each step's own values."""

import gc
import weakref

import pytest
import torch
from round_trips import assert_same, snapshot
from safetensors.torch import load_file
from torch import nn, optim

import stepkeep


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(512, 512), nn.BatchNorm1d(512))


def begin(folder, model, optimizer, every_steps=1, **items):
    checkpoints = stepkeep.Checkpointer(folder, mode="Overlap", every_steps=every_steps)
    checkpoints.track(model=model, optimizer=optimizer, **items)
    checkpoints.on_train_begin()
    return checkpoints


def backward(model, scale=lambda loss: loss):
    model.zero_grad()
    loss = model(torch.randn(4, 512)).pow(3).mean()
    scale(loss).backward()
    return loss


def expect_each_step_saved(checkpoints, model, update):
    expected = []
    with checkpoints:
        for step in range(1, 6):
            update(step)
            expected.append(dict(snapshot(model)))
            checkpoints.on_step_end(step)
        checkpoints.wait()
        assert_same(
            [load_file(each.path / "model.safetensors") for each in checkpoints.list()], expected
        )


@pytest.mark.parametrize("fused", [False, True])
def test_a_plain_step_waits_for_the_copy(tmp_path, model, fused):
    optimizer = optim.Adam(model.parameters(), fused=fused)
    checkpoints = begin(tmp_path, model, optimizer)
    expect_each_step_saved(checkpoints, model, lambda _: (backward(model), optimizer.step()))


class Perturbing(optim.SGD):
    """Changes the weights before it calls its closure, as SAM does."""

    @torch.no_grad()
    def step(self, closure):
        self.param_groups[0]["params"][0].add_(0.01)
        super().step(torch.enable_grad()(closure))


@pytest.mark.parametrize("make", [optim.Adam, lambda each: optim.LBFGS(each, 0.01, 2), Perturbing])
def test_a_step_with_a_closure_waits_for_the_copy(tmp_path, model, make):
    optimizer = make(model.parameters())
    checkpoints = begin(tmp_path, model, optimizer)

    def update(step):
        if step % 2:
            optimizer.step(lambda: backward(model))
        else:
            optimizer.step(closure=lambda: backward(model))

    expect_each_step_saved(checkpoints, model, update)


def test_a_step_that_the_scaler_skips_costs_no_checkpoint(tmp_path, model):
    optimizer, scaler = optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", 16)

    def update(step):
        backward(model, scaler.scale)
        if step in (2, 3):
            model[0].bias.grad.fill_(float("inf"))
        scaler.step(optimizer)
        scaler.update()

    expect_each_step_saved(begin(tmp_path, model, optimizer, scaler=scaler), model, update)
    assert scaler.get_scale() == 4


def replay(layer, step):
    """As in a CUDA graph's replay, no hook runs and no version counter moves."""
    layer.weight.detach().numpy()[::-1] = step


def values_saved(folder):
    listed = stepkeep.Reader(folder).list()
    weights = {each.step: load_file(each.path / "model.safetensors") for each in listed}
    return {step: each["0.weight"].unique().tolist() for step, each in weights.items()}


@pytest.mark.parametrize(
    "warm_up, calls_hook, steps",
    [(2, False, [3, 6]), (3, False, [4, 6]), (3, True, [3, 6])],
    ids=["before a save", "during a save", "with the hook"],
)
def test_replays_that_follow_eager_steps_tear_no_save(tmp_path, model, warm_up, calls_hook, steps):
    optimizer = optim.SGD(model.parameters())
    with begin(tmp_path, model, optimizer, every_steps=3) as checkpoints:
        for step in range(1, 7):
            if step <= warm_up:
                optimizer.step()
            elif calls_hook:
                checkpoints.on_before_optimizer_step()
            replay(model[0], step)
            checkpoints.on_step_end(step)
    assert values_saved(tmp_path) == {step: [step] for step in steps}


@pytest.mark.parametrize("sees_capture", [False, True])
def test_one_optimizers_hook_does_not_stand_for_anothers_replay(
    tmp_path, model, monkeypatch, sees_capture
):
    graphed, eager = optim.SGD(model[0].parameters()), optim.SGD(model[1].parameters())
    with begin(tmp_path, model, graphed, every_steps=2, eager=eager) as checkpoints:
        for step in range(1, 5):
            if step == 1:
                graphed.step()
            elif step == 2 and sees_capture:
                with monkeypatch.context() as patch:
                    patch.setattr(torch.cuda, "is_initialized", lambda: True)
                    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
                    graphed.step()
            replay(model[0], step)
            torch.autograd.graph.increment_version(
                model[0].weight
            )  # It fails a save that overlaps.
            eager.step()
            checkpoints.on_step_end(step)
    assert values_saved(tmp_path) == {2: [2], 4: [4]}


@pytest.mark.parametrize("then", ["poll", "on_epoch_end", "wait", "step", "on_failure"])
def test_no_call_after_a_first_replay_commits_the_save_that_it_met(tmp_path, model, then):
    optimizer = optim.SGD(model.parameters())
    checkpoints = begin(tmp_path, model, optimizer, every_steps=3)
    for step in range(1, 4):
        optimizer.step()
        replay(model[0], step)
        checkpoints.on_step_end(step)
    replay(model[0], 4)
    getattr(optimizer if then == "step" else checkpoints, then)()
    if then != "on_failure":
        checkpoints.on_step_end(4)
    checkpoints.close()
    assert values_saved(tmp_path) == ({} if then == "on_failure" else {4: [4]})


@pytest.mark.parametrize("evaluates_first", [False, True])
def test_a_skipped_update_does_not_cost_the_best_checkpoint(tmp_path, model, evaluates_first):
    optimizer = optim.SGD(model.parameters())
    settings = {"mode": "overlap", "every_steps": 1, "keep_best": 1, "best_metric": "loss"}
    with stepkeep.Checkpointer(tmp_path, **settings) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        checkpoints.on_train_begin()
        optimizer.step()
        if not evaluates_first:
            checkpoints.on_step_end(1)
        checkpoints.on_evaluation(1, {"loss": 0.1})
        if evaluates_first:
            checkpoints.on_step_end(1)
        checkpoints.on_step_end(2)
    assert list(values_saved(tmp_path)) == [1, 2]


def test_storage_that_is_replaced_meanwhile_is_kept_until_it_is_copied(tmp_path, model):
    optimizer = optim.SGD(model.parameters())

    def update(step):
        model[0].weight.data = torch.full((512, 512), float(step))
        optimizer.step()

    expect_each_step_saved(begin(tmp_path, model, optimizer), model, update)


def test_a_change_behind_the_optimizers_back_fails_that_save(tmp_path, model):
    optimizer = optim.SGD(model.parameters())
    checkpoints = begin(tmp_path, model, optimizer)
    optimizer.step()
    checkpoints.on_step_end(1)
    with torch.no_grad():
        model[0].weight.clamp_(0, 1)
    optimizer.step()
    with pytest.raises(stepkeep.InvalidUseError, match="0.weight"):
        checkpoints.wait()
    assert checkpoints.list() == []
    checkpoints.close()


def test_a_scheduler_may_change_a_tensor_rate_meanwhile(tmp_path, model):
    optimizer = optim.Adam(model.parameters(), lr=torch.tensor(0.1))
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    def update(step):
        if step > 1:
            scheduler.step()
        optimizer.step()

    expect_each_step_saved(begin(tmp_path, model, optimizer), model, update)


def test_nothing_is_left_hooked_or_held(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = optim.SGD(model.parameters())
    checkpoints = begin(tmp_path, model, optimizer)
    optimizer.step()
    checkpoints.on_step_end(1)
    del checkpoints  # In mid-overlap.
    assert (tmp_path / "step-00000001/XXH128SUMS").exists()
    optimizer.step()

    storage = weakref.ref(model.weight.untyped_storage())
    del model, optimizer
    gc.collect()
    assert storage() is None
