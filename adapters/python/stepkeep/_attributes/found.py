"""The attributes of one run's objects, and the items that save them."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from .._binding.abi import Sharing
from .._binding.errors import StateMismatchError
from .._codec import arrays
from .._codec.saved import NewArrays, SavedItem
from .._codec.scalars import AS_BYTES, Kinds, has_only
from .._codec.structures import generator_access
from .._codec.tree import Json, decode
from .._items.state import Item, RankChange, Saved, State
from .._items.targets import Targets
from .changes import Change, Exemptions, encode_changes, is_storable
from .places import CONTENTS, Array, Attributes, OwnState, Place
from .snapshot import FOUND, Root, Snapshot
from .values import ABSENT, ValueBuilder

Resolve = Callable[[Json], Any]


class Skipped:
    """Tells whether a path is, or lies under, one of its names."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = tuple(names)

    def __call__(self, path: str) -> bool:
        return bool(self.names) and any(
            path.startswith(each) and path[len(each) : len(each) + 1] in ("", ".", "[")
            for each in self.names
        )


class Found:
    def __init__(self, skip: Iterable[str] = ()) -> None:
        """`skip` has the names of items, and the paths of attributes, that are no state."""
        self.exemptions = Exemptions()
        self.is_deferred = False
        """Whether a restore leaves its values to `put_back`."""
        self.has_begun = False
        self.is_skipped = Skipped(skip)
        self._roots: list[Root] = []
        self._snapshot = Snapshot(self.is_skipped)
        self._restored: set[str] = set()  # Keys, which stay in later saves.
        self._trained: dict[str, Any] = {}  # See `training`.
        self._pending: list[Callable[[], None]] = []

    @property
    def snapshot(self) -> Snapshot:
        return self._snapshot

    def add(self, roots: list[Root]) -> None:
        self._roots += roots
        self._snapshot.add(roots)

    def keep_only(self, names: set[str]) -> None:
        """Forgets the roots that could not be tracked."""
        self._roots = [root for root in self._roots if root.name in names]
        self._snapshot.keep_only(names)

    def start_over(self) -> None:
        """Takes everything as it is now for what the program has built."""
        self.exemptions.note_signal_handlers()
        self._snapshot = Snapshot(self.is_skipped, self._trained)
        self._snapshot.add(self._roots)

    @contextmanager
    def training(self) -> Iterator[None]:
        """What changes in the block counts as training's work, also after `start_over`."""
        self.start_over()
        yield
        for item in self._snapshot.places:
            for key, place, _ in self.changes(item):
                self._restored.add(key)
                if not isinstance(place, Array | OwnState):
                    self._trained[key] = place.first(key)

    @contextmanager
    def skipping(self, names: Iterable[str] | None) -> Iterator[None]:
        given = [names] if isinstance(names, str) else names if isinstance(names, Iterable) else ()
        before = self.is_skipped.names
        self.is_skipped.names += tuple(map(str, given))
        try:
            yield
        finally:
            self.is_skipped.names = before

    def clear(self) -> None:
        self._roots, self._pending, self._trained = [], [], {}
        self._snapshot = Snapshot(self.is_skipped)

    def changes(self, item: str, *, is_whole: bool = False) -> list[Change]:
        """With `is_whole`, also every array, and before the start every other value."""
        restored: dict[int, list[str]] = {}
        for key in sorted(self._restored):
            restored.setdefault(id(self._snapshot.place_of(key)), []).append(key)

        def all_keys(place: Place) -> Iterable[str]:
            takes_all = is_whole and (isinstance(place, Array) or not self.has_begun)
            keys = [*(place.keys() if takes_all else []), *restored.get(id(place), ())]
            if not (takes_all or keys):
                return place.changed()
            return dict.fromkeys(keys + ([] if isinstance(place, Array) else place.changed()))

        return [
            (key, place, root)
            for place, root in self._snapshot.places.get(item, ())
            for key in (all_keys(place) if is_whole or id(place) in restored else place.changed())
            if not self.is_skipped(key)
        ]

    def plan_undo(self, item: str, saved: Iterable[str]) -> Callable[[], None]:
        """Returns what gives their first values back to the places that the keys `saved` lack."""
        saved, undone = set(saved), []
        changes = [each for each in self.changes(item) if each[0] not in saved]
        state, _ = encode_changes(changes, self._snapshot.paths, self.exemptions, lambda *_: True)
        for key, place, _ in changes:
            if key not in state or isinstance(place, OwnState):
                continue
            if (
                isinstance(place, Array)
                and place.first(key) is ABSENT
                and self.has_begun
                and place.changed()
            ):
                raise StateMismatchError(
                    f"{place.path} had not changed by then, and its first values are gone. Go back "
                    f"with `stepkeep rollback` and start the program again, or skip {place.path!r}"
                )
            undone.append((key, place))

        def undo() -> None:
            for key, place in undone:
                self._restored.discard(key)
                if (first := place.first(key)) is not ABSENT or isinstance(place, Attributes):
                    place.put(key, first)

        return undo

    def restore(self, item: str, values: dict[str, Json], resolve: Resolve) -> None:
        put = partial(self._undo_and_put, item) if self.is_deferred else self._put
        self.complete(partial(put, values, resolve))

    def complete(self, restore: Callable[[], None]) -> None:
        """Calls it now, or under a trainer in `put_back`."""
        self._pending.append(restore) if self.is_deferred else restore()

    def put_back(self) -> None:
        """Completes a restore that was deferred."""
        while self._pending:
            self._pending.pop(0)()

    def _undo_and_put(self, item: str, values: dict[str, Json], resolve: Resolve) -> None:
        self.plan_undo(item, values)()
        self._put(values, resolve)

    def _put(self, values: dict[str, Json], resolve: Resolve) -> None:
        """What the program no longer builds has no place, and is left out."""
        objects = self._snapshot.objects
        builder = ValueBuilder(objects.__getitem__)
        decoded = {}
        for key, value in values.items():
            if self._snapshot.place_of(key) and set(_paths_in(value)) <= objects.keys():
                decoded[key] = decode(value, resolve, builder)
        places = [(key, self._snapshot.place_of(key)) for key in decoded]
        # `load_state_dict` comes first, as it may assign attributes.
        for key, place in sorted(places, key=lambda each: not isinstance(each[1], OwnState)):
            assert place is not None
            try:
                place.put(key, decoded[key])
            except StateMismatchError as error:
                raise StateMismatchError(
                    f"{error}. Build it as it was, or name {place.path!r} in skip"
                ) from None
            self._restored.add(key)


