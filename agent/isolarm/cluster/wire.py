"""Message encoding: compressed MessagePack. Commands import this, so it imports no detector."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from isolarm.state import decode, encode
from isolarm.store.migrations import FORMAT_VERSION, migrate_message

MAX_CHUNK_BYTES = 256 * 1024
"""Long lists are split into messages of about this size; servers accept 1 MB by default."""
DECODE_ERRORS = (zlib.error, msgspec.DecodeError)

_Item = TypeVar("_Item")


class MessageEnvelope(msgspec.Struct, array_like=True):
    """Wraps each spooled message, so that a reader detects duplicates and gaps after any delay."""

    sender: str
    serial: int
    previous: int
    """The serial of the sender's previous message to this subject."""
    body: msgspec.Raw
    version: int = 1
    """The format of `body`. Format 1 did not have this field."""

    def decode_body(self, body_type: Any) -> Any:
        """Decode `body`, converting it if it was spooled or published in an older format."""
        if self.version > FORMAT_VERSION:
            raise msgspec.DecodeError(f"message format {self.version} needs a newer isolarm")
        is_current = self.version == FORMAT_VERSION
        data = self.body if is_current else encode(migrate_message(decode(self.body)))
        return msgspec.msgpack.decode(data, type=body_type)


def encode_message(message: object) -> bytes:
    return zlib.compress(encode(message), 1)


def decode_message(data: bytes, message_type: Any) -> Any:
    return msgspec.msgpack.decode(zlib.decompress(data), type=message_type)


def split_into_chunks(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    """Yield lists that each fit in a message. If `items` is empty, yield one empty list."""
    chunk: list[_Item] = []
    chunk_size = 0
    for item in items:
        item_size = len(encode(item))
        if chunk and chunk_size + item_size > MAX_CHUNK_BYTES:
            yield chunk
            chunk, chunk_size = [], 0
        chunk.append(item)
        chunk_size += item_size
    yield chunk
