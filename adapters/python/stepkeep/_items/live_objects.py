"""Some objects can only be restored into a live one, which must be there at the start."""

from .._binding.errors import UnsupportedError
from .._codec.tree import Encoder


class LiveObjects:
    def __init__(self) -> None:
        self._at_start: set[str] | None = None

    def require_restorable(self, encoder: Encoder) -> None:
        """The first call is for the state that the item is tracked with."""
        if self._at_start is None:
            self._at_start = set(encoder.needing_live)
        for needed, found in encoder.needing_live.items():
            if needed not in self._at_start:
                raise UnsupportedError(
                    f"{found}, which a resume would have nowhere to load into. Create it before "
                    "`track`, or store its state_dict(). For a tensor's class, call "
                    "torch.serialization.add_safe_globals"
                )
