"""The memory and the containers that a restore is going to fill.

Arrays that share memory now need not have done so when they were saved: a dict of the best weights
may start out as the model's own. Filling both would overwrite one with the other.
"""

from bisect import bisect
from operator import itemgetter
from typing import Any

from .._binding.views import spec_of
from .._codec import arrays

Span = tuple[int, int]

_LONGEST_BLOCK = 2048


class _Spans:
    """Disjoint spans in order. They are kept in blocks, so that adding one moves few others."""

    def __init__(self, spans: list[Span]) -> None:
        """Joins the `spans` that overlap."""
        joined = [(-1, -1)]  # So that any span has one before it.
        for start, end in sorted(spans):
            if start < joined[-1][1]:
                start, earlier_end = joined.pop()
                end = max(end, earlier_end)
            joined.append((start, end))
        self._blocks = [joined]

    def add(self, span: Span) -> bool:
        """Adds `span` and returns true, unless it overlaps another."""
        number = bisect(self._blocks, span, key=itemgetter(0)) - 1
        block = self._blocks[number]
        place = bisect(block, span)
        neighbours = block[place - 1 : place + 1]
        if place == len(block) and number + 1 < len(self._blocks):
            neighbours.append(self._blocks[number + 1][0])
        if any(start < span[1] and span[0] < end for start, end in neighbours):
            return False
        if span[0] < span[1]:
            block.insert(place, span)
            if len(block) > _LONGEST_BLOCK:
                half = len(block) // 2
                self._blocks[number : number + 1] = block[:half], block[half:]
        return True


class ReservedMemory:
    def __init__(self, fixed: list[Any]) -> None:
        """`fixed` can only be filled in place, and may overlap."""
        self._containers = {id(each): each for each in fixed}  # Held, so that ids stay theirs.
        self._spans = _Spans([_measure(each)[0] for each in fixed if arrays.is_array(each)])

    def take(self, array: Any) -> bool:
        """Reserves the memory of `array`, unless it may overlap itself or what is reserved."""
        span, overlaps_itself = _measure(array)
        return not overlaps_itself and self._spans.add(span)

    def take_container(self, container: object) -> bool:
        is_free = id(container) not in self._containers
        self._containers[id(container)] = container
        return is_free


def _measure(array: Any) -> tuple[Span, bool]:
    if arrays.is_tensor(array):
        array = arrays.local_part(array)
        start, element = array.data_ptr(), array.element_size()
        shape, strides = array.shape, array.stride()
    else:
        view = arrays.describe(array)
        spec = spec_of(view.layout)
        start, element, shape = (
            view.address + view.layout.byte_offset,
            spec.element_bytes,
            spec.shape,
        )
        if not view.layout.strides:
            return (start, start + spec.bytes), False
        strides = view.layout.strides[: len(shape)]
    if 0 in shape:
        return (0, 0), False
    size, overlaps_itself = 1, False
    for stride, length in sorted(zip(strides, shape, strict=True), key=lambda each: abs(each[0])):
        overlaps_itself |= length > 1 and abs(stride) < size
        size += abs(stride) * (length - 1)
        start += min(stride, 0) * (length - 1) * element
    return (start, start + size * element), overlaps_itself