def _paths_in(value: Json) -> Iterator[str]:
    if isinstance(value, dict) and value.get("kind") == "same" and "parts" in value:
        yield value["parts"]
    elif isinstance(value, dict | list):
        members = value.values() if isinstance(value, dict) else value
        for member in () if has_only(Kinds.SCALAR, members) else members:
            if isinstance(member, dict | list):
                yield from _paths_in(member)


class FoundItem(Item):
    """The places of one item: `found`, `found_weights`, or a tracked object without `state_dict`."""

    def __init__(self, found: Found, name: str, *, is_whole: bool = False) -> None:
        self._found, self._name, self._is_whole = found, name, is_whole
        self.is_optional = not self._is_whole
        self.sharing = Sharing.PER_RANK if name == FOUND and not is_whole else Sharing.REPLICATED

    def capture(self, state: State) -> None:
        found, prefix = self._found, self._name + "." if self._is_whole else ""

        def is_saved(array: Any, root: Root) -> bool:
            return not self._is_whole and state.is_in_item(root.saved_by, array)

        def can_store(array: Any, root: Root) -> bool:
            is_divided = arrays.is_distributed(array) and self.sharing == Sharing.PER_RANK
            return not is_divided and is_storable(array, state.spec) and not is_saved(array, root)

        for place, root in found.snapshot.places.get(self._name, ()):
            if type(place) is Array and not place.is_in_an_item:
                place.is_in_an_item = is_saved(place.live, root)
        found.exemptions.note_signal_handlers()
        changes = found.changes(self._name, is_whole=self._is_whole)
        values, encoder = encode_changes(
            changes,
            found.snapshot.paths,
            found.exemptions,
            can_store,
            prefix,
            takes_all=self._is_whole and not found.has_begun,
            packs=self.may_pack,
        )
        is_found = self._name == FOUND and not self._is_whole  # Its arrays are no weights.
        encoder.place_rows(as_tensors=is_found or not self.may_be_weights(encoder))
        if values or self._is_whole:
            state.set_value(values)
        if not self._is_whole:
            encoder.parameters.clear()
        state.add_encoded(encoder)

    def check(self, saved: Saved, targets: State) -> Callable[[], object]:
        found = self._found
        if saved.weights_only:
            self.capture(targets)
            return lambda: None
        values = self._wanted(saved)
        chosen = Targets(saved, targets, {}, fill_live=False)
        # An array waits in host memory until it is copied into its place.
        for key, value in values.items():
            if isinstance(place := found.snapshot.place_of(key), Array) and "$tensor" in value:
                is_sharded = arrays.is_distributed(place.live)
                chosen.resolve(value, *((place.live,) if is_sharded else (None, "cpu")))

        def resolve_for_trial(reference: Json) -> Any:
            """A packed row is read, and not yet unpacked."""
            array = chosen.resolve(reference)
            return None if AS_BYTES in reference else array

        trial = ValueBuilder(lambda _: None)
        trial.is_filled = False
        for key, value in values.items():
            try:
                decode(value, resolve_for_trial, trial)
            except StateMismatchError as error:
                path = key.removesuffix(CONTENTS)
                raise StateMismatchError(f"{path}: {error}, or name {path!r} in skip") from None
        for name in saved.specs.keys() - chosen.names:
            targets.ignore(name)
        if not found.is_deferred:
            saved.before_apply.append(found.plan_undo(self._name, values))
        return partial(found.restore, self._name, values, chosen.resolve)

    def reshard(self, first: Callable[[], Any], change: RankChange) -> bool:
        """Every rank goes on from what rank 0 had, but for its generators."""
        values, new = self._wanted(change.first), NewArrays(change.first, None)
        for key in list(values):
            place = self._found.snapshot.place_of(key)
            if change.rank > 0 and place and generator_access(place.live):
                del values[key]
        decode(values, new.resolve, lambda *_: None)  # While the checkpoint is open.
        self._found.restore(self._name, values, new.resolve)
        return True

    def _wanted(self, saved: SavedItem) -> dict[str, Json]:
        values = saved.value or {}
        if not isinstance(values, dict) or any("." not in key and "[" not in key for key in values):
            raise StateMismatchError("something else than an object's attributes has that name")
        found = self._found
        return {
            key: each
            for key, each in values.items()
            if not found.is_skipped(key) and (found.is_deferred or found.snapshot.place_of(key))
        }

    def parameters(self) -> dict[str, Any]:
        by_root = self._found.snapshot.parameters
        if self._is_whole:
            prefix = self._name + "."
            return {
                name.removeprefix(prefix): each
                for name, each in by_root.get(self._name, {}).items()
            }
        return {name: each for own in by_root.values() for name, each in own.items()}
