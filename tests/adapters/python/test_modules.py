"""Modules, their tensors and their wrappers."""

import copy
import functools
import json

import pytest
import torch
from round_trips import assert_same, restore, save, snapshot
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import stepkeep
from stepkeep._binding.views import DTYPES


def bag(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def network():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def layouts(factor):
    def block():
        return torch.arange(120.0).view(2, 3, 4, 5) * factor

    return {
        "scalar": block().sum(),
        "empty": block()[:, :0],
        "transposed": block().transpose(0, 3),
        "channels_last": block().contiguous(memory_format=torch.channels_last),
        "window": block()[1, 1:],
        "stepped": block()[..., 1::2],
        "expanded": block()[0, 0, 1].expand(3, 5),
        "conjugate": torch.complex(block(), 2 * block()).transpose(1, 2).conj(),
        "negated": torch.complex(block(), 2 * block()).conj().imag,
        "conjugate_expanded": torch.complex(block(), block())[0, 0, 1].expand(3, 5).conj(),
    }


def test_every_layout_is_read_by_stock_safetensors_and_restored_in_place(tmp_path):
    stored = load_file(save(tmp_path, model=bag(**layouts(1))) / "model.safetensors")
    live = layouts(0)
    restore(tmp_path, model=bag(**live))
    assert_same(stored, layouts(1))
    assert_same(live, layouts(1))


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_keeps_its_bits(tmp_path, name):
    dtype = getattr(torch, name)
    data = (torch.arange(48) % 2).to(torch.uint8)
    stored = load_file(save(tmp_path, model=bag(a=data.view(dtype))) / "model.safetensors")["a"]
    restore(tmp_path, model=(live := bag(a=torch.zeros_like(data).view(dtype))))
    assert stored.dtype == dtype
    assert torch.equal(stored.view(torch.uint8), data) and torch.equal(
        live.a.view(torch.uint8), data
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: bag(a=torch.nested.nested_tensor([torch.ones(1)])), "'a' is nested"),
        (lambda: bag(a=torch.ones(1, dtype=torch.complex128)), "'a' has the dtype"),
        (lambda: bag(a=torch.quantize_per_tensor(torch.ones(1), 1, 0, torch.qint8)), "int_repr"),
        (lambda: nn.Linear(1, 1, device="meta"), "'weight' is on the meta device"),
        (lambda: nn.LazyLinear(1), "'weight' is not initialised"),
        (lambda: bag(a=torch.masked.masked_tensor(torch.ones(1), torch.ones(1) > 0)), "Masked"),
    ],
)
def test_a_module_that_cannot_be_stored_is_refused_when_it_is_tracked(tmp_path, make, cause):
    with pytest.raises(stepkeep.UnsupportedError, match=cause):
        stepkeep.Checkpointer(tmp_path).track(model=make())


def test_another_shape_is_refused_and_nothing_changes(tmp_path):
    save(tmp_path, log={"a": 1}, model=nn.Sequential(nn.Linear(2, 2), nn.Linear(64, 1, False)))
    model, log = nn.Sequential(nn.Linear(2, 2), nn.Linear(64, 32, False)), {}
    before = snapshot(model)
    with pytest.raises(stepkeep.StateMismatchError, match=r"1.weight .*\[1, ?64\].*\[32, ?64\]"):
        restore(tmp_path, log=log, model=model)
    assert_same(model.state_dict(), before)
    assert not log


def test_batch_norm_comes_back_with_its_counter(tmp_path):
    (saved := network())(torch.randn(8, 4))
    save(tmp_path, model=saved)
    restore(tmp_path, model=(live := network()))
    assert_same(live.state_dict(), saved.state_dict())
    assert live[1].num_batches_tracked == 1


def test_a_tie_is_stored_once_and_an_untied_target_gets_both(tmp_path):
    def model(tied):
        result = nn.ModuleDict({"embed": nn.Embedding(5, 3), "head": nn.Linear(3, 5, False)})
        if tied:
            result.head.weight = result.embed.weight
        return result

    path = save(tmp_path, model=(saved := model(tied=True)))
    assert list(load_file(path / "model.safetensors")) == ["embed.weight"]
    for tied in (True, False):
        restore(tmp_path, model=(live := model(tied)))
        assert_same(live.state_dict(), saved.state_dict())
        assert (live.head.weight is live.embed.weight) == tied


