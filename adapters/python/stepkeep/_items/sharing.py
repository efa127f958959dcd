"""Which ranks have the same state for an item."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from .._binding.abi import Sharing

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True)
class Shared(Generic[T_co]):
    """An argument of `track` or `track_writer`, marked with who shares it."""

    value: T_co
    sharing: Sharing


T = TypeVar("T")


def replicated(value: T) -> Shared[T]:
    """All ranks have the same, so it is saved once."""
    return Shared(value, Sharing.REPLICATED)


def per_position(value: T) -> Shared[T]:
    """Ranks with one `position` have the same, and the first of them saves it."""
    return Shared(value, Sharing.PER_POSITION)


def per_rank(value: T) -> Shared[T]:
    """Each rank saves its own, and gets it back."""
    return Shared(value, Sharing.PER_RANK)


def partitioned(value: T) -> Shared[T]:
    """Each rank has some of it under names of its own, as a pipeline stage does."""
    return Shared(value, Sharing.PARTITIONED)


def unwrap(given: T | Shared[T]) -> tuple[T, Sharing | None]:
    return (given.value, given.sharing) if isinstance(given, Shared) else (given, None)


def narrowest(sharings: set[Sharing]) -> Sharing:
    """For an item that depends on others, and so differs wherever one of them does."""
    order = (Sharing.PER_RANK, Sharing.PER_POSITION, Sharing.PARTITIONED)
    return next((each for each in order if each in sharings), Sharing.REPLICATED)
