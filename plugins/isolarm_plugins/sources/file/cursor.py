"""A read offset in one generation of a log that survives renaming, copying and compression."""

import copy
import os
import time
from collections import Counter
from pathlib import Path
from zlib import crc32

import msgspec

from isolarm.toolkit import textio
from isolarm_plugins.sources.file.rotation import try_stat

HEAD_BYTES = 8192
TAIL_BYTES = 1024
_MAX_SEEK_BYTES = 32 * 1024 * 1024
_PAST_END_OFFSET = 2**62
_BINARY = ""
"""The `encoding` of a file that is not text."""


class SeekableReader:
    """An open file, read by offset into its uncompressed bytes."""

    def __init__(self, path: str) -> None:
        self._raw = Path(path).open("rb")  # noqa: SIM115
        self._stream = textio.open_decompressed(self._raw)
        self.is_compressed = self._stream is not self._raw
        self.is_corrupt = False

    def close(self) -> None:
        self._stream.close()
        self._raw.close()

    def get_stat(self) -> os.stat_result:
        return os.fstat(self._raw.fileno())

    def read(self, offset: int, size: int) -> bytes:
        if not self.is_compressed:
            return os.pread(self._raw.fileno(), size, offset)
        try:
            self._stream.seek(offset)
        except textio.DECOMPRESSION_ERRORS:
            self.is_corrupt = True
            return b""
        data, error = textio.read_until_error(self._stream, size)
        self.is_corrupt = error is not None
        return data

    def read_tail(self, offset: int) -> bytes:
        """Return up to `TAIL_BYTES` bytes that end at `offset`."""
        return self.read(max(offset - TAIL_BYTES, 0), min(offset, TAIL_BYTES))

    def seek_toward(self, offset: int) -> bool:
        """Decompress `_MAX_SEEK_BYTES` if `offset` is farther than that. Return whether it was."""
        next_offset = self._stream.tell() + _MAX_SEEK_BYTES
        return next_offset < offset and bool(self.read(next_offset, 1))

    def estimate_remaining_bytes(self) -> int:
        """Estimate the uncompressed size of the unread part of a compressed file."""
        return textio.estimate_decompressed_size(max(self.get_stat().st_size - self._raw.tell(), 1))

    def has_gzip_size(self, size: int) -> bool:
        """Return whether this is a gzip file whose trailer gives `size` as its original size."""
        trailer = os.pread(self._raw.fileno(), 4, max(self.get_stat().st_size - 4, 0))
        is_gzip = os.pread(self._raw.fileno(), 2, 0) == textio.GZIP_MAGIC
        return is_gzip and int.from_bytes(trailer, "little") == size % 2**32

    def measure_hole(self, offset: int) -> int:
        """Return the length of the hole at `offset` in a sparse file."""
        try:
            return os.lseek(self._raw.fileno(), offset, os.SEEK_DATA) - offset
        except OSError:
            return 0

    def is_prefix_of(self, other: "SeekableReader") -> bool:
        """Compare the heads of both files and, if neither is compressed, this file's tail."""
        if not other.read(0, textio.SAMPLE_BYTES).startswith(self.read(0, textio.SAMPLE_BYTES)):
            return False
        size, is_compressed = self.get_stat().st_size, self.is_compressed or other.is_compressed
        return is_compressed or self.read_tail(size) == other.read_tail(size)


