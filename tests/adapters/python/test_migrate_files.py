"""Files of `torch.save` migrate whatever they hold, and whichever libraries wrote them."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import pickle
import sys
import zoneinfo

import numpy as np
import pytest
import torch
from old_routines import save_as_older
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, OneCycleLR

import stepkeep
from stepkeep.migrate.__main__ import main


class Fields(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


class Names(list):
    pass


class History(list):
    def __init__(self, losses):
        super().__init__(losses)
        self.best = min(losses)


class Rate(float):
    pass


class Kind(enum.Enum):
    FAST = "fast"


class Node:
    def __init__(self, parent=None):
        self.parent = parent
        self.child = None if parent else Node(self)


@dataclasses.dataclass(slots=True)
class Slots:
    width: int


class Marked(torch.Tensor):
    pass


Pair = collections.namedtuple("Pair", "low high")

SAVERS = {
    "archive": torch.save,
    "protocol 5": functools.partial(torch.save, pickle_protocol=5),
    "older": lambda state, path: save_as_older(
        state, path, {"numpy._core": "numpy.core", __name__: "not_installed"}
    ),
    "pickle": lambda state, path: path.write_bytes(pickle.dumps(state)),
}
every_format = pytest.mark.parametrize("save", SAVERS.values(), ids=SAVERS)


class Run:
    def __init__(self, seed, parameters=nn.Module.parameters, schedule=None):
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)))
        self.optimizer = torch.optim.Adam(parameters(self.model))
        self.items = {"model": self.model, "optimizer": self.optimizer}
        if schedule:
            self.items["scheduler"] = schedule(self.optimizer)

    def train(self, steps=2):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(torch.eye(4)).square().sum().backward()
            for each in list(self.items.values())[1:]:
                each.step()
        return self

    def state(self):
        return {name: each.state_dict() for name, each in self.items.items()}

    def resume(self, folder, **settings):
        with stepkeep.Checkpointer(folder, quiet=True, **settings) as checkpoints:
            checkpoints.track(**self.items)
            self.start = checkpoints.on_train_begin()
        return self


def assert_go_on_alike(first, second):
    weights = [run.train().model.state_dict() for run in (first, second)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


@pytest.fixture
def migrate(tmp_path, new, capsys):
    def call(state, *options, save=torch.save, status=0, name="old.pt"):
        save(state, tmp_path / name)
        result = main([str(tmp_path / name), str(new), *map(str, options)])
        output = "".join(capsys.readouterr())
        assert result == status and new.exists() == (status == 0), output
        return output

    return call


# What a file holds


@every_format
def test_a_config_of_any_classes_comes_along_as_data(save, migrate, new):
    values = [
        (Fields(inner=Fields(), names=Names("ab")), {"inner": {}, "names": ["a", "b"]}),
        (Ordered(a=1), {"a": 1}),
        (collections.defaultdict(print, a=[1]), {"a": [1]}),
        (collections.UserDict(a=collections.UserList([1])), {"a": [1]}),
        (collections.deque([1, 2], 5), [1, 2]),
        (History([2, 1]), {"best": 1, "elements": [2, 1]}),
        (argparse.Namespace(kind=Kind.FAST, act=nn.GELU), None),
        (Pair(1, Rate(0.5)), [1, 0.5]),
        (Slots(3), {"width": 3}),
        (Node(), {"parent": None, "child": {"parent": None, "child": None}}),
        ({np.str_("a"): frozenset([np.int64(1)])}, {"a": [1]}),
        (np.array([None, "a"]), [None, "a"]),
        (np.asfortranarray(np.arange(4, dtype=">i2").reshape(2, 2)), [[0, 1], [2, 3]]),
        (datetime.datetime(2025, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC")), None),
    ]
    run = Run(0).train()
    migrate(run.state() | {"config": [value for value, _ in values]}, save=save)
    found = Run(1).resume(new).start.progress["config"]
    for data, (_, expected) in zip(found, values, strict=True):
        assert data == expected if expected else data
    assert found[6] == {"kind": "fast", "act": "torch.nn.modules.activation.GELU"}


@every_format
def test_state_in_subclasses_of_containers_and_numbers_resumes(save, migrate, new):
    run = Run(0).train()
    model, optimizer = run.state().values()
    model["0.bias"] = model["0.bias"].as_subclass(Marked)
    [group] = optimizer["param_groups"]
    group = Fields(group, lr=Rate(group["lr"]), betas=Names(group["betas"]))
    optimizer = {"state": collections.defaultdict(dict, optimizer["state"])}
    optimizer["param_groups"] = Names([group])
    migrate(Fields(model=Ordered(model), optimizer=optimizer, step=np.int64(2)), save=save)
    assert_go_on_alike(Run(1).resume(new), run)


def test_a_list_of_tensors_becomes_an_item(migrate, new):
    migrate(Run(0).train().state() | {"shadow": Names([torch.ones(2)])})
    [tensor] = stepkeep.Reader(new).open().read("shadow")["shadow"]
    assert tensor.tolist() == [1, 1]


def halve(step):
    return 0.5**step


@every_format
def test_objects_that_were_saved_whole_resume(save, migrate, new):
    schedule = functools.partial(LambdaLR, lr_lambda=halve)
    run = Run(0, schedule=schedule).train()
    migrate(run.items, save=save)
    assert_go_on_alike(Run(1, schedule=schedule).resume(new), run)


def test_a_scheduler_that_saved_its_method_as_older_torch_did_resumes(migrate, new):
    schedule = functools.partial(OneCycleLR, max_lr=0.1, total_steps=9)
    run = Run(0, schedule=schedule).train()
    state = run.state()
    state["scheduler"]["anneal_func"] = run.items["scheduler"]._annealing_cos
    del state["scheduler"]["_anneal_func_type"]
    migrate(state)
    assert_go_on_alike(Run(1, schedule=schedule).resume(new), run)


def test_an_object_in_an_optimizer_is_left_out_only_if_that_is_allowed(migrate, new):
    run = Run(0).train()
    state = run.state()
    state["optimizer"]["param_groups"][0]["kind"] = Kind.FAST
    assert "the object 'kind' in 'optimizer'" in migrate(state, status=1)
    migrate(state, "--allow-incomplete")
    assert_go_on_alike(Run(1).resume(new), run)


@every_format
def test_nothing_that_a_file_names_is_imported_or_called(save, migrate, tmp_path):
    class Calls:
        def __init__(self, *call):
            self.call = call

        def __reduce__(self):
            return self.call

    ran = tmp_path / "ran"
    opens = Calls(exec, (f"open({str(ran)!r}, 'w')",))
    nested = Calls(torch.storage._load_from_bytes, (pickle.dumps(opens),))
    migrate(Run(0).train().state() | {"config": [opens, nested]}, save=save)
    assert not ran.exists() and "not_installed" not in sys.modules


def test_a_torchscript_program_is_not_run_and_the_advice_converts_it(migrate, tmp_path):
    program = torch.jit.trace(Run(0).model, torch.eye(4))
    assert "torch.jit.load(FILE).state_dict()" in migrate(program, save=torch.jit.save, status=1)
    migrate(torch.jit.load(tmp_path / "old.pt").state_dict(), "--step", 0)


# Epochs


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"epoch": 2}, "old.pt"),
        ({"cur_epoch": np.int64(2), "best_epoch": 1}, "old.pt"),
        ({"last_completed_epoch": torch.tensor(2)}, "old.pt"),
        ({"meta": {"epoch": 2}}, "old.pt"),
        ({}, "epoch_02.pt"),
    ],
)
def test_an_epoch_that_may_count_from_0_is_the_users_to_say(fields, name, migrate, new):
    state = Run(0).train().state() | fields
    assert "--epoch: 3 if the script counted from 0" in migrate(state, name=name, status=2)
    migrate(state, "--epoch", 3, name=name)
    assert Run(1).resume(new).start.epoch == 3


@pytest.mark.parametrize(
    ("fields", "completed"),
    [
        ({"epoch": 2, "epochs_done": 3}, 3),
        ({"state": {"completed_epochs": 3}}, 3),
        ({"max_epochs": 9, "config": {"epoch": 9}}, 0),
    ],
)
def test_an_epoch_that_the_names_decide_needs_no_flag(fields, completed, migrate, new):
    migrate(Run(0).train().state() | fields)
    assert Run(1).resume(new).start.epoch == completed


# The names that an optimizer has recorded


def named(model):
    return list(model.named_parameters())


def backwards(parameters):
    return lambda model: parameters(model)[::-1]


def unnamed(model):
    return list(model.parameters())


def labelled(model):
    return [(f"p{number}", each) for number, each in enumerate(model.parameters())]


def by_submodule(model):
    return [{"params": named(each)} for each in model]


def by_rank(model):
    return [{"params": [each for each in named(model) if each[1].ndim == n]} for n in (1, 2)]


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (named, backwards(named)),
        (named, backwards(unnamed)),
        (lambda model: named(nn.DataParallel(model)), backwards(unnamed)),
        (labelled, backwards(labelled)),
        (by_rank, backwards(by_rank)),
        (by_submodule, lambda model: [{"params": unnamed(each)[::-1]} for each in model]),
        (lambda model: named(model[1][0]) + named(model[1][1]), lambda model: unnamed(model[1])),
    ],
    ids=["named", "unnamed", "wrapped", "labels", "groups", "submodules", "repeated"],
)
def test_each_parameter_gets_its_own_state_in_any_order(before, now, migrate, new):
    run = Run(0, before).train()
    migrate(run.state())
    assert_go_on_alike(Run(1, now).resume(new), run)


def test_names_that_tell_nothing_are_refused_until_the_program_gives_them(migrate, new):
    migrate(Run(0, labelled).train().state())
    with pytest.raises(stepkeep.StateMismatchError, match="names that the old program gave"):
        Run(1, unnamed).resume(new)
    assert Run(1, labelled).resume(new).start.step == 2


def test_other_parameters_are_refused_unless_keep_live_lists_them(migrate, new):
    run = Run(0, lambda model: named(model)[:4]).train()
    migrate(run.state())
    other = Run(1, lambda model: named(model)[2:])
    with pytest.raises(stepkeep.StateMismatchError, match="keep_live=params"):
        other.resume(new)
    other.resume(new, keep_live=["params"])
    moments = [each.optimizer.state[each.model[1][0].weight]["exp_avg"] for each in (run, other)]
    assert torch.equal(*moments) and len(other.optimizer.state) == 2
