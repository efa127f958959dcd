"""Plain values, arrays and generators come back as they were, or are refused."""

import argparse
import collections
import copy
import dataclasses
import enum
import itertools
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from round_trips import Box, assert_same, restore, save
from safetensors.numpy import load_file

import stepkeep

LEAVES = [
    *(None, True, 0, -(2**63), 2**64 - 1, 2**64, -(2**127), 1.0, -0.0, 5e-324, 0.1 + 0.2, 1e22),
    *(float("inf"), float("-inf"), float("nan"), 1 - 2j, range(1, 9, 2), Path("a/b")),
    *("", "a\0b", "é😀\x1b", "\udcff", "\ud83d\ude00", b"\0\xff", bytearray(b"a")),
    *(np.float32(0.1), np.float64("inf"), np.int8(-3), np.bool_(True)),
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3])),
    *({1, 2}, frozenset({3}), (), (1, 2**70, True), {"$float": "nan"}, {"$tensor": "a"}),
    collections.Counter([3, 3, 6]),
    collections.OrderedDict(b=1, a=2),
    collections.deque([1], maxlen=4),
    collections.defaultdict(list, a=[1]),
]
KEYS = ["a", "a.b", "b", "", "1", 1, 1.5, None, (1, "a"), "$dict", "\0", "\udcff", "__metadata__"]


def random_tree(chance, depth):
    kind = chance.choice(["leaf", "tensor", "array"] + ["list", "tuple", "dict"] * depth)
    if kind == "leaf":
        return chance.choice(LEAVES)
    if kind in ("tensor", "array"):
        array = np.full([chance.randrange(3) for _ in range(chance.randrange(3))], chance.random())
        return torch.from_numpy(array) if kind == "tensor" else array
    children = [random_tree(chance, depth - 1) for _ in range(chance.randrange(5))]
    if kind == "dict":
        return dict(zip(chance.sample(KEYS, len(children)), children, strict=True))
    return children if kind == "list" else tuple(children)


def test_every_kind_of_value_comes_back_with_its_type(tmp_path):
    save(tmp_path, box=Box(LEAVES))
    restore(tmp_path, box=(box := Box()))
    assert_same(box.state, LEAVES)


@pytest.mark.parametrize("in_dict", [False, True], ids=["object", "dict"])
def test_any_tree_comes_back_over_any_other(tmp_path, in_dict):
    def boxes(seed):
        trees = [copy.deepcopy(random_tree(random.Random(seed + n), 3)) for n in range(200)]
        return {f"box{n}": {0: tree} if in_dict else Box(tree) for n, tree in enumerate(trees)}

    save(tmp_path, **boxes(0))
    for seed in (0, 1000):
        restore(tmp_path, **(live := boxes(seed)))
        for name, expected in boxes(0).items():
            assert_same(*(each[0] if in_dict else each.state for each in (live[name], expected)))


def test_metadata_and_progress_come_back_as_they_were(tmp_path):
    with stepkeep.Checkpointer(tmp_path, metadata={1: (2, 2**100)}) as checkpoints:
        checkpoints.track(box=Box())
        checkpoints.set_progress(LEAVES)
        checkpoints.save(1)
        with pytest.raises(stepkeep.UnsupportedError, match="progress holds the array 'loss'"):
            checkpoints.set_progress({"loss": torch.ones(())})
    start = restore(tmp_path, box=Box())
    assert_same((start.metadata, start.progress), ({1: (2, 2**100)}, LEAVES))


def holds_itself():
    loop = []
    loop += [loop, loop]
    return loop


@pytest.mark.parametrize(
    "value, cause",
    [
        (object(), r"state\['a'\]\[1\] is a builtins.object"),
        (len, r"state\['a'\]\[1\] is a builtins.builtin_function"),
        (torch.__version__, r"TorchVersion.*str\(\)"),
        (collections.defaultdict(lambda: 3), "defaultdict"),
        (np.ndarray, "is a builtins.type"),
        (holds_itself(), "nested deeper than 128"),
        (np.array([None]), "'a.1' has the dtype object"),
        (np.zeros(1, complex), "'a.1' has the dtype complex128"),
        (np.zeros(1, ">f4"), "'a.1' is in the other byte order"),
        (np.zeros(3, "i1, f4")["f1"], "'a.1' has strides"),
        (np.ma.masked_equal([1, 2], 1), "'a.1' is masked"),
    ],
)
def test_what_cannot_be_stored_is_refused_at_start_up_with_its_path(tmp_path, value, cause):
    checkpoints = stepkeep.Checkpointer(tmp_path / "run")
    with pytest.raises(stepkeep.UnsupportedError, match=f"log.*{cause}"):
        checkpoints.track(log={"a": [0, value]})
    assert not (tmp_path / "run").exists()


