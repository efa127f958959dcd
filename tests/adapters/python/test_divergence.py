"""What counts as NaN in a model, and what a run does about it by default."""

import numpy as np
import pytest
import torch

import stepkeep


def train(run, model, last, diverge=lambda: None, **settings):
    with stepkeep.Checkpointer(run, every_steps=2, keep_last=1, **settings) as checkpoints:
        checkpoints.track(model=model)
        start = checkpoints.on_train_begin().step
        for step in range(start + 1, last + 1):
            if step == 3:
                diverge()
            checkpoints.on_step_end(step)
            checkpoints.wait()
    return start


def health(run):
    return {each.step: not each.unhealthy for each in stepkeep.Reader(run).list()}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_model_of_plain_arrays_is_weights(tmp_path, value):
    model = {"layers": [{"w": np.zeros(4, "float32")}]}
    with pytest.raises(stepkeep.UnhealthyError, match="diverged by step 4"):
        train(tmp_path, model, 20, lambda: model["layers"][0]["w"].put(1, value))
    assert health(tmp_path) == {2: True, 4: False}
    assert train(tmp_path, model, 2) == 2


class Odd(torch.nn.Module):
    def __init__(self):
        super().__init__()
        bits = torch.randint(256, (64, 256), dtype=torch.uint8, generator=torch.manual_seed(0))
        self.packed = torch.nn.Parameter(bits.view(torch.bfloat16), requires_grad=False)
        self.transitions = torch.nn.Parameter(torch.full((4, 4), -torch.inf).triu(1))
        self.register_buffer("not_yet_seen", torch.full((2,), torch.nan))
        assert self.packed.isnan().any()


def test_what_was_never_finite_is_healthy_also_after_a_resume(tmp_path):
    model = Odd()
    train(tmp_path, model, 4, lambda: model.transitions.data.add_(1))
    empty = Odd()
    empty.packed.zero_()
    assert train(tmp_path, empty, 6) == 4
    assert health(tmp_path) == {6: True}


@pytest.mark.parametrize(
    ("name", "value"),
    [("transitions", torch.inf), ("transitions", torch.nan), ("packed", torch.nan)],
)
def test_such_tensors_can_still_diverge(tmp_path, name, value):
    model = Odd()
    with pytest.raises(stepkeep.UnhealthyError, match=name):
        train(tmp_path, model, 4, lambda: getattr(model, name).data[-1].fill_(value))


@pytest.mark.parametrize(
    "model", [{"w": np.full(4, np.nan)}, {"w": torch.tensor([1, torch.nan], requires_grad=True)}]
)
def test_a_model_that_has_diverged_before_it_is_tracked_is_no_baseline(tmp_path, model):
    with pytest.raises(stepkeep.UnhealthyError), stepkeep.Checkpointer(tmp_path) as checkpoints:
        checkpoints.track(model=model)
        checkpoints.save(1)