class FileCheckpoint(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """The stored state of a cursor. Checksums identify the content, so no log text is stored.

    It is stored as an array: the order of the fields is part of the state format.
    """

    path: bytes
    """Bytes, because a path need not be UTF-8."""
    device: int
    inode: int
    offset: int
    """The end of the last complete line that was yielded."""
    head_size: int
    head_crc: int
    tail_crc: int | None
    """The checksum of the `TAIL_BYTES` before `offset`; None for a compressed file."""
    encoding: str | None
    compressed_size: int | None
    """None for an uncompressed file. Otherwise its size when it was read to its end, or 0."""


_EMPTY_CHECKPOINT = FileCheckpoint(b"", 0, 0, 0, 0, 0, None, None, None)


class Cursor:
    def __init__(
        self, configured_encoding: str | None, checkpoint: FileCheckpoint = _EMPTY_CHECKPOINT
    ) -> None:
        self.checkpoint = copy.copy(checkpoint)
        self.remaining_bytes = 0
        """An estimate of the unread bytes."""
        self.mtime = 0.0
        """0 until this process has seen the file."""
        self.last_read_time = 0.0
        self.is_overwritten = False
        """Whether the inode now has different content."""
        self.missing_since: float | None = None
        """When the content was first found at no path. An open `reader` can still read it."""
        self.searched_archives = False
        """Whether other directories have been searched for the content."""
        self.reader: SeekableReader | None = None
        self._configured_encoding = configured_encoding
        self._splitter: textio.LineSplitter | None = None
        self._size_and_mtime: tuple[int, int] | None = None
        self._head = b""

    @property
    def path(self) -> str:
        return os.fsdecode(self.checkpoint.path)

    @property
    def pending_bytes(self) -> int:
        """The length of the incomplete line that has been read past the checkpoint's offset."""
        return self._splitter.pending_bytes if self._splitter else 0

    def poll(self) -> bool:
        """Check for new bytes. Return False if the path no longer refers to the cursor's inode."""
        if self.missing_since is not None:
            if self.reader:
                self.update_stat(self.reader.get_stat())
            return True
        stat = try_stat(self.checkpoint.path)
        if stat is None or stat.st_ino != self.checkpoint.inode:
            return False
        self.update_stat(stat)
        return True

    def is_unchanged(self, stat: os.stat_result) -> bool:
        return self._size_and_mtime == (stat.st_size, stat.st_mtime_ns)

    def update_stat(self, stat: os.stat_result) -> None:
        if self.is_unchanged(stat):
            return
        self._size_and_mtime, self.mtime = (stat.st_size, stat.st_mtime_ns), stat.st_mtime
        if self.checkpoint.compressed_size is None:
            self._update_remaining_bytes(stat.st_size)
        elif self.checkpoint.compressed_size != stat.st_size:
            self.remaining_bytes = textio.estimate_decompressed_size(stat.st_size)

    def invalidate_stat(self) -> None:
        """Suspend reading until the next poll, and then read even if the file is unchanged."""
        self.remaining_bytes, self._size_and_mtime = 0, None

    def close(self) -> None:
        if self.reader:
            self.reader.close()
        self.reader, self._head = None, b""

    def matches_content(self, reader: SeekableReader) -> bool:
        """Return whether `reader` matches the checkpoint's head and tail checksums."""
        checkpoint, head = self.checkpoint, reader.read(0, HEAD_BYTES)
        if not self._matches_head(head):
            return False
        has_tail = checkpoint.tail_crc is not None and not reader.is_compressed
        if has_tail and crc32(reader.read_tail(checkpoint.offset)) != checkpoint.tail_crc:
            return False
        if reader is self.reader:
            self._set_head(head)
        return True

    def matches_partial_copy(self, reader: SeekableReader) -> bool:
        """Return whether `reader` is a copy that ends before the checkpoint's offset."""
        checkpoint, head = self.checkpoint, reader.read(0, HEAD_BYTES)
        if len(head) < checkpoint.head_size:
            return bool(head) and self._head.startswith(head)
        is_shorter = not reader.is_compressed and reader.get_stat().st_size < checkpoint.offset
        return is_shorter and self._matches_head(head)

    def attach(self, path: str, reader: SeekableReader) -> None:
        """Continue from the current offset in the file at `path`, which `reader` has open."""
        self.close()
        checkpoint, stat = self.checkpoint, reader.get_stat()
        checkpoint.path, checkpoint.compressed_size = os.fsencode(path), None
        checkpoint.device, checkpoint.inode = stat.st_dev, stat.st_ino
        self._set_head(reader.read(0, HEAD_BYTES))
        self._splitter = self._size_and_mtime = self.missing_since = None
        self._head, self.is_overwritten, self.remaining_bytes = b"", False, 0
        if reader.is_compressed:
            size = stat.st_size if reader.has_gzip_size(checkpoint.offset) else 0
            checkpoint.tail_crc, checkpoint.compressed_size = None, size
        else:
            self._set_offset(min(checkpoint.offset, stat.st_size), reader)
        self.update_stat(stat)

    def skip_to_end(self, reader: SeekableReader) -> bytes:
        """Move past all complete lines. Return the first ones, which may hold a table's header."""
        size = reader.get_stat().st_size
        if reader.is_compressed:
            self.checkpoint.offset, self.checkpoint.compressed_size = _PAST_END_OFFSET, size
            self.remaining_bytes = 0
            return b""
        head = reader.read(0, textio.SAMPLE_BYTES)
        if (splitter := self._create_splitter(head)) is None:
            return b""
        end = size
        for search_bytes in (TAIL_BYTES, textio.CHUNK_BYTES):
            start = max(size - search_bytes, 0) // 4 * 4  # aligned for UTF-16 and UTF-32
            if line_end := splitter.find_last_line_end(reader.read(start, size - start)):
                end = start + line_end
                break
        self._set_offset(end, reader)
        self.remaining_bytes = size - end
        return splitter.feed(head[:end])

    def read(self, size: int, dropped: Counter[str]) -> bytes:
        """Return the complete lines in the next `size` bytes, and add any loss to `dropped`.

        If the content has changed, set `is_overwritten` and return nothing.
        """
        checkpoint = self.checkpoint
        reader = self.reader = self.reader or SeekableReader(self.path)
        self.last_read_time = time.monotonic()
        if self._splitter is None and checkpoint.encoding != _BINARY:
            head = reader.read(0, textio.SAMPLE_BYTES)
            self._splitter = self._create_splitter(head, is_final=reader.is_compressed)
            if checkpoint.encoding == _BINARY:
                dropped["files that are not text"] += 1
        start = checkpoint.offset + self.pending_bytes
        if reader.is_compressed and reader.seek_toward(start):
            return b""
        overlap = 0 if reader.is_compressed else min(start, TAIL_BYTES)
        data = reader.read(start - overlap, overlap + size)
        # Verify after reading, so that no truncation can occur between the check and the read.
        if not reader.is_compressed and not self.matches_content(reader):
            self.is_overwritten, self.remaining_bytes = True, 0
            return b""
        if self._splitter is None:
            self._mark_exhausted(reader)
            return b""
        chunk = data[overlap:]
        lines = self._splitter.feed(chunk)
        dropped.update(self._splitter.pop_dropped())
        end = start + len(chunk) - self.pending_bytes
        if end > checkpoint.offset:
            checkpoint.offset, tail_end = end, end - start + overlap
            if not reader.is_compressed:
                checkpoint.tail_crc = crc32(data[max(tail_end - TAIL_BYTES, 0) : tail_end])
        if len(chunk) < size:
            self._mark_exhausted(reader)
            return lines + self._finish_archive(reader, dropped) if reader.is_compressed else lines
        if reader.is_compressed:
            self.remaining_bytes = reader.estimate_remaining_bytes()
        else:
            if not lines:
                self._splitter.pending_bytes += reader.measure_hole(start + size)
            self._update_remaining_bytes(reader.get_stat().st_size)
        return lines

    def flush_line(self) -> bytes:
        """Return the incomplete last line as if it had ended, and move past it."""
        if not self._splitter:
            return b""
        self.checkpoint.offset += self.pending_bytes
        if self.checkpoint.tail_crc is not None and self.reader:
            self._set_offset(self.checkpoint.offset, self.reader)
        return self._splitter.finish()

    def _update_remaining_bytes(self, file_size: int) -> None:
        # At least 1, so that a read checks whether the file was truncated and refilled.
        self.remaining_bytes = max(file_size - self.checkpoint.offset - self.pending_bytes, 1)

    def _mark_exhausted(self, reader: SeekableReader) -> None:
        self.remaining_bytes = 0
        if reader.is_compressed:
            self.checkpoint.compressed_size = reader.get_stat().st_size

    def _finish_archive(self, reader: SeekableReader, dropped: Counter[str]) -> bytes:
        """Close a compressed file at its end. Return its last line, unless it is corrupt."""
        if reader.is_corrupt:
            dropped["damaged compressed files"] += 1
        line = b"" if reader.is_corrupt else self.flush_line()
        self._splitter = None
        self.close()
        return line

    def _create_splitter(self, head: bytes, is_final: bool = False) -> textio.LineSplitter | None:
        """Return None for a binary file, or while `head` is too short to detect its encoding."""
        checkpoint = self.checkpoint
        is_detectable = is_final or b"\n" in head or len(head) == textio.SAMPLE_BYTES
        if checkpoint.encoding is None and is_detectable:
            checkpoint.encoding = textio.detect_encoding(head, self._configured_encoding) or _BINARY
        return textio.LineSplitter(checkpoint.encoding) if checkpoint.encoding else None

    def _matches_head(self, head: bytes) -> bool:
        size = self.checkpoint.head_size
        return len(head) >= size and crc32(head[:size]) == self.checkpoint.head_crc

    def _set_head(self, head: bytes) -> None:
        self._head = head
        self.checkpoint.head_size, self.checkpoint.head_crc = len(head), crc32(head)

    def _set_offset(self, offset: int, reader: SeekableReader) -> None:
        self.checkpoint.offset, self.checkpoint.tail_crc = offset, crc32(reader.read_tail(offset))