def test_what_turns_up_later_fails_that_save_alone(tmp_path):
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(log=(log := {}))
        log["file"] = object()
        with pytest.raises(stepkeep.UnsupportedError, match=r"state\['file'\]"):
            checkpoints.save(1)
        log.clear()
        checkpoints.save(2)
        checkpoints.wait()
        assert [info.step for info in checkpoints.list()] == [2]


@pytest.mark.parametrize(
    "value, way_out",
    [
        *((value, "in a dict") for value in (3, "text", (1,), None, Box, print)),
        (Path("words.txt"), "track_files"),
    ],
)
def test_what_is_no_item_is_refused_with_the_way_out(tmp_path, value, way_out):
    with pytest.raises(stepkeep.InvalidUseError, match=f"cannot track 'count'.*{way_out}"):
        stepkeep.Checkpointer(tmp_path).track(count=value)


def test_the_programs_own_names_for_a_dicts_containers_see_the_restore(tmp_path):
    def containers(*values):
        counts = collections.defaultdict(list, a=list(values))
        return [list(values), set(values), collections.deque(values, 3), counts, counts["a"]]

    def tree(losses, seen, window, counts, _):
        return {"losses": losses, "deeper": {"pair": (seen, [window]), "counts": counts}}

    save(tmp_path, log=tree(*containers(1, 2)))
    restore(tmp_path, log=tree(*(own := containers(7, 8, 9))))
    assert_same(own, containers(1, 2))


def test_containers_that_start_out_as_one_do_not_overwrite_each_other(tmp_path):
    saved = {"log": {"best": {"rate": 1}, "rows": [[1], [2]]}, "config": {"rate": 2}}
    save(tmp_path, **saved)
    config = {"rate": 0}
    restore(tmp_path, **(live := {"log": {"best": config, "rows": [[0]] * 2}, "config": config}))
    assert live == saved


def test_a_dict_whose_keys_are_attributes_is_a_dict(tmp_path):
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    save(tmp_path, log=Attributes(seen=3))
    restore(tmp_path, log=(log := Attributes()))
    assert log.seen == 3


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_what_an_object_shows_at_its_start_is_not_written_to(tmp_path, wrap):
    save(tmp_path, sampler=Box({"order": wrap(np.array([2, 0, 1]))}))
    unshuffled = wrap(np.arange(3))
    restore(tmp_path, sampler=(sampler := Box({"order": unshuffled})))
    assert (sampler.state["order"].tolist(), unshuffled.tolist()) == ([2, 0, 1], [0, 1, 2])


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize("live_names", [[], ["head"], ["embed", "head"]], ids=len)
def test_one_array_at_two_places_comes_back_as_one(tmp_path, wrap, live_names):
    save(tmp_path, model=dict.fromkeys(["embed", "head"], wrap(np.ones(2))))
    restore(tmp_path, model=(live := dict.fromkeys(live_names, wrap(np.zeros(2)))))
    assert live["embed"] is live["head"] and live["head"].tolist() == [1, 1]


@pytest.mark.parametrize("order", [["best", "average"], ["average", "best"]], ids="-".join)
def test_a_dict_that_starts_out_with_an_objects_array_gets_one_of_its_own(tmp_path, order):
    save(tmp_path, average=Box(np.ones(2)), best={"w": np.full(2, 2.0)})
    average = Box(np.zeros(2))
    average.load_state_dict = lambda saved: np.copyto(average.state, saved)
    live = {"average": average, "best": {"w": average.state}}
    restore(tmp_path, **{name: live[name] for name in order})
    assert (average.state.tolist(), live["best"]["w"].tolist()) == ([1, 1], [2, 2])


