"""Stage state: scopes, the codec and typed records."""

from isolarm.state.codec import decode, encode
from isolarm.state.records import Record, SavedArray, SavedDict, Table
from isolarm.state.scopes import Changes, State, StateBackend

__all__ = [
    "Changes",
    "Record",
    "SavedArray",
    "SavedDict",
    "State",
    "StateBackend",
    "Table",
    "decode",
    "encode",
]
