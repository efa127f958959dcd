"""What a feature's benchmark returns for each of its targets."""

from typing import NamedTuple


class Ratio(NamedTuple):
    """One round's figure, `ours / other`, and the most that the medians' ratio may be."""

    name: str
    ours: float
    other: float
    most: float
