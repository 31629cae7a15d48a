"""Decompression, decoding and line splitting: from raw bytes to `Lines.data`."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import stat
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, cast

from pydantic import AfterValidator

from isolarm.api.plugins import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_LINE_BYTES = 256 * 1024
MAX_DOCUMENT_BYTES = 128 * 1024 * 1024
"""The line limit of a `TextFile` that is one JSON document, which is read into memory."""
CHUNK_BYTES = 1024 * 1024
SAMPLE_BYTES = 64 * 1024

DECOMPRESSION_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
"""The exceptions that reading a corrupt or truncated compressed file can raise."""

GZIP_MAGIC = b"\x1f\x8b"
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    GZIP_MAGIC: gzip.open,
    b"BZh91AY": bz2.open,
    b"\xfd7zXZ\0": lzma.open,
    b"\x28\xb5\x2f\xfd": zstd.open,
}
_TYPICAL_COMPRESSION_RATIO = 8
_NUL_RUN = re.compile(b"\0" * 8 + b"+")  # a sparse file's hole; the literal prefix is fast
_JSON_DOCUMENT = re.compile(r'[\s\ufeff]*(?:\[\s*\{\s*"|\{ *\r?\n\s*")')
_LONG_JSON_LINE = re.compile(rb'(?:\xef\xbb\xbf)?(?:\{"|\[\[)[^\r\n]{%d}' % (SAMPLE_BYTES - 8))
_OBJECT_SEPARATOR = re.compile(r"[\s\ufeff,\[\]]*")


def _validate_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"{name!r} is not an encoding such as utf-8, utf-16 or cp1252") from None
    return name


Encoding = Annotated[str, AfterValidator(_validate_encoding)]
"""The name of a text encoding."""


def detect_encoding(head: bytes, configured: str | None = None) -> str | None:
    """Return the codec, with byte order, of a file that starts with `head`; None if binary.

    `configured` is the user's `encoding` option, which replaces detection.
    """
    name = configured or _detect_charset(head)
    if name is None:
        return None
    name = codecs.lookup(name).name.removesuffix("-sig")
    if name in ("utf-16", "utf-32"):
        return name + ("-be" if head.startswith((b"\xfe\xff", b"\0")) else "-le")
    return "utf-8" if name == "ascii" else name


def _detect_charset(head: bytes) -> str | None:
    sample = _NUL_RUN.sub(b"", head[:SAMPLE_BYTES])
    text, _ = codecs.utf_8_decode(sample, "replace", False)
    non_ascii_count = len(text) - len(text.encode("ascii", "ignore"))
    # Mostly valid UTF-8 is UTF-8. Detectors reject it at the first invalid byte.
    if 2 * text.count("\ufffd") <= non_ascii_count and 8 * sample.count(0) <= len(sample):
        return "utf-8"

    from charset_normalizer import from_bytes

    # Detectors take scattered accents for Chinese, and reject a truncated last character.
    candidates = None if re.search(rb"\0|[\x80-\xff]{3}", sample) else ["cp1252"]
    end = len(sample) // 4 * 4 if b"\0" in sample else sample.rfind(b"\n") + 1
    if match := from_bytes(sample[:end] or sample, cp_isolation=candidates).best():
        return match.encoding
    return None if b"\0" in sample else "utf-8"


class LineSplitter:
    """Splits a byte stream into complete UTF-8 lines, in bounded memory.

    Byte-order marks, NULs and the CR of CRLF are removed, and invalid bytes become U+FFFD.
    """

    def __init__(
        self, encoding: str = "utf-8", max_line: int = MAX_LINE_BYTES, ending: str = "\n"
    ) -> None:
        self.pending_bytes = 0
        """The number of input bytes since the last complete line, including truncated ones."""
        self.dropped: Counter[str] = Counter()
        self.line_break = ending.encode(encoding)
        self._encoding, self._max_line, self._ending = encoding, max_line, ending
        self._partial = b""

    def feed(self, chunk: bytes) -> bytes:
        """Return the lines that `chunk` completes."""
        data = self._partial + chunk
        end = self.find_last_line_end(data)
        rest = data[end:]
        self.pending_bytes = len(rest) if end else self.pending_bytes + len(chunk)
        width = len(self.line_break)
        if width == 1:
            rest = rest.replace(b"\0", b"")
        max_partial_bytes = (self._max_line + 8) * width
        if len(rest) > max_partial_bytes:
            rest = rest[:max_partial_bytes] + rest[len(rest) - len(rest) % width :]
        self._partial = rest
        return self._clean(data[:end])

    def finish(self) -> bytes:
        """Return the last line of an input that ended without a line break."""
        rest, self._partial, self.pending_bytes = self._partial, b"", 0
        rest = rest[: len(rest) - len(rest) % len(self.line_break)]
        line = self._clean(rest + self.line_break)
        return b"" if line == b"\n" else line

    def pop_dropped(self) -> Counter[str]:
        """Return and reset the count of truncated lines, for `Batch.dropped`."""
        dropped, self.dropped = self.dropped, Counter()
        return dropped

    def find_last_line_end(self, data: bytes) -> int:
        """Return the offset just after the last line break in `data`, or 0."""
        width = len(self.line_break)
        pos = data.rfind(self.line_break)
        while pos > 0 and pos % width:
            pos = data.rfind(self.line_break, 0, pos + width - 1)
        return pos + width if pos >= 0 else 0

    def _clean(self, data: bytes) -> bytes:
        if self._encoding != "utf-8" or not data.isascii():
            data = data.decode(self._encoding, "replace").replace("\ufeff", "").encode()
        data = data.replace(b"\0", b"") if b"\0" in data else data  # `in` is the faster search
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n")
            if b"\r" in data:
                data = re.sub(rb"\r(?<!\r\r)\r*\n" if self._ending == "\n" else rb"\r", b"\n", data)
        return self._truncate_long_lines(data)

    def _truncate_long_lines(self, data: bytes) -> bytes:
        chunks = []
        start = pos = 0
        while len(data) - pos > self._max_line + 1:
            end = data.rfind(b"\n", pos, pos + self._max_line + 1)
            if end < 0:
                truncated = data[pos : pos + self._max_line].decode(errors="ignore").rstrip("\r")
                chunks += [data[start:pos], truncated.encode()]
                start = end = data.index(b"\n", pos)
                self.dropped["max_line_bytes"] += 1
            pos = end + 1
        return b"".join([*chunks, data[start:]]) if chunks else data


def path_to_text(path: Path | str) -> str:
    """Return `path` as valid Unicode, escaping any bytes that are not UTF-8."""
    return os.fsencode(path).decode(errors="backslashreplace")


def open_decompressed(raw: io.BufferedReader) -> io.BufferedIOBase:
    """Wrap `raw` in a gzip, bzip2, xz or zstd reader, or return it if it is uncompressed."""
    start = raw.peek(8)
    for magic, open_stream in _DECOMPRESSORS.items():
        if start.startswith(magic):
            return cast(io.BufferedIOBase, open_stream(raw))
    return raw


def read_until_error(stream: io.BufferedIOBase, size: int) -> tuple[bytes, Exception | None]:
    """Read up to `size` bytes. Return them with the error, if any, that ended the read."""
    chunks = []
    try:
        while size > 0 and (chunk := stream.read1(size)):
            chunks.append(chunk)
            size -= len(chunk)
    except DECOMPRESSION_ERRORS as error:
        return b"".join(chunks), error
    return b"".join(chunks), None


def estimate_decompressed_size(compressed_bytes: int) -> int:
    """Estimate the decompressed size from a typical compression ratio."""
    return compressed_bytes * _TYPICAL_COMPRESSION_RATIO


def _iter_json_objects(text: str) -> Iterator[str]:
    """Yield each JSON object on one line, and then any invalid remainder unchanged."""
    decoder, pos = json.JSONDecoder(), 0
    while (separator := _OBJECT_SEPARATOR.match(text, pos)) and separator.end() < len(text):
        try:
            _, pos = decoder.raw_decode(text, separator.end())
        except (ValueError, RecursionError):
            yield text[separator.end() :]
            return
        yield re.sub(r"[\r\n]\s*", "", text[separator.end() : pos])


class _ReopeningReader(io.RawIOBase):
    """Reopens its file for each read, so that inputs can outnumber file descriptors."""

    def __init__(self, path: Path) -> None:
        self._path, self._inode, self._offset = path, path.stat().st_ino, 0

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        with self._path.open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_ino != self._inode:
                raise OSError("the file was replaced during the read")
            count = os.preadv(file.fileno(), [buffer], self._offset)
        self._offset += count
        return count


class TextFile:
    """A file, compressed file or pipe that is read once, to its end. `-` is standard input."""

    def __init__(self, path: Path | str, encoding: str | None = None) -> None:
        self._path = Path(path)
        self._is_standard_input = self._path.name == "-" and not self._path.exists()
        self.name = "standard input" if self._is_standard_input else path_to_text(path)
        self.ended = False
        self.error: str | None = None
        """A one-line message for the user, if reading ended early."""
        self.splitter = LineSplitter()
        self._encoding = encoding
        self._offset = 0
        self._started = self._reopen_per_read = self._is_compressed = False
        self._json_lines: io.BytesIO | None = None
        self._streams: tuple[io.BufferedReader, io.BufferedIOBase] | None = None
        try:
            status = os.fstat(0) if self._is_standard_input else self._path.stat()
            self._is_regular = stat.S_ISREG(status.st_mode)
            self._can_reopen = self._is_regular and not self._is_standard_input
            if self._can_reopen:
                with self._path.open("rb") as raw:
                    self._is_compressed = open_decompressed(raw) is not raw
        except OSError as error:
            raise InputError(f"cannot read {self.name}: {error.strerror}") from None
        self._size = status.st_size
        self.mtime = status.st_mtime if self._is_regular else None

    @property
    def remaining_bytes(self) -> int | None:
        """The estimated number of unread bytes, or None for a pipe."""
        if self.ended:
            return 0
        if not self._is_regular:
            return None
        remaining = max(self._size - self._offset, 1)
        return estimate_decompressed_size(remaining) if self._is_compressed else remaining

    def read(self, size: int = CHUNK_BYTES) -> bytes:
        """Read about `size` more bytes, and return the lines that they complete."""
        self._reopen_per_read = size < CHUNK_BYTES and self._can_reopen
        chunk = self._read_bytes(size if self._started else max(size, SAMPLE_BYTES))
        if not self._started:
            self._started = True
            encoding = detect_encoding(chunk, self._encoding)
            if encoding is None:
                hint = "; save a spreadsheet as CSV" if chunk.startswith(b"PK") else ""
                self._finish(f"{self.name} is not a text file{hint}")
                return b""
            max_line = MAX_DOCUMENT_BYTES if _LONG_JSON_LINE.match(chunk) else MAX_LINE_BYTES
            if _JSON_DOCUMENT.match(chunk[:256].decode(encoding, "ignore")):
                chunk, encoding = self._convert_to_json_lines(chunk, encoding), "utf-8"
                max_line = MAX_DOCUMENT_BYTES
            has_cr_endings = b"\r" in chunk and b"\n" not in chunk
            self.splitter = LineSplitter(encoding, max_line, "\r" if has_cr_endings else "\n")
        lines = self.splitter.feed(chunk)
        return lines + self.splitter.finish() if self.ended and not self.error else lines

    def __iter__(self) -> Iterator[bytes]:
        """Yield chunks of lines. A read error raises InputError after the readable part."""
        while not self.ended:
            yield self.read()
        if self.error:
            raise InputError(self.error)

    def _convert_to_json_lines(self, head: bytes, encoding: str) -> bytes:
        """Convert the entire JSON document to JSON lines, and return their first chunk."""
        chunks = [head]
        while not self.ended:
            chunks.append(self._read_bytes(CHUNK_BYTES))
        text = b"".join(chunks).decode(encoding, "replace")
        self._json_lines = io.BytesIO("\n".join(_iter_json_objects(text)).encode())
        return self._read_bytes(CHUNK_BYTES)

    def _read_bytes(self, size: int) -> bytes:
        if self._json_lines:
            chunk = self._json_lines.read(CHUNK_BYTES)
            self.ended = len(chunk) < CHUNK_BYTES
            return chunk
        try:
            raw, stream = self._streams = self._streams or self._open()
        except OSError as error:
            self._finish(f"cannot read {self.name}: {error.strerror}")
            return b""
        chunk, read_error = read_until_error(stream, size)
        if self._is_regular:
            self._offset = raw.tell()
        if read_error:
            reason = "the file is truncated" if isinstance(read_error, EOFError) else read_error
            self._finish(f"cannot read all of {self.name}: {reason}")
        elif len(chunk) < size:
            self._finish(None)
        return chunk

    def _open(self) -> tuple[io.BufferedReader, io.BufferedIOBase]:
        raw: io.BufferedReader[Any]
        if self._reopen_per_read:
            raw = io.BufferedReader(_ReopeningReader(self._path))
        else:
            raw = os.fdopen(os.dup(0), "rb") if self._is_standard_input else self._path.open("rb")
        return raw, open_decompressed(raw)

    def _finish(self, error: str | None) -> None:
        self.ended, self.error = True, error
        for stream in self._streams or ():
            stream.close()
        self._streams = None