def test_untied_parameters_both_stay_and_get_the_saved_tie(tmp_path):
    save(tmp_path, model=dict.fromkeys("ab", torch.ones(2, requires_grad=True)))
    own = [torch.zeros(2, requires_grad=True) for _ in "ab"]
    restore(tmp_path, model=(live := dict(zip("ab", own, strict=True))))
    assert live["a"] is own[0] and live["b"] is own[1]
    assert [each.tolist() for each in own] == [[1, 1]] * 2


def test_a_dict_and_its_arrays_are_restored_in_place(tmp_path):
    save(tmp_path, log={"sum": np.arange(3), "mean": torch.ones(2), "grown": np.ones(2)})
    log = {"sum": np.zeros(3, int), "mean": torch.zeros(2), "grown": np.ones(1), "stale": 1}
    total, mean = log["sum"], log["mean"]
    restore(tmp_path, log=log)
    assert log["sum"] is total and log["mean"] is mean
    assert_same(log, {"sum": np.arange(3), "mean": torch.ones(2), "grown": np.ones(2)})


def test_live_arrays_that_overlap_or_are_read_only_are_not_written_to(tmp_path):
    def saved():
        arrays = {name: np.arange(4.0) * (n + 1) for n, name in enumerate("abcde")}
        return arrays | {"f": torch.arange(4.0), "g": torch.ones(4)}

    save(tmp_path, log=saved())
    block, frozen = np.zeros(6), np.frombuffer(bytes(32))
    log = {"a": block[:4], "b": block[2:], "c": block[3::-1], "d": block[:4], "e": frozen}
    log |= {"f": torch.zeros(()).expand(4), "g": torch.zeros(4, requires_grad=True) * 2}
    restore(tmp_path, log=log)
    assert_same(log, saved())
    assert not frozen.any()


def test_a_parameter_in_a_dict_is_never_replaced(tmp_path):
    save(tmp_path, weights={"w": torch.ones(2)})
    with pytest.raises(stepkeep.StateMismatchError, match=r"w was saved as .*\[2\].*\[3\]"):
        restore(tmp_path, weights={"w": torch.zeros(3, requires_grad=True)})


def test_a_new_tensor_needs_gradients_if_the_saved_one_did(tmp_path):
    save(tmp_path, log={"w": torch.ones(2, requires_grad=True), "b": torch.ones(2)})
    restore(tmp_path, log=(log := {}))
    assert (log["w"].requires_grad, log["b"].requires_grad) == (True, False)