@pytest.mark.parametrize("keep_vars", [False, True])
@pytest.mark.parametrize("order", [["best", "model"], ["model", "best"]], ids="-".join)
def test_best_weights_that_start_out_as_the_models_do_not_overwrite_it(tmp_path, order, keep_vars):
    saved, model = {"model": network(), "best": dict(network().state_dict())}, network()
    save(tmp_path, **saved)
    live = {"model": model, "best": dict(model.state_dict(keep_vars=keep_vars))}
    restore(tmp_path, **{name: live[name] for name in order})
    assert_same(model.state_dict(), saved["model"].state_dict())
    assert_same(live["best"], saved["best"])


def test_thousands_of_views_that_overlap_now_each_get_their_own_values(tmp_path):
    saved = {str(number): torch.rand(2) for number in range(9000)}
    save(tmp_path, views=saved)
    memory = torch.zeros(18_000)
    starts = [*range(4, 18_000, 4), *range(3, 18_000, 4), 0]
    live = {name: memory[start:][:2] for name, start in zip(saved, starts, strict=True)}
    restore(tmp_path, views=live)
    assert torch.equal(torch.cat([*live.values()]), torch.cat([*saved.values()]))


def test_a_dict_that_held_the_models_parameter_still_does(tmp_path):
    model = network()
    save(tmp_path, model=model, watched=(watched := {"first": model[0].weight}))
    restore(tmp_path, model=model, watched=watched)
    assert watched["first"] is model[0].weight


def test_wrappers_at_any_depth_leave_no_mark_on_names(tmp_path):
    def optimizer_names(path):
        return json.loads((path / "optimizer.json").read_text())["param_groups"][0]["params"]

    def plain():
        return nn.ModuleDict({"module": network(), "other": nn.Linear(1, 1)})

    def wrapped():
        model = plain()
        model.module[0] = torch.compile(nn.DataParallel(model.module[0]), backend="eager")
        model["other"] = checkpoint_wrapper(torch.compile(model.other, backend="eager"))
        return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")

    def items(model):
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        first, second = wrapped(), wrapped()
    finally:
        torch.distributed.destroy_process_group()
    path = save(tmp_path, **items(first))
    assert load_file(path / "model.safetensors").keys() == plain().state_dict().keys()
    assert optimizer_names(path) == [name for name, _ in plain().named_parameters()]
    for live in (plain(), second):
        restore(tmp_path, **items(live))
        assert_same(list(live.parameters()), list(first.parameters()))


def test_a_foreign_file_with_a_wrappers_prefix_gets_the_mapping_suggested(tmp_path):
    saved, live = network(), network()
    save_file(nn.DataParallel(saved).state_dict(), file := tmp_path / "old.safetensors")
    with stepkeep.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.track(model=live)
        with pytest.raises(stepkeep.StateMismatchError, match="rename the prefix 'module.'"):
            checkpoints.load_weights(file)
        report = checkpoints.load_weights(file, rename={"module.": ""}, exclude=["2.w*"])
    assert report == stepkeep.LoadReport(missing=["2.weight"], unused=["2.weight"])
    assert torch.equal(live[0].weight, saved[0].weight)
    assert not torch.equal(live[2].weight, saved[2].weight)


def load_loosely(folder, saved, live, **options):
    weights = {name: tensor.clone() for name, tensor in saved.state_dict().items()}
    save_file(weights, file := folder / "old.safetensors")
    with stepkeep.Checkpointer(folder / "run") as checkpoints:
        checkpoints.track(model=live)
        report = checkpoints.load_weights(file, strict=False, **options)
        with pytest.raises(stepkeep.StateMismatchError):  # The next call is strict again.
            checkpoints.load_weights(file)
    return report


def with_head(name, outputs=2):
    return nn.ModuleDict({"body": network(), name: nn.Linear(2, outputs)})


def test_a_load_that_is_not_strict_does_what_torchs_does(tmp_path):
    saved, live = with_head("pooler"), with_head("head")
    expected = copy.deepcopy(live)
    torchs = expected.load_state_dict(saved.state_dict(), strict=False)
    missing, unexpected = report = load_loosely(tmp_path, saved, live)
    assert_same(live.state_dict(), expected.state_dict())
    assert missing == report.missing_keys == torchs.missing_keys
    assert sorted(unexpected) == sorted(report.unexpected_keys) == sorted(torchs.unexpected_keys)


