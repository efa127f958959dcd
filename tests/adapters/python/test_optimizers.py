"""Optimizers and schedulers."""

import copy
import json

import pytest
import torch
from round_trips import assert_same, restore, save, snapshot
from torch import nn, optim
from torch.optim import lr_scheduler as schedulers

import stepkeep


def network(dtype=torch.float32):
    return nn.Sequential(nn.Linear(4, 4, False), nn.Dropout(), nn.Linear(4, 4, False)).to(dtype)


def descend(model, optimizer, steps=1):
    def closure():
        optimizer.zero_grad()
        loss = sum((each * torch.rand_like(each) - 1).pow(4).mean() for each in model.parameters())
        loss.backward()
        if isinstance(optimizer, optim.SparseAdam):
            for each in model.parameters():
                each.grad = each.grad.to_sparse()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


def trained(make=optim.Adam, model=None, steps=2):
    model = network() if model is None else model
    optimizer = make(model.parameters())
    descend(model, optimizer, steps)
    return {"model": model, "optimizer": optimizer}


class Averaging(optim.SGD):
    """State in another dtype and shape, in text, and under a key that is no parameter."""

    def step(self, closure):
        super().step(closure)
        self.state["calls"] = self.state.get("calls", 0) + 1
        for each in self.param_groups[0]["params"]:
            rows = self.state[each].get("exp_avg", 0) + each.detach().double().sum(1) / 3
            self.state[each].update(exp_avg=rows, phase="late", history=(rows / 2, None))


STOCK = [kind for kind in vars(optim).values() if isinstance(kind, type)]
STOCK.remove(optim.Optimizer)
OPTIMIZERS = {kind.__name__: kind for kind in STOCK} | {
    "momentum": lambda each: optim.SGD(each, momentum=0.9),
    "fused": lambda each: optim.AdamW(each, fused=True, amsgrad=True),
    "foreach": lambda each: optim.NAdam(each, foreach=True),
    "tensor rate": lambda each: optim.Adam(each, lr=torch.tensor(0.01)),
    "LBFGS": lambda each: optim.LBFGS(each, lr=0.01, max_iter=2),
    "own": Averaging,
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_any_optimizer_goes_on_exactly_whether_or_not_it_has_stepped(tmp_path, make, dtype):
    saved = trained(make, network(dtype))
    save(tmp_path, **saved)
    descend(**saved, steps=2)
    for steps in (0, 3):
        restore(tmp_path, **(live := trained(make, network(dtype), steps)))
        descend(**live, steps=2)
        for name, item in saved.items():
            assert_same(live[name].state_dict(), item.state_dict())


def test_the_options_that_training_set_come_back_into_the_same_groups(tmp_path):
    def groups(model, first, second):
        return [
            {"params": model[0].parameters(), **first},
            {"params": model[2].parameters(), **second},
        ]

    model = network()
    options = {"lr": 0.002, "betas": (0.5, 0.6), "eps": 1e-3, "weight_decay": 0.1}
    saved = optim.Adam(groups(model, {}, {}), lr=0.5)
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=saved)
        saved.param_groups[0]["lr"] = 0.01
        saved.param_groups[1].update(options)
        checkpoints.save(1)
    live = optim.Adam(groups(model, {}, {})[::-1], lr=0.5)
    second, first = live.param_groups
    restore(tmp_path, model=model, optimizer=live)
    assert first is live.param_groups[1] and first["lr"] == 0.01
    assert_same({key: second[key] for key in options}, options)


@pytest.mark.parametrize("order", [1, -1])
def test_a_group_merged_from_two_takes_the_options_of_the_first_saved_one(tmp_path, order):
    model = network()
    first, second = model.parameters()
    saved = optim.Adam([{"params": first, "lr": 0.01}, {"params": second, "lr": 0.02}])
    save(tmp_path, model=model, optimizer=saved)
    live = optim.Adam([first, second][::order], lr=0.02)
    with stepkeep.Checkpointer(tmp_path, keep_live=["params"]) as checkpoints:
        checkpoints.track(model=model, optimizer=live)
        checkpoints.restore()
    assert live.param_groups[0]["lr"] == 0.01


