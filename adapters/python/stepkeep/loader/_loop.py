"""A place under a loop of the user's, which shows only by its iterator where an epoch ends."""

import weakref
from collections.abc import Iterator
from typing import Any

from ._place import Loop, Place, warn


def iterate(place: Place) -> Iterator[Any]:
    earlier = place.loop
    if earlier.is_open and not place.is_restored:
        if earlier.has_outlived_an_epoch:
            _warn_of_other_pass("started afresh after an epoch that had not used it up")
        elif earlier.is_resumed:
            _warn_of_other_pass("started afresh before its resumed epoch had ended")
    left = place.batches_left() if place.is_restored else place.length
    loop = place.loop = Loop(is_open=True, is_resumed=place.is_restored, left=left)
    batches = _until_exhausted(place, iter(place), loop)
    loop.batches = weakref.ref(batches)
    return batches


def _until_exhausted(place: Place, batches: Iterator[Any], loop: Loop) -> Iterator[Any]:
    for batch in batches:
        loop.left = None if loop.left is None else loop.left - 1
        yield batch
        if place.loop is not loop or place.is_restored:
            _warn_of_other_pass("was iterated or restored inside a loop over it")
            place.loop = loop
    if not place.is_restored:
        place.end_epoch()


def note_epoch_end(place: Place) -> None:
    """A loop such as `zip(one, other)` never sees the end of a loader. The pass goes on into the
    next epoch only if the loop still has its iterator, and that has batches left."""
    loop = place.loop
    if not loop.is_open:
        return
    batches = loop.batches() if loop.batches else None
    if batches is None:
        place.end_epoch()
    elif loop.left == 0:
        next(batches, None)  # What the sampler does at its end then comes before any save.
    else:
        loop.has_outlived_an_epoch = True


def _warn_of_other_pass(what: str) -> None:
    warn(
        f"{what}, so a resume can miss or repeat examples. Peek or evaluate through another "
        "loader, and call end_epoch() where you cut an epoch short"
    )
