"""What is saved of a pass over one loader. Fields that a checkpoint lacks take their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ._fingerprint import Outline
from ._randomness import Seeds, States

WorkerStates = Mapping[int, States]
"""Each worker's generators, after the last batch that came from it."""


@dataclass
class Pass:
    """What it takes to start a pass again, and to see that it is the same."""

    number: int
    start: States | None = None
    """The generators before the loader was iterated. None means: as they are when it starts."""
    first: States | None = None
    """The generators before the order was drawn, or before a stream's first batch."""
    had_workers: bool = False
    workers_at_start: WorkerStates = field(default_factory=dict)
    first_indices: int | None = None
    first_batch: int | None = None
    seeds: Seeds | None = None
    """The second batch's seeds, once it is due. Empty in early checkpoints, which derive them."""
    draws_as_it_goes: bool = True
    """Whether the sampler or stream may have drawn from the global generators after its start."""
    order: dict[str, Any] | None = None
    """What gives the order of all ranks together, from `Sharding.describe_order`."""
    offset: int | None = None
    """If the pass was divided anew: how much of that order had been used by then."""
    is_exhausted: bool = False
    listed: dict[str, Any] | None = None
    """The whole order, if the sampler cannot repeat it."""
    readers: int | None = None
    """The count of workers that began the pass, if the loader has another by now."""


@dataclass
class Progress:
    """How far a pass has come. It is replaced, and never changed: a frozen one is slow to make."""

    consumed: int = 0
    last_indices: int | None = None
    """The checksum of the last batch's indices."""
    workers: WorkerStates = field(default_factory=dict)
    state: Any = None
    """The `state_dict` of a loader that keeps its own."""


@dataclass
class Position:
    """A resume skips to `progress`, and loads one batch again for each of `marks`."""

    begun: Pass
    progress: Progress = field(default_factory=Progress)
    marks: list[States | None] = field(default_factory=list)
    """The generators before each of those batches, if the main process may draw for them."""
    ahead: int = 0
    """How many of them training has not had."""
    last_batch: int | None = None
    """The fingerprint of the last batch that was fetched."""
    last_outline: Outline | None = None
    lacks_worker_states: bool = False
    """Whether the loader has workers of which the checkpoint records nothing. It is not saved."""

    @property
    def is_only_a_count(self) -> bool:
        """Whether batches were used that have no fingerprint, as 0.1's ResumableLoader saved it."""
        has_fingerprint = self.begun.first_batch is not None or self.last_batch is not None
        return self.begun.start is not None and self.progress.consumed > 0 and not has_fingerprint

    @property
    def fetched(self) -> int:
        return self.progress.consumed + len(self.marks)

    @property
    def used(self) -> int:
        return self.fetched - self.ahead

    def to_dict(self) -> dict[str, Any]:
        own = {"marks": self.marks, "ahead": self.ahead, "last_batch": self.last_batch}
        own["last_outline"] = self.last_outline
        return vars(self.begun) | vars(self.progress) | own

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any], passes: int) -> Self:
        values = {"number": passes - 1, "had_workers": passes > 1, "seeds": (), **saved}

        def of(kind: Any) -> dict[str, Any]:
            return {each.name: values[each.name] for each in fields(kind) if each.name in values}

        return cls(Pass(**of(Pass)), Progress(**of(Progress)), **of(cls))