@pytest.mark.parametrize("saved_rate", [0.25, torch.tensor(0.25)], ids=type)
def test_a_tensor_rate_stays_a_tensor(tmp_path, saved_rate):
    save(tmp_path, **trained(lambda each: optim.Adam(each, lr=saved_rate)))
    rate = torch.tensor(1.0)
    restore(tmp_path, **(live := trained(lambda each: optim.Adam(each, lr=rate))))
    restored = live["optimizer"].param_groups[0]["lr"]
    assert_same(restored, torch.tensor(0.25))
    assert (restored is rate) == torch.is_tensor(saved_rate)


def test_groups_that_share_a_tensor_rate_still_do(tmp_path):
    def make(parameters):
        return optim.Adam([{"params": each} for each in parameters], lr=torch.tensor(0.5))

    save(tmp_path, **trained(make))
    restore(tmp_path, **(live := trained(lambda each: make(list(each)[::-1]))))
    live["optimizer"].defaults["lr"].fill_(0.25)
    assert [group["lr"] for group in live["optimizer"].param_groups] == [0.25, 0.25]


def test_parameters_in_another_order_get_their_own_moments(tmp_path):
    saved, model = trained(), network()
    save(tmp_path, **saved)
    live = optim.Adam(list(model.named_parameters())[::-1])
    restore(tmp_path, model=model, optimizer=live)
    for was, is_now in zip(saved["model"].parameters(), model.parameters(), strict=True):
        assert_same(live.state[is_now], saved["optimizer"].state[was])
    assert live.param_groups[0]["param_names"] == ["2.weight", "0.weight"]


def test_lbfgs_refuses_another_order(tmp_path):
    save(tmp_path, **trained(OPTIMIZERS["LBFGS"]))
    with pytest.raises(stepkeep.StateMismatchError, match="saved order"):
        restore(tmp_path, **trained(lambda each: optim.LBFGS(list(each)[::-1]), steps=0))


def test_state_is_filled_in_place_and_none_survives_that_the_checkpoint_lacks(tmp_path):
    saved = trained(steps=0)
    descend(saved["model"][0], saved["optimizer"])
    save(tmp_path, **saved)
    model, optimizer = trained(lambda each: optim.Adam(each, amsgrad=True)).values()
    moment = optimizer.state[model[0].weight]["exp_avg"]
    restore(tmp_path, model=model, optimizer=optimizer)
    assert_same(optimizer.state_dict(), saved["optimizer"].state_dict())
    assert list(optimizer.state_dict()["state"]) == [0]
    assert optimizer.state[model[0].weight]["exp_avg"] is moment


def test_new_state_is_laid_out_as_its_parameter_is(tmp_path):
    def convolution():
        return nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)

    save(tmp_path, **trained(model=convolution()))
    model, optimizer = trained(model=convolution(), steps=0).values()
    restore(tmp_path, model=model, optimizer=optimizer)
    assert optimizer.state[model.weight]["exp_avg"].stride() == model.weight.stride()


@pytest.mark.parametrize("kind", sorted({"Adam", "Adafactor", "LBFGS"} & OPTIMIZERS.keys()))
def test_state_for_another_shape_is_refused_even_without_its_model(tmp_path, kind):
    make = OPTIMIZERS[kind]
    save(tmp_path, **trained(make, nn.Linear(4, 3)))
    live = trained(make, nn.Linear(5, 3))
    before = snapshot(live["optimizer"])
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(**live)
        with pytest.raises(stepkeep.StateMismatchError, match=r"weight .*\[3, 4\].*\[3, 5\]"):
            checkpoints.restore(skip=["model"])
    assert_same(live["optimizer"].state_dict(), before)


