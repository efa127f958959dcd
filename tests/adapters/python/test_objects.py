"""State that is no plain value comes back as torch.save would bring it back, without pickle."""

import argparse
import copy
import dataclasses
import datetime
import enum
import json
import random
import typing

import numpy as np
import pytest
import torch
from round_trips import Box, assert_same, restore, save
from torch import nn
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree

import stepkeep

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


class Phase(enum.Enum):
    WARM_UP, DECAY = object(), object()


class Losses(enum.Flag):
    PIXEL, STYLE = 1, 2


class Best(typing.NamedTuple):
    step: int
    phase: Phase


@dataclasses.dataclass
class Totals:
    seen: int = 0
    history: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        Totals.made = getattr(Totals, "made", 0) + 1


@dataclasses.dataclass(frozen=True, slots=True)
class Span:
    first: int


VALUES = [
    *(Phase.DECAY, {Phase.WARM_UP: 1}, Losses.PIXEL | Losses.STYLE, Losses(0)),
    *(Best(3, Phase.DECAY), Totals(2, [Span(1)]), {Span(2)}, argparse.Namespace(rate=0.1)),
    *(datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), datetime.date.max, datetime.timedelta(1)),
]


def test_they_come_back_though_none_is_live_and_no_class_is_called(tmp_path):
    with stepkeep.Checkpointer(tmp_path, metadata=VALUES) as checkpoints:
        checkpoints.track(box=Box(VALUES))
        checkpoints.save(1)
    made = Totals.made
    start = restore(tmp_path, box=(box := Box()))
    for found in box.state, start.metadata, stepkeep.Reader(tmp_path).open().read("box"):
        assert_same(found, VALUES)
    assert Totals.made == made


def test_a_dataclass_is_refilled_in_place_alone_or_in_a_dict(tmp_path):
    save(tmp_path, alone=Totals(1, [2]), inside={"totals": Totals(3, [torch.ones(2)])})
    alone, inside = Totals(), Totals()
    history = alone.history
    restore(tmp_path, alone=alone, inside={"totals": inside})
    assert (alone.seen, history, inside.seen, inside.history[0].tolist()) == (1, [2], 3, [1, 1])


def test_the_live_class_is_taken_before_another_of_its_name(tmp_path):
    old, new, _later = (dataclasses.make_dataclass("Count", ["n"]) for _ in range(3))
    save(tmp_path, box=Box(old(5)))
    restore(tmp_path, box=(box := Box(new(0))))
    assert box.state == new(5)


@pytest.mark.parametrize(
    ("live", "words"),
    [
        (dataclasses.make_dataclass("Count", ["n", "m"])(0, 0), "without its field 'm'"),
        (enum.Enum("Count", "n").n, "has no such class"),
    ],
)
def test_a_class_that_has_changed_is_refused(tmp_path, live, words):
    save(tmp_path, box=Box(dataclasses.make_dataclass("Count", ["n"])(5)))
    with pytest.raises(stepkeep.StateMismatchError, match=words):
        restore(tmp_path, box=Box(live))


@pytest.mark.parametrize("kind", ["record", "enum", "named_tuple", "stateful", "tensor_subclass"])
@pytest.mark.parametrize("name", ["subprocess:Popen", "this:Zen"])
def test_what_a_file_names_is_neither_imported_nor_made(kind, name):
    from stepkeep._codec.structures import Builder
    from stepkeep._codec.tree import decode

    forged = json.dumps({"$object": {"kind": kind, "type": name, "parts": {"args": "true"}}})
    with pytest.raises(stepkeep.StateMismatchError, match=name):
        decode(json.loads(forged), build=Builder({}))
    assert "this" not in __import__("sys").modules


class Registered:
    def __init__(self, weights, function):
        self.weights, self.function = weights, function


_pytree.register_pytree_node(
    Registered,
    lambda each: ([each.weights], each.function),
    lambda own, function: Registered(*own, function),
)


def test_a_registered_pytree_keeps_what_is_static_in_the_live_one(tmp_path):
    save(tmp_path, state={"node": Registered(torch.ones(2), len)})
    restore(tmp_path, state=(state := {"node": Registered(torch.zeros(3), sum)}))
    assert (state["node"].weights.tolist(), state["node"].function) == ([1, 1], sum)


@pytest.mark.parametrize("is_live", [False, True])
def test_generators_inside_a_state(tmp_path, is_live):
    def make(seed):
        own = torch.Generator().manual_seed(seed)
        return [random.Random(seed), np.random.default_rng(seed), np.random.RandomState(seed), own]

    def draw(generators):
        return [each.random() for each in generators[:3]], torch.rand((), generator=generators[3])

    save(tmp_path, box=Box(make(1)))
    restore(tmp_path, box=(box := Box(live := make(2) if is_live else None)))
    assert draw(live or box.state) == draw(make(1))


def test_an_object_that_no_resume_would_find_is_refused_at_its_first_save_with_advice_that_works(
    tmp_path,
):
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(log=(log := {}))
        log["best"] = best = nn.Linear(1, 1)
        with pytest.raises(stepkeep.UnsupportedError, match=r"\['best'\] is a Linear.*state_dict"):
            checkpoints.save(1)
        log["best"] = best.state_dict()
        checkpoints.save(1)
    restore(tmp_path, log=(log := {}))
    assert log["best"]["bias"].equal(best.bias)


