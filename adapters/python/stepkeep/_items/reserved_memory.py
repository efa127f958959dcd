"""The memory and the containers that a restore is going to fill.

Arrays that share memory now need not have done so when they were saved: a dict of the best weights
may start out as the model's own. Filling both would overwrite one with the other.
"""

import bisect
from typing import Any

from .._binding.views import spec_of
from .._codec import arrays

Span = tuple[int, int]


class ReservedMemory:
    def __init__(self, fixed: list[Any]) -> None:
        """`fixed` can only be filled in place, and may overlap."""
        self._containers = {id(each): each for each in fixed}  # Held, so that ids stay theirs.
        fixed_arrays = filter(arrays.is_array, fixed)
        self._spans: list[Span] = []
        for start, end in sorted(_measure(array)[0] for array in fixed_arrays):
            if self._spans and start < self._spans[-1][1]:
                start, earlier_end = self._spans.pop()
                end = max(end, earlier_end)
            self._spans.append((start, end))

    def take(self, array: Any) -> bool:
        """Reserves the memory of `array`, unless it may overlap itself or what is reserved."""
        span, overlaps_itself = _measure(array)
        place = bisect.bisect(self._spans, span)
        neighbours = self._spans[max(place - 1, 0) : place + 1]
        if overlaps_itself or any(start < span[1] and span[0] < end for start, end in neighbours):
            return False
        if span[0] < span[1]:
            self._spans.insert(place, span)
        return True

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