def test_a_load_that_is_not_strict_refuses_another_shape_unless_it_is_excluded(tmp_path):
    saved, live = with_head("pooler", 3), with_head("head")
    before, rename = copy.deepcopy(live.state_dict()), {"pooler.": "head."}
    with pytest.raises(stepkeep.StateMismatchError, match="head.weight was saved as"):
        load_loosely(tmp_path, saved, live, rename=rename)
    assert_same(live.state_dict(), before)
    report = load_loosely(tmp_path, saved, live, rename=rename, exclude=["head.*"])
    assert report.missing == ["head.weight", "head.bias"]
    assert_same(live.body.state_dict(), saved.body.state_dict())


def test_a_load_that_is_not_strict_refuses_to_load_nothing(tmp_path):
    with pytest.raises(stepkeep.StateMismatchError, match="rename the prefix 'module.'"):
        load_loosely(tmp_path, nn.DataParallel(network()), network())


def test_a_weight_that_is_tied_to_a_loaded_one_is_not_missing(tmp_path):
    saved, live = with_head("embedding"), with_head("embedding")
    live["head"] = nn.Linear(2, 2)
    live.head.weight = live.embedding.weight
    assert load_loosely(tmp_path, saved, live).missing == ["head.bias"]
    assert torch.equal(live.head.weight, saved.embedding.weight)


class WithExtras(nn.Linear):
    def __init__(self, extra):
        super().__init__(2, 2)
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("extra", [{"seen": (1, torch.ones(3))}, torch.ones(3), None], ids=type)
def test_extra_state_comes_back_but_is_no_part_of_the_weights(tmp_path, extra):
    save(tmp_path, model=nn.Sequential(saved := WithExtras(extra)))
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=nn.Sequential(live := WithExtras(torch.zeros(1))))
        checkpoints.load_weights("latest")
        assert_same((live.weight, live.extra), (saved.weight, torch.zeros(1)))
        checkpoints.restore()
    assert_same(live.extra, extra)


def test_extra_state_that_starts_out_as_a_constant_is_not_written_to(tmp_path):
    save(tmp_path, model=WithExtras(torch.ones(3)))
    restore(tmp_path, model=(live := WithExtras(constant := torch.zeros(3))))
    assert_same((live.extra, constant), (torch.ones(3), torch.zeros(3)))


def test_a_modules_own_load_state_dict_needs_no_strict_argument(tmp_path):
    class Marking(nn.Linear):
        def load_state_dict(self, state):
            self.loaded = list(state)

    save(tmp_path, model=(saved := Marking(2, 2)))
    restore(tmp_path, model=(live := Marking(2, 2)))
    assert live.loaded == ["weight", "bias"] and torch.equal(live.weight, saved.weight)


def test_extra_state_on_one_side_only_is_refused(tmp_path):
    save(tmp_path / "with", model=WithExtras(1))
    save(tmp_path / "without", model=nn.Linear(2, 2))
    with pytest.raises(stepkeep.StateMismatchError, match="only the saved module has _extra_state"):
        restore(tmp_path / "with", model=nn.Linear(2, 2))
    with pytest.raises(stepkeep.StateMismatchError, match="only the live module has _extra_state"):
        restore(tmp_path / "without", model=WithExtras(1))


def test_hooks_that_rename_and_convert_work_both_ways(tmp_path):
    def hooked():
        def out(_module, state, *_):
            state["kernel"] = state.pop("weight").double() * 2

        def back(_module, state, *_):
            state["weight"] = state.pop("kernel").float() / 2

        model = nn.Linear(3, 3)
        model.register_state_dict_post_hook(out)
        model.register_load_state_dict_pre_hook(back)
        return model

    path = save(tmp_path, model=(saved := hooked()))
    restore(tmp_path, model=(live := hooked()))
    assert load_file(path / "model.safetensors").keys() == {"kernel", "bias"}
    assert torch.equal(live.weight, saved.weight)


@pytest.mark.filterwarnings("ignore")
def test_load_hooks_get_the_same_calls_as_from_torch(tmp_path):
    calls = []

    def before(module, entries, prefix, metadata, *rest):
        calls.append((module, type(entries), list(entries), prefix, metadata, repr(rest)))
        if module is model.first:
            entries["first.2.renamed"] = entries.pop("first.2.bias")

    model = nn.ModuleDict({"first": network(), "first_too": network(), "absent": None})
    model.shared = model.first[1]
    setattr(model, "first.dotted", nn.Linear(1, 1))
    for module in model.modules():
        module.register_load_state_dict_pre_hook(before)
        module.register_load_state_dict_post_hook(lambda *given: calls.append(repr(given)))
    model.load_state_dict(model.state_dict(), strict=False)
    expected, calls = calls, []
    save(tmp_path, model=model)
    restore(tmp_path, model=model)
    assert calls == expected