def assert_resumes(folder, build, steps=8):
    """`build` gives the items, and what takes a step. It is cut at each step, and goes on."""

    def run(name, last):
        torch.manual_seed(0)
        items, take_step = build()
        with stepkeep.Checkpointer(folder / name) as checkpoints:
            checkpoints.track(**items)
            for step in range(checkpoints.on_train_begin().step + 1, last + 1):
                take_step(step)
                checkpoints.on_step_end(step)
        return {name: each.to_dense() for name, each in items["model"].state_dict().items()}

    assert_same([run("cut", last) for last in range(1, steps + 1)][-1], run("whole", steps))


def training(
    model, optimizer, scheduler=None, batch=lambda: torch.randn(3, 3), before=lambda step: None
):
    def take_step(step):
        before(step)
        optimizer.zero_grad()
        (model(batch()) - 1).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()

    return {"model": model, "optimizer": optimizer} | (
        {"scheduler": scheduler} if scheduler else {}
    ), take_step


class Graph(nn.Linear):
    def __init__(self, layout):
        super().__init__(3, 3)
        self.register_buffer("edges", torch.eye(3).to_sparse(layout=layout))

    def forward(self, x):
        self.edges = (self.edges.to_dense() * 0.9).to_sparse(layout=self.edges.layout)
        return super().forward(self.edges @ x)


class Bank(nn.Linear):
    def __init__(self, start):
        super().__init__(3, 3)
        self.register_buffer("bank", start)

    def forward(self, x):
        self.bank = x if self.bank is None else torch.cat([self.bank, x])
        return super().forward(x + self.bank.mean())


def with_adam(model):
    return training(model, torch.optim.Adam(model.parameters(), 0.05))


def sparse_momentum():
    model = nn.Embedding(20, 2, sparse=True)
    return training(
        model, torch.optim.SGD(model.parameters(), 0.1, 0.9), batch=lambda: torch.randint(20, [5])
    )


class HoldsAnother(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base = torch.optim.Adam(self.param_groups, 0.05)
        self.param_groups = self.base.param_groups

    def step(self):
        self.base.step()


def inner_optimizer():
    model = nn.Linear(3, 3)
    optimizer = HoldsAnother(model.parameters())
    return training(model, optimizer, lr_scheduler.ExponentialLR(optimizer, 0.9))


class WarmsUp(lr_scheduler.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * (self.last_epoch + 1) / 3 for rate in self.base_lrs]

    def step(self):
        self.then.step() if self.last_epoch >= 2 else super().step()


def inner_scheduler():
    model = nn.Linear(3, 3)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    return training(
        model, optimizer, WarmsUp(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 9))
    )


class Paired(torch.optim.Optimizer):
    """Its state is of a tensor subclass, as that of torchao's 8-bit Adam is."""

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            zeros = TwoTensor(torch.zeros_like(parameter), torch.ones_like(parameter))
            pair = self.state[parameter].setdefault("pair", zeros)
            pair.mul_(0.9).add_(parameter.grad)
            parameter -= 0.01 * (pair.a + pair.b)


def subclass_state():
    model = nn.Linear(3, 3)
    return training(model, Paired(model.parameters(), {}))


def added_groups():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    optimizer = torch.optim.Adam(model[2].parameters(), 0.05)

    def thaw(step):
        if step in (3, 5):
            model.zero_grad()
            optimizer.add_param_group({"params": model[step == 3].parameters(), "lr": step / 100})

    return training(model, optimizer, before=thaw)


TRAININGS = {
    "a COO buffer": lambda: with_adam(Graph(torch.sparse_coo)),
    "a CSR buffer": lambda: with_adam(Graph(torch.sparse_csr)),
    "a buffer that starts empty": lambda: with_adam(Bank(torch.empty(0, 3))),
    "a buffer that starts as None": lambda: with_adam(Bank(None)),
    "a buffer that grows": lambda: with_adam(Bank(torch.zeros(1, 3))),
    "sparse momentum": sparse_momentum,
    "an optimizer that holds another": inner_optimizer,
    "a scheduler that holds another": inner_scheduler,
    "state of a tensor subclass": subclass_state,
    "groups that are added on the way": added_groups,
}


@pytest.mark.parametrize("kind", TRAININGS)
def test_it_resumes_exactly_from_every_step(tmp_path, kind):
    with torch.serialization.safe_globals([TwoTensor]):
        assert_resumes(tmp_path, TRAININGS[kind])


def test_a_tensor_subclass_that_torch_does_not_trust_is_refused_at_its_first_save(tmp_path):
    with pytest.raises(stepkeep.UnsupportedError, match="TwoTensor.*add_safe_globals"):
        assert_resumes(tmp_path, subclass_state)


def test_a_buffer_of_another_shape_is_still_refused_if_the_run_did_not_resize_it(tmp_path):
    save(tmp_path, model=Bank(torch.zeros(1, 3)))
    with pytest.raises(stepkeep.StateMismatchError, match="bank"):
        restore(tmp_path, model=Bank(torch.zeros(2, 3)))


def test_load_weights_makes_a_buffer_that_starts_empty(tmp_path):
    (trained := Bank(torch.empty(0, 3)))(torch.ones(2, 3))
    save(tmp_path, model=copy.deepcopy(trained))
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=(model := Bank(torch.empty(0, 3))))
        checkpoints.load_weights("latest")
    assert model.bank.equal(trained.bank)
