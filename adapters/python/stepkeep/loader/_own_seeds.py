"""Keeps what a sampler or a stream draws as it goes apart from what training draws."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from ._position import Pass
from ._randomness import probe_globals, seeded, seeds_from, seeds_from_states

END = object()


def note_seeds(begun: Pass) -> None:
    """Records the pass's seeds. Call it just after the first batch, which may seed generators."""
    if begun.seeds is None:
        begun.seeds = seeds_from_states(begun.number)


def with_own_seeds(items: Iterator[Any], begun: Pass, seed: int, skipped: int = 0) -> Iterator[Any]:
    """Gives each of the items after a pass's first its own seeds. `seed` is for a pass without any."""
    for number in count(skipped):
        seeds = (
            [each + number for each in begun.seeds] if begun.seeds else seeds_from(seed + number)
        )
        with seeded(seeds):
            before = None if begun.draws_as_it_goes else probe_globals()
            item = next(items, END)
            if before and before != probe_globals():
                begun.draws_as_it_goes = True
        if item is END:
            return
        yield item