class Foreign:
    """An array of a library that the package has never heard of."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.mark.parametrize("wrap", [np.asarray, Foreign, torch.from_numpy])
@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "u8", "f2", "f4", "f8", "c8"])
def test_an_array_is_filled_in_place_through_its_strides(tmp_path, wrap, dtype):
    block = np.arange(24).reshape(4, 6).astype(dtype)
    path = save(tmp_path, table=wrap(block[1:, ::2].T))
    assert (load_file(path / "table.safetensors")["value"] == block[1:, ::2].T).all()
    live = np.zeros_like(block)
    restore(tmp_path, table=wrap(live[1:, ::2].T))
    assert (live[1:, ::2] == block[1:, ::2]).all() and not live[:, 1::2].any()


def test_a_read_only_array_is_saved_but_not_restored(tmp_path):
    save(tmp_path, table=np.frombuffer(bytes(8)))
    with pytest.raises(stepkeep.StateMismatchError, match="read-only"):
        restore(tmp_path, table=np.frombuffer(bytes(8)))


def test_generators_go_on_from_the_save_which_draws_nothing(tmp_path):
    def generators(seed):
        for seed_default in (random.seed, np.random.seed, torch.manual_seed):
            seed_default(seed)
        own = {"a": random.Random(seed), "b": np.random.RandomState(seed)}
        return own | {"c": np.random.default_rng(seed), "d": torch.Generator().manual_seed(seed)}

    def draw(own):
        normals = [each.standard_normal() for each in (np.random, own["b"], own["c"])]
        tensors = [torch.randn(3, generator=each) for each in (None, own["d"])]
        return [random.gauss(), own["a"].gauss(), normals, tensors]

    draw(own := generators(1))  # A normal draw leaves a second one in store.
    expected = draw(own)
    draw(own := generators(1))
    save(tmp_path, **own)
    assert_same(draw(own), expected)
    restore(tmp_path, **(own := generators(2)))
    assert_same(draw(own), expected)


def test_a_generator_of_another_kind_is_refused_before_anything_changes(tmp_path):
    save(tmp_path, log={"a": 1}, noise=np.random.Generator(np.random.Philox(1)))
    with pytest.raises(stepkeep.ContractMismatchError, match="Philox.*PCG64"):
        restore(tmp_path, log=(log := {}), noise=np.random.default_rng())
    assert not log


def test_a_generator_of_your_own_cannot_displace_the_default_ones(tmp_path):
    with pytest.raises(stepkeep.InvalidUseError, match="'rng'.*choose another"):
        stepkeep.Checkpointer(tmp_path).track(rng=np.random.default_rng())


def test_a_contract_compares_meanings_and_not_python_types(tmp_path):
    contract = {"shape": (np.int64(2), 3.0), "data": Path("a/b"), "splits": {"y", "x"}}
    with stepkeep.Checkpointer(tmp_path, contract=contract) as checkpoints:
        checkpoints.track(log={})
        path = checkpoints.save(1)
        checkpoints.wait()
        plain = {"data": "a/b", "shape": [2, 3], "splits": ["x", "y"]}
        assert json.loads((path / "manifest.json").read_text())["contract"] == plain
        checkpoints.pin_contract(plain)
        checkpoints.restore()
        checkpoints.pin_contract(plain | {"shape": [2, 4]})
        with pytest.raises(
            stepkeep.ContractMismatchError, match=r"shape\[1\] was 3.0 and is now 4"
        ):
            checkpoints.restore()


def test_a_config_object_is_a_contract_as_it_stands(tmp_path):
    config = argparse.Namespace(
        data=dataclasses.make_dataclass("Data", ["labels"])({0: "cat", np.int64(1): "dog"}),
        torch=torch.__version__,
        split=enum.StrEnum("Split", {"FIRST": "train"}).FIRST,
    )
    with stepkeep.Checkpointer(tmp_path, contract=config) as checkpoints:
        checkpoints.track(log={})
        checkpoints.save(1)
        typed = {"split": "train", "torch": str(torch.__version__)}
        checkpoints.pin_contract(typed | {"data": {"labels": {1: "dog", 0: "cat"}}})
        checkpoints.restore()
        checkpoints.pin_contract(typed | {"data": {"labels": {0: "dog", 1: "cat"}}})
        with pytest.raises(stepkeep.ContractMismatchError, match="labels"):
            checkpoints.restore()


@pytest.mark.parametrize(
    "value, cause",
    [
        (torch.utils.data.DataLoader(range(3), shuffle=True), "DataLoader"),
        (itertools.count(), "more than 1,000,000"),
        (range(10**15), "more than 1,000,000"),
    ],
)
def test_a_contract_does_not_run_through_data(tmp_path, value, cause):
    with pytest.raises(stepkeep.UnsupportedError, match=cause):
        stepkeep.Checkpointer(tmp_path, contract={"data": value})


NAN = float("nan")
ROWS = {
    "floats": [NAN, -0.0, float("inf"), 5e-324] * 300,
    "ints": tuple(range(-(2**63), -(2**63) + 1200)),
    "bools": collections.deque([True, False] * 600, maxlen=2000),
    "mixed": [0, 0.0, False, None, 2**64 - 1, -1] * 200,
    "set": set(range(0, 12_000, 10)),
    "frozenset": frozenset(each / 7 for each in range(1200)),
    "pairs": [(step, step / 7) for step in range(1200)],
    "by step": {step: NAN for step in range(1200)},
}
NO_ROWS = {
    "big": [*range(1200), 2**64],
    "subclass": [*range(1200), np.float64(1)],
    "ragged": [(1, 2)] * 1200 + [(1,)],
    "lists": [(1, 2)] * 1200 + [[1, 2]],
}


@pytest.mark.parametrize("holder", ["dict", "attributes", "beside a tensor", "model"])
def test_long_rows_of_numbers_come_back_and_are_no_weights(tmp_path, holder):
    def items(rows):
        model = torch.nn.Linear(1, 1)
        if holder == "attributes":
            return {"model": model}, vars(model)
        rows |= {"weight": torch.ones(1)} if holder != "dict" else {}
        return ({"model": rows} if holder == "model" else {"model": model, "rows": rows}), rows

    tracked, rows = items({})
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(**tracked)
        checkpoints.on_train_begin()
        rows |= copy.deepcopy(ROWS | NO_ROWS)
        path = checkpoints.save(1)
        checkpoints.wait()
        assert checkpoints.list()[-1].unhealthy is None
    stored = {name for file in path.glob("*.safetensors") for name in load_file(file)}
    in_tensors = {key for key in ROWS | NO_ROWS if stored & {key, f"model.{key}"}}
    assert in_tensors == (ROWS.keys() if holder in ("dict", "attributes") else set())
    assert load_file(path / "model.safetensors").keys() <= {"weight", "bias"}

    tracked, rows = items({})
    restore(tmp_path, **tracked)
    assert_same({key: rows[key] for key in ROWS | NO_ROWS}, ROWS | NO_ROWS)
    if holder != "attributes":
        with stepkeep.Reader(tmp_path).open("latest") as checkpoint:
            assert_same(checkpoint.read("model" if holder == "model" else "rows"), rows)


def test_short_numbers_beside_a_tensor_stay_digits_and_a_row_is_no_tensor_to_read(tmp_path):
    rewards = [0.0, 1.0] * 600
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(buffer={"seen": np.zeros(2), "rewards": rewards}, log={"all": rewards})
        path = checkpoints.save(1)
    assert json.loads((path / "buffer.json").read_text())["rewards"] == rewards
    with stepkeep.Reader(tmp_path).open() as checkpoint:
        with pytest.raises(stepkeep.NotFoundError, match="without `names`"):
            checkpoint.read("log", names=["all"])
        assert checkpoint.read("log") == {"all": rewards}


def test_a_dict_like_an_optimizers_resumes_one_with_many_parameters(tmp_path):
    model = torch.nn.ParameterList(torch.ones(1) for _ in range(1024))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer.state_dict())
        checkpoints.save(1)
    optimizer.param_groups[0]["lr"] = 0.1
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        assert checkpoints.restore().step == 1


def test_each_save_of_many_tensors_has_all_that_changed_since_the_last(tmp_path):
    many = {f"t{n}": torch.full((2, 2), float(n)) for n in range(20)}
    state = {"step": 0, "many": many, 3: [torch.ones(1), {"a": 1}], "last": ()}
    changes = [
        lambda: None,
        lambda: state.update(step="one", last=[NAN] * 1200),
        lambda: many["t0"].add_(1),
        lambda: many.update(t1=torch.rand(2, 2).t()),
        lambda: many.update(t2=torch.ones(3, 0), t3=torch.ones(2, 2, dtype=torch.int8)),
        lambda: many.update(t4=many["t5"]),
        lambda: many.update(t4=many["t6"]),
        lambda: many["t7"].requires_grad_(),
        lambda: many.update(t8=torch.tensor([1j]).conj(), t9=torch.tensor([1j]).conj().imag),
        lambda: many.update(t10=many["t10"].to_sparse()),
        lambda: many.update(t0=many.pop("t0")),
        lambda: many.update(other=many.pop("t0")),
        lambda: state.update(many=collections.OrderedDict(many)),
        lambda: state["many"].move_to_end("t1"),
        lambda: state.update({3: tuple(state[3])}),
        lambda: state.update({"last": np.arange(3), "many.t11": np.ones(2)}),
        lambda: state.update({3.0: state.pop(3)}),
    ]

    def flags(tree):
        tensors = list(tree["many"].values())
        firsts = [[each is other for other in tensors].index(True) for each in tensors]
        return repr([*tree, *tree["many"]]), firsts, [each.requires_grad for each in tensors]

    with stepkeep.Checkpointer(tmp_path, mode="sync", keep_last=1) as checkpoints:
        checkpoints.track(box=Box(state))
        for step, change in enumerate(changes, 1):
            change()
            path = checkpoints.save(step)
            with stepkeep.Checkpointer(tmp_path / "other") as other:
                other.track(box=(box := Box()))
                other.restore(path)
            assert_same(box.state, state)
            assert flags(box.state) == flags(state)
        state["many"]["t1"] = torch.empty(2, 2, dtype=torch.uint4)
        with pytest.raises(stepkeep.UnsupportedError, match="many.t1.*uint4"):
            checkpoints.save(99)
