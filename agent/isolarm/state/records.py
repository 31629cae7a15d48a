"""Typed access to stored state. Each class declares keys of a scope, together with their type.

Values are encoded at the next transaction, not when they are saved. The key names and the types'
fields are part of the storage format: changing one requires a conversion in `store.migrations`.
"""

from collections.abc import Callable, Iterator, MutableMapping
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from isolarm.state.codec import decode_strictly, encode_compressed
from isolarm.state.scopes import SchemaError, State

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def _load_value(state: State, key: str, value_type: Any) -> Any:
    try:
        return decode_strictly(state.pop_encoded(key), value_type)
    except msgspec.DecodeError as error:
        raise SchemaError(state.scope, key, str(error)) from None


class Record(Generic[_Value]):
    """One key of a scope. `value` is the stored value, or `default` if none has been saved."""

    def __init__(
        self, state: State, key: str, value_type: "TypeForm[_Value]", default: _Value
    ) -> None:
        self._state, self._key = state, key
        self.value: _Value = (
            _load_value(state, key, value_type) if key in state.unloaded else default
        )

    def save(self, value: _Value) -> None:
        """Set `value` and store it. None deletes the key."""
        self.value = value
        self._state.set_value(self._key, value)

    def mark_changed(self) -> None:
        """Store `value`, which has been mutated in place."""
        self._state.set_value(self._key, self.value)

    def save_lazily(self, compute: Callable[[], _Value | None]) -> None:
        """Store the result of calling `compute` at the transaction. `value` is not updated."""
        self._state.set_value(self._key, compute)


class Table(Generic[_Key, _Value]):
    """All keys of a scope, not cached in memory. Keys other than strings are stored as JSON."""

    def __init__(
        self,
        state: State,
        key_type: "TypeForm[_Key]",
        value_type: "TypeForm[_Value]",
        *,
        compress: bool = False,
    ) -> None:
        """With `compress`, the numpy arrays in each value are stored compressed."""
        self._state, self._compress = state, compress
        self._key_type: Any = key_type
        self._value_type = value_type

    def load(self) -> dict[_Key, _Value]:
        """Return the stored entries. Only the first call finds them."""
        return dict(self.iter_entries())

    def iter_entries(self, *, sort: bool = False) -> Iterator[tuple[_Key, _Value]]:
        """Like `load`, but read one entry at a time, for a scope too large to hold twice."""
        keys = [(self._decode_key(name), name) for name in self._state.unloaded]
        for key, name in sorted(keys) if sort else keys:
            yield key, _load_value(self._state, name, self._value_type)

    def save(self, key: _Key, value: _Value | Callable[[], _Value | None] | None) -> None:
        """Store `value`. None deletes the entry; a callable is evaluated at the transaction."""
        name = key if isinstance(key, str) else msgspec.json.encode(key).decode()
        if self._compress and value is not None:
            self._state.set_value(name, lambda: _compress_value(value))
        else:
            self._state.set_value(name, value)

    def _decode_key(self, key: str) -> Any:
        try:
            return key if self._key_type is str else msgspec.json.decode(key, type=self._key_type)
        except msgspec.DecodeError as error:
            raise SchemaError(self._state.scope, key, f"invalid key: {error}") from None


def _compress_value(value: Any) -> msgspec.Raw | None:
    value = value() if callable(value) else value
    return None if value is None else msgspec.Raw(encode_compressed(value))


class SavedDict(dict[_Key, _Value]):
    """A dict that is loaded from all keys of a scope, and stores each assignment and deletion."""

    def __init__(
        self, state: State, key_type: "TypeForm[_Key]", value_type: "TypeForm[_Value]"
    ) -> None:
        self._table: Table[_Key, _Value] = Table(state, key_type, value_type)
        super().__init__(self._table.load())

    def __setitem__(self, key: _Key, value: _Value) -> None:
        super().__setitem__(key, value)
        self._table.save(key, value)

    def __delitem__(self, key: _Key) -> None:
        super().__delitem__(key)
        self._table.save(key, None)

    def mark_changed(self, key: _Key) -> None:
        """Store the entry `key`, which has been mutated in place."""
        self._table.save(key, self[key])

    if not TYPE_CHECKING:
        # The mutating methods of dict would bypass __setitem__ and __delitem__.
        popitem, clear = MutableMapping.popitem, MutableMapping.clear
        setdefault, update = MutableMapping.setdefault, MutableMapping.update
        __ior__ = None

        def pop(self, key, *default):
            if key in self:
                self._table.save(key, None)
            return super().pop(key, *default)


class SavedArray:
    """An array that grows on demand. Only the blocks of rows that have changed are written."""

    _BLOCK_ROWS = 128

    def __init__(self, state: State, fill_row: NDArray[Any]) -> None:
        """`fill_row` is the value of a row that has not been set."""
        self._blocks = Table(state, int, NDArray[Any], compress=True)
        self.fill_row = fill_row
        self.rows: NDArray[Any] = np.empty((0, *fill_row.shape), fill_row.dtype)
        blocks = self._blocks.load()
        self.reserve((max(blocks, default=-1) + 1) * self._BLOCK_ROWS)
        for block, rows in blocks.items():
            start = block * self._BLOCK_ROWS
            self.rows[start : start + len(rows)] = rows
        self._saved_rows = self.rows.copy()

    def reserve(self, row_count: int) -> None:
        """Grow `rows` by whole blocks, to at least `row_count` rows."""
        if row_count > len(self.rows):
            added_count = row_count + -row_count % self._BLOCK_ROWS - len(self.rows)
            added = np.broadcast_to(self.fill_row, (added_count, *self.fill_row.shape))
            self.rows = np.concatenate((self.rows, added))

    def save(self) -> None:
        rows, saved_count = self.rows, len(self._saved_rows)
        # Bytes are compared, because NaN differs from itself.
        is_changed = rows[:saved_count].view(np.uint8) != self._saved_rows.view(np.uint8)
        block_bytes = self._BLOCK_ROWS * self.fill_row.nbytes
        blocks = np.flatnonzero(is_changed.reshape(-1, block_bytes).any(axis=1)).tolist()
        blocks += range(saved_count // self._BLOCK_ROWS, len(rows) // self._BLOCK_ROWS)
        for block in blocks:
            start = block * self._BLOCK_ROWS
            self._blocks.save(block, rows[start : start + self._BLOCK_ROWS].copy())
        if blocks:
            self._saved_rows = rows.copy()
