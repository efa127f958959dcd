"""Saving and restoring in one line each."""

import copy

import torch

import stepkeep


def save(folder, step=1, **items):
    with stepkeep.Checkpointer(folder) as checkpoints:
        checkpoints.track(**items)
        return checkpoints.save(step)


def restore(folder, **items):
    with stepkeep.Checkpointer(folder) as checkpoints:
        checkpoints.track(**items)
        return checkpoints.restore()


def snapshot(stateful):
    return copy.deepcopy(stateful.state_dict())


def assert_same(found, expected):
    """The same types all the way down, and the same bits."""
    assert type(found) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_same(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert repr(found) == repr(expected) or (
            isinstance(found, set | frozenset) and found == expected
        )


class Box:
    """An object with any state."""

    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state
