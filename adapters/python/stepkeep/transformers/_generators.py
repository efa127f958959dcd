"""The global generators that data loading draws from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

States = tuple[Any, Any, torch.Tensor]


def get_states() -> States:
    return random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()


def set_states(states: States) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextmanager
def preserved() -> Iterator[None]:
    states = get_states()
    try:
        yield
    finally:
        set_states(states)