@pytest.mark.parametrize(
    "make, error, cause",
    [
        (optim.AdamW, stepkeep.ContractMismatchError, "optimizer.type was .Adam. and is now"),
        (lambda each: optim.Adam([next(each)]), stepkeep.StateMismatchError, r"one \[2.weight\]"),
        (
            lambda each: optim.Adam([{"params": one} for one in each]),
            stepkeep.StateMismatchError,
            "groups is 1 in the checkpoint and 2",
        ),
    ],
)
def test_another_optimizer_is_refused_and_the_model_stays(tmp_path, make, error, cause):
    save(tmp_path, **trained())
    live = trained(make)
    before = snapshot(live["model"])
    with pytest.raises(error, match=cause):
        restore(tmp_path, **live)
    assert_same(live["model"].state_dict(), before)


def test_one_optimizer_over_several_items_names_each_parameter_after_its_item(tmp_path):
    def items():
        parts = nn.ModuleDict({"encoder": nn.Linear(2, 2, False), "head": nn.Linear(2, 2, False)})
        parts.scale = nn.Parameter(torch.ones(()))
        return {"optimizer": trained(model=parts)["optimizer"], **parts, "scale": parts.scale}

    value = json.loads((save(tmp_path, **(saved := items())) / "optimizer.json").read_text())
    restore(tmp_path, **(live := items()))
    assert list(value["state"]) == ["scale.value", "encoder.weight", "head.weight"]
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_a_parameter_that_nothing_tracks_is_refused(tmp_path):
    with pytest.raises(stepkeep.InvalidUseError, match=r"parameter 0 of group 0.*\[4, 4\].*model"):
        stepkeep.Checkpointer(tmp_path).track(model=network(), optimizer=trained()["optimizer"])


def test_a_group_that_is_added_in_mid_run_is_saved(tmp_path):
    model = network()
    optimizer = optim.Adam(model[0].parameters())
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        optimizer.add_param_group({"params": model[2].parameters()})
        path = checkpoints.save(1)
    groups = json.loads((path / "optimizer.json").read_text())["param_groups"]
    assert [group["params"] for group in groups] == [["0.weight"], ["2.weight"]]


def accelerated(optimizer):
    return pytest.importorskip("accelerate").Accelerator(cpu=True).prepare(optimizer)


def of_lightning(optimizer):
    return pytest.importorskip("lightning.pytorch.core.optimizer").LightningOptimizer(optimizer)


@pytest.mark.parametrize("wrap", [accelerated, of_lightning])
def test_a_trainers_wrapper_stands_for_the_optimizer_inside(tmp_path, wrap):
    saved, live = trained(), trained(steps=0)
    save(tmp_path, model=saved["model"], optimizer=wrap(saved["optimizer"]))
    restore(tmp_path, **trained())
    restore(tmp_path, model=live["model"], optimizer=wrap(live["optimizer"]))
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_a_wrapper_that_is_an_optimizer_in_name_only_loads_by_itself(tmp_path):
    class Forwarding(optim.Optimizer):
        def __init__(self, parameters):
            self.base = optim.Adam(parameters)

        param_groups = property(lambda self: self.base.param_groups)
        state_dict = property(lambda self: self.base.state_dict)
        load_state_dict = property(lambda self: self.base.load_state_dict)
        step = property(lambda self: self.base.step)
        zero_grad = property(lambda self: self.base.zero_grad)

    save(tmp_path, **(saved := trained(Forwarding)))
    restore(tmp_path, **(live := trained(Forwarding, steps=0)))
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_what_an_optimizer_adds_to_its_state_dict_comes_back(tmp_path):
    class Counting(optim.Adam):
        count = (0, torch.zeros(1))

        def state_dict(self):
            return super().state_dict() | {"count": self.count}

        def load_state_dict(self, state):
            self.count = state.pop("count")
            super().load_state_dict(state)

    saved, live = trained(Counting), trained(Counting)
    saved["optimizer"].count = (7, torch.ones(2))
    save(tmp_path, **saved)
    restore(tmp_path, **live)
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())


