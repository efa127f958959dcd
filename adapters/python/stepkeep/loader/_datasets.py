"""Streams with a state of their own, such as those of the package `datasets`."""

from collections.abc import Iterator
from typing import Any

import torch

from .._codec.arrays import is_instance
from .._items.state import RankChange
from ._patching import override, plain_class
from ._place import has_keys, warn


def is_datasets_stream(dataset: object) -> bool:
    return is_instance(dataset, "datasets", "IterableDataset")


def forget_saved_state(stream: Any) -> None:
    """`datasets` would start every later pass from the loaded state, unless the epoch changes."""
    stream.load_state_dict(None)


def warn_of_shuffle_buffer(dataset: Any) -> None:
    layers = [dataset._ex_iterable] if is_datasets_stream(dataset) else []
    while layers:
        layer = layers.pop()
        if type(layer).__name__ == "BufferShuffledExamplesIterable":
            warn(
                "resumes from its stream's state, which lacks the shuffle buffer, so a resume "
                f"skips up to {layer.buffer_size} examples. A plain DataLoader, tracked in its "
                "place, is exact, and reads the epoch's used examples again"
            )
            return
        layers += [*getattr(layer, "ex_iterables", ())]
        layers += [layer.ex_iterable] if hasattr(layer, "ex_iterable") else []


class TrackedStream:
    """A stream that is tracked without its DataLoader. That draws a seed just before it iterates
    the stream, which in a resumed pass is one draw too many."""

    def __init__(self, stream: Any) -> None:
        self.handed_out = 0
        self._stream = stream
        self._phase = "ended"  # Or "open", or "exhausted" until the epoch's end is reported.
        self._generator_at_save: torch.Tensor | None = None
        self._has_loaded = False
        override(stream, __iter__=self._iterate)
        warn_of_shuffle_buffer(stream)

    def state_dict(self) -> dict[str, Any]:
        state = self._stream.state_dict()
        return {"stream": state, "phase": self._phase, "torch": torch.get_rng_state()}

    def check_state(self, state: Any) -> None:
        """Any other state is taken for one that the stream itself gave."""

    def load_state_dict(self, state: Any, change: RankChange | None = None) -> list[str]:
        if not has_keys(state, "stream", "phase", "torch"):
            state = {"stream": state, "phase": "open", "torch": torch.empty(0)}
        if change:
            loss = "has a stream with a state for each rank, which starts its epoch afresh"
            return [loss + ", and so repeats what was used"] if state["phase"] != "ended" else []
        self._stream.load_state_dict(state["stream"])
        self._phase, self._generator_at_save = state["phase"], state["torch"]
        self._has_loaded = True
        return []

    def note_epoch_end(self) -> None:
        if self._phase == "exhausted":
            self._phase = "ended"

    def _iterate(self) -> Iterator[Any]:
        at_save, self._generator_at_save = self._generator_at_save, None
        if self._has_loaded and (at_save is None or self._phase == "ended"):
            self._has_loaded, at_save = False, None
            if is_datasets_stream(self._stream):
                forget_saved_state(self._stream)
        if self._phase == "open":
            _undo_one_draw(at_save)
        self._phase = "open"
        return self._counted(plain_class(self._stream).__iter__(self._stream), at_save)

    def _counted(self, examples: Iterator[Any], at_save: torch.Tensor | None) -> Iterator[Any]:
        before = self.handed_out
        for example in examples:
            self.handed_out += 1
            yield example
        self._phase = "exhausted"
        if self.handed_out == before:  # The save was at the last batch.
            _undo_one_draw(at_save)


def _undo_one_draw(earlier: torch.Tensor | None) -> None:
    if earlier is None or not earlier.numel():
        return
    generator = torch.Generator().set_state(earlier)
    torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    if generator.get_state().equal(torch.get_rng_state()):
        torch.set_rng_state(earlier)
