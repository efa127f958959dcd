"""`load_weights` gives what `load_state_dict` would, for files that a module's hooks convert."""

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import stepkeep


class Split(nn.Module):
    """It was once one layer."""

    def __init__(self):
        super().__init__()
        self.query, self.key = nn.Linear(4, 2, bias=False), nn.Linear(4, 2, bias=False)

    def _load_from_state_dict(self, state, prefix, *rest):
        if (fused := state.pop(f"{prefix}fused", None)) is not None:
            state[f"{prefix}query.weight"], state[f"{prefix}key.weight"] = fused.chunk(2)
        super()._load_from_state_dict(state, prefix, *rest)


def stretched():
    def stretch(_module, state, prefix, *_):
        state[f"{prefix}weight"] = state[f"{prefix}weight"].repeat(2, 1)[:4]

    table = nn.Embedding(4, 3)
    table.register_load_state_dict_pre_hook(stretch)
    return table


LAYERS = {
    "weight norm": (
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3, bias=False)),
        {"weight_g": (3, 1), "weight_v": (3, 4)},
    ),
    "a fused layer": (Split, {"fused": (4, 4)}),
    "a shorter table": (stretched, {"weight": (2, 3)}),
    "batch norm without its count": (
        lambda: nn.BatchNorm1d(2, affine=False),
        {"running_mean": (2,), "running_var": (2,)},
    ),
}


def prepare(tmp_path, kind, **more):
    make, shapes = LAYERS[kind]
    shapes = {f"0.{name}": shape for name, shape in shapes.items()} | {"1.weight": (1, 1)} | more
    saved = {name: torch.rand(shape) for name, shape in shapes.items()}
    save_file(saved, tmp_path / "old.safetensors")
    return nn.Sequential(make(), nn.Linear(1, 1, bias=False)), saved


def load(tmp_path, model, **options):
    with stepkeep.Checkpointer(tmp_path / "run") as checkpoints:
        checkpoints.track(model=model)
        return checkpoints.load_weights(tmp_path / "old.safetensors", **options)


@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_result_is_that_of_load_state_dict(tmp_path, kind, strict, wrap):
    expected, _ = prepare(tmp_path, kind)
    model, saved = prepare(tmp_path, kind)
    expected.load_state_dict(saved)
    report = load(tmp_path, wrap(model), strict=strict)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert (report.missing, report.unused) == ([], [])


def test_a_refusal_changes_nothing_and_names_only_what_no_hook_takes(tmp_path):
    model, saved = prepare(tmp_path, "a fused layer", stray=(1,))
    before = {name: each.clone() for name, each in model.state_dict().items()}
    with pytest.raises(
        stepkeep.StateMismatchError, match="saved but not live: stray\\."
    ) as refusal:
        load(tmp_path, model)
    assert "fused" not in str(refusal.value) and "query" not in str(refusal.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    report = load(tmp_path, model, exclude=["stray", "1.*"])
    assert (report.missing, sorted(report.unused)) == (["1.weight"], ["1.weight", "stray"])
    assert torch.equal(model[0].key.weight, saved["0.fused"][2:])
    assert torch.equal(model[1].weight, before["1.weight"])


class Assigning(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.weight.data = state[f"{prefix}weight"].clone()
        self.bias.data.zero_()
        super()._load_from_state_dict(state, prefix, *rest)


class Quiet(nn.Linear):
    def load_state_dict(self, state, strict=True):
        super().load_state_dict(state, strict)


@pytest.mark.parametrize("kind", [Assigning, Quiet])
def test_whatever_the_hooks_do_a_stray_tensor_is_refused_and_nothing_changes(tmp_path, kind):
    model = kind(2, 2)
    before = {name: each.clone() for name, each in model.state_dict().items()}
    save_file(nn.Linear(2, 2).state_dict() | {"stray": torch.ones(1)}, tmp_path / "old.safetensors")
    with pytest.raises(stepkeep.StateMismatchError, match="stray"):
        load(tmp_path, model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