def test_a_state_dict_by_position_is_bound_to_names_if_the_shapes_fit(tmp_path):
    saved = trained(model=nn.Linear(4, 3))
    save(tmp_path, model=saved["model"], optimizer=snapshot(saved["optimizer"]))
    restore(tmp_path, **(live := trained(model=nn.Linear(4, 3), steps=0)))
    assert_same(live["optimizer"].state_dict(), saved["optimizer"].state_dict())
    with pytest.raises(stepkeep.StateMismatchError, match=r"exp_avg of bias .*\[3, 4\].*\[3\]"):
        restore(tmp_path, **trained(lambda each: optim.Adam(list(each)[::-1]), nn.Linear(4, 3)))
    with pytest.raises(stepkeep.StateMismatchError, match="2 parameters in the checkpoint and 1"):
        restore(tmp_path, **trained(lambda each: optim.Adam([next(each)]), nn.Linear(4, 3)))


SCHEDULERS = {
    "step": lambda each: schedulers.StepLR(each, 10, 0.5),
    "milestones": lambda each: schedulers.MultiStepLR(each, [5, 20, 20]),
    "lambda": lambda each: schedulers.LambdaLR(each, lambda step: 1 / (1 + step)),
    "one cycle": lambda each: schedulers.OneCycleLR(each, 0.1, total_steps=30),
    "cyclic": lambda each: schedulers.CyclicLR(each, 0.01, 0.1, 4, mode="triangular2"),
    "restarts": lambda each: schedulers.CosineAnnealingWarmRestarts(each, 6, 2),
    "plateau": lambda each: schedulers.ReduceLROnPlateau(each, patience=9),
    "averaging": lambda each: optim.swa_utils.SWALR(each, 0.5, anneal_epochs=20),
    "sequence": lambda each: schedulers.SequentialLR(
        each, [schedulers.LinearLR(each), schedulers.CosineAnnealingLR(each, 20)], [19]
    ),
}


@pytest.mark.parametrize("make", SCHEDULERS.values(), ids=SCHEDULERS)
def test_a_schedule_resumed_at_17_gives_the_rates_of_an_unbroken_one(tmp_path, make):
    def options(folder, last):
        items, result = trained(steps=0), []
        scheduler = make(items["optimizer"])
        with stepkeep.Checkpointer(folder) as checkpoints:
            checkpoints.track(scheduler=scheduler, **items)
            for step in range(checkpoints.on_train_begin().step + 1, last + 1):
                items["optimizer"].step()
                scheduler.step(*[1.0] * isinstance(scheduler, schedulers.ReduceLROnPlateau))
                result.append(copy.deepcopy(items["optimizer"].state_dict()["param_groups"]))
                checkpoints.on_step_end(step)
        return result

    resumed = options(tmp_path / "a", 17) + options(tmp_path / "a", 25)
    assert_same(resumed, options(tmp_path / "b", 25))
    assert resumed[16] != resumed[24]


def test_another_kind_of_scheduler_is_refused(tmp_path):
    optimizer = trained()["optimizer"]
    save(tmp_path, scheduler=SCHEDULERS["step"](optimizer))
    with pytest.raises(stepkeep.ContractMismatchError, match="StepLR.*LambdaLR"):
        restore(tmp_path, scheduler=SCHEDULERS["lambda"](optimizer))


def test_a_later_save_of_many_parameters_has_their_new_counts_and_shapes(tmp_path):
    def build():
        model = nn.ParameterList(torch.ones(2) for _ in range(20))
        return model, optim.SGD(model.parameters())

    model, optimizer = build()
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        for step, length in enumerate([2, 2, 3], 1):
            for each in model:
                optimizer.state[each] = {"count": step, "rows": torch.rand(length)}
            checkpoints.save(step)
    model, restored = build()
    restore(tmp_path, model=model, optimizer=restored)
    assert_same(restored.state_dict(), optimizer.state_dict())
