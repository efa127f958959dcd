"""A resume of very many small parameters with Adam, beside torch's own load."""

import gc

import torch
from machine import timed
from torch import nn

import stepkeep


def fresh(count):
    """One list, on which torch does best. On many modules its load is quadratic, and ours is not."""
    model = nn.ParameterList(torch.rand(4) for _ in range(count))
    return model, torch.optim.Adam(model.parameters())


def values(model, optimizer):
    return torch.cat(
        [
            tensor.detach().view(-1)
            for each in model
            for tensor in (each, *(field for _, field in sorted(optimizer.state[each].items())))
        ]
    )


def save(folder, count):
    """Returns the saved values."""
    model, optimizer = fresh(count)
    for parameter in model:
        parameter.grad = torch.rand_like(parameter)
    optimizer.step()
    with stepkeep.Checkpointer(folder / "run", quiet=True) as checkpoints:
        checkpoints.track(model=model, optimizer=optimizer)
        checkpoints.save(1)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    torch.save(state, folder / "state.pt")
    return values(model, optimizer)


def measure_resume(folder, count):
    """The seconds that each way takes to fill a fresh model and optimizer."""
    opened = []

    def resume(model, optimizer):
        opened.append(checkpoints := stepkeep.Checkpointer(folder / "run", quiet=True))
        checkpoints.track(model=model, optimizer=optimizer)
        checkpoints.on_train_begin()

    def torch_load(model, optimizer):
        state = torch.load(folder / "state.pt", weights_only=True)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    expected, seconds = save(folder, count), {}
    for name, load in {"resume": resume, "torch load": torch_load}.items():
        live = fresh(count)
        gc.collect()
        seconds[name] = timed(load, *live)
        while opened:
            opened.pop().close()
        assert torch.equal(values(*live), expected), f"{name} restored other values"
    return seconds