def test_an_error_that_a_load_hook_reports_is_raised(tmp_path):
    save(tmp_path, model=(model := network()))
    model[2].register_load_state_dict_pre_hook(lambda *given: given[-1].append("too old"))
    with pytest.raises(RuntimeError, match="for Sequential:\n\ttoo old"):
        restore(tmp_path, model=model)


def test_a_patch_of_torchs_load_state_dict_is_called(tmp_path, monkeypatch):
    loaded = []

    @functools.wraps(nn.Module.load_state_dict)
    def patched(module, *_, **__):
        loaded.append(module)

    monkeypatch.setattr(nn.Module, "load_state_dict", patched)
    save(tmp_path, model=(model := network()))
    restore(tmp_path, model=model)
    assert loaded == [model]


def test_a_scripted_module_takes_an_eager_checkpoint(tmp_path):
    save(tmp_path, model=(saved := network()))
    live = torch.jit.script(network())
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=live, optimizer=torch.optim.SGD(live.parameters()))
        checkpoints.restore(skip=["optimizer"])
    assert_same(live.state_dict(), saved.state_dict())


def test_a_model_that_was_made_in_inference_mode_is_restored(tmp_path):
    save(tmp_path, model=(saved := network()))
    with torch.inference_mode():
        live = network()
    restore(tmp_path, model=live)
    assert_same(live.state_dict(), saved.state_dict())


def test_frozen_parameters_can_be_left_out_but_buffers_stay(tmp_path):
    model = network()
    model[:2].requires_grad_(False)
    with stepkeep.Checkpointer(tmp_path, trainable_only=True) as checkpoints:
        checkpoints.track(model=model)
        path = checkpoints.save(1)
        checkpoints.restore()
    buffers = {name for name, _ in model.named_buffers()}
    assert load_file(path / "model.safetensors").keys() == buffers | {"2.weight", "2.bias"}


def test_infinity_is_unhealthy_in_a_parameter_and_fine_in_a_mask(tmp_path):
    model = nn.Linear(1, 1).requires_grad_(False)
    model.register_buffer("mask", torch.tensor(float("-inf")))
    with stepkeep.Checkpointer(tmp_path, on_nan="flag") as checkpoints:
        checkpoints.track(model=model, log={"best": torch.tensor(float("nan"))})
        checkpoints.save(1)
        model.bias.fill_(float("inf"))
        checkpoints.save(2)
        checkpoints.wait()
        masked, overflown = checkpoints.list()
    assert masked.unhealthy is None and "bias" in overflown.unhealthy


def test_an_export_holds_the_weights_alone(tmp_path):
    model = network()
    with stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model, optimizer=torch.optim.SGD(model.parameters()))
        path = checkpoints.export_weights(module="model.2", dtype="bf16")
    assert [file.name for file in path.glob("*.safetensors")] == ["model.safetensors"]
    assert_same(load_file(path / "model.safetensors"), dict(model[2].bfloat16().state_dict()))


def test_a_save_has_the_state_dict_however_that_came_to_differ(tmp_path, monkeypatch):
    class Own(nn.Linear):
        pass

    def add_one(_, destination, prefix, *__):
        destination[prefix + "added"] = torch.ones(1)

    model = nn.Sequential(Own(2, 2), nn.BatchNorm1d(2))
    changes = [
        lambda patch: None,
        lambda patch: patch.setattr(model[1], "_non_persistent_buffers_set", {"running_var"}),
        lambda patch: patch.setitem(model[1]._state_dict_hooks, -1, add_one),
        lambda patch: patch.setitem(
            model[0]._state_dict_pre_hooks, -1, lambda own, *_: own.bias.data.fill_(7)
        ),
        lambda patch: patch.setattr(Own, "_save_to_state_dict", add_one),
        lambda patch: patch.setitem(vars(model[0]), "state_dict", lambda **_: None),
    ]
    with stepkeep.Checkpointer(tmp_path, mode="sync") as checkpoints:
        checkpoints.track(model=model)
        for step, change in enumerate(changes, 1):
            with monkeypatch.context() as patch:
                change(patch)
                saved = load_file(checkpoints.save(step) / "model.safetensors")
                assert_same(saved, dict(model.state_dict()))
