"""Splits a byte stream into frames, and rewrites each frame as one line."""

from collections.abc import Callable

import numpy as np

from isolarm.toolkit.simd import WIDTH, find_lowest_bit, match_range
from isolarm.toolkit.spans import Bytes
from isolarm.util.jit import kernel_with
from isolarm_plugins.sources._network.libc import memmove

_NUL, _NEWLINE, _RETURN, _SPACE, _ZERO, _NINE, _LESS_THAN = b"\0\n\r 09<"
_MAX_COUNT_DIGITS = 9
_PREFIX_BYTES = 4
"""The size of a little-endian length prefix. Below 16 MiB its last byte is NUL, unlike text."""
_SKIP_LINE = -1


class FrameDecoder:
    """Decodes lines or, with `is_syslog`, any mix of octet-counted and LF or NUL ended frames.

    With `allow_prefix`, a frame may also be a length prefix followed by a packet of lines.
    """

    def __init__(
        self,
        is_syslog: bool,
        max_frame: int,
        drop: Callable[[str, int], None],
        allow_prefix: bool = False,
    ) -> None:
        self._allow_prefix = allow_prefix
        self._is_syslog, self._max_frame, self._record_drop = is_syslog, int(max_frame), drop
        self._partial = b""
        self._skip = 0
        """The bytes of an oversized frame that remain to be discarded, or `_SKIP_LINE`."""

    def feed(self, chunk: bytes) -> memoryview:
        """Return the frames that `chunk` completes, as lines."""
        data = np.frombuffer(bytearray().join((self._partial, chunk)), np.uint8)
        output_size, consumed_size, self._skip, oversized_count = _decode_frames(
            data, self._is_syslog, self._allow_prefix, self._max_frame, self._skip
        )
        self._partial = data[consumed_size:].tobytes()
        self._record_drop("max_frame", oversized_count)
        return data[:output_size].data

    def finish(self, is_clean_close: bool) -> bytes:
        """Return an unterminated last line after a clean close. Drop any other partial frame."""
        count, _, message = self._partial.partition(b" ")
        is_counted = self._is_syslog and count.isdigit() and message.startswith(b"<")
        is_counted |= self._allow_prefix and b"\0" in self._partial[:_PREFIX_BYTES]
        if self._partial and is_clean_close and not is_counted:
            return bytes(self.feed(b"\n"))
        self._record_drop("cut_short", 1 if self._partial else 0)
        return b""


@kernel_with(_nrt=False, forceinline=True)
def _find_frame_end(data: Bytes, start: int, terminator: int) -> int:
    """Return the index of the first LF or `terminator` from `start`, or the length of `data`."""
    for offset in range(start, len(data), WIDTH):
        mask = match_range(data, offset, len(data), _NEWLINE, _NEWLINE)
        mask |= match_range(data, offset, len(data), terminator, terminator)
        if mask:
            return offset + find_lowest_bit(mask)
    return len(data)


# This runs on the event loop, where reacquiring the GIL would take longer than the work.
@kernel_with(nogil=False, _nrt=False)
def _decode_frames(
    data: Bytes, is_syslog: bool, allow_prefix: bool, max_frame: int, skip: int
) -> tuple[int, ...]:
    """Rewrite the frames in `data` as lines, in place.

    Return the bytes written, the bytes consumed, the new `skip`, and the count of oversized frames.
    """
    base, size = int(np.int64(data.ctypes.data)), len(data)
    offset = output_size = oversized_count = 0
    while offset < size:
        if skip > 0:
            offset, skip = min(offset + skip, size), max(offset + skip - size, 0)
            continue
        start, count = offset, 0
        while is_syslog and skip == 0 and start < min(size, offset + _MAX_COUNT_DIGITS):
            if not _ZERO <= data[start] <= _NINE:
                break
            count = count * 10 + data[start] - _ZERO
            start += 1
        if count and start + 1 >= size and (start == size or data[start] == _SPACE):
            break  # more input will show whether the digits are an octet count
        may_have_prefix = allow_prefix and skip == 0
        if may_have_prefix and offset + _PREFIX_BYTES > size:
            break
        if may_have_prefix and data[offset + _PREFIX_BYTES - 1] == _NUL:
            start = offset + _PREFIX_BYTES
            for index in range(_PREFIX_BYTES):
                count += int(data[offset + index]) * (1 << (8 * index))
            if count > max_frame:
                offset, skip, oversized_count = start, count, oversized_count + 1
                continue
            if start + count > size:
                break
            offset = start + count
            end = offset - 1 if count and data[offset - 1] == _NEWLINE else offset
        elif count and data[start] == _SPACE and data[start + 1] == _LESS_THAN:
            start += 1
            if count > max_frame:
                offset, skip, oversized_count = start, count, oversized_count + 1
                continue
            if start + count > size:
                break
            end = offset = start + count
            while data[end - 1] == _NEWLINE or data[end - 1] == _NUL:
                end -= 1
            message = data[start:end]
            for index in range(len(message)):
                is_break = (message[index] == _NEWLINE) | (message[index] == _RETURN)
                message[index] = _SPACE if is_break else message[index]
        else:
            start, end = offset, _find_frame_end(data, offset, _NUL if is_syslog else _NEWLINE)
            if skip or end - start > max_frame:
                oversized_count += skip == 0
                offset, skip = min(end + 1, size), _SKIP_LINE if end == size else 0
                continue
            if end == size:
                break
            offset = end + 1
        if end > start or not is_syslog:
            if output_size != start:
                memmove(base + output_size, base + start, end - start)
            output_size += end - start + 1
            data[output_size - 1] = _NEWLINE
    return output_size, offset, skip, oversized_count
