"""Masked, bounded excerpts of log text."""

from isolarm.api import Ints
from isolarm.engine.logs.settings import MeasureSettings

# Bytes read past `max_length`, so that a secret which crosses the limit is still masked.
_READ_AHEAD_BYTES = 600


def make_excerpt(data: bytes, span: Ints, settings: MeasureSettings, max_length: int = 400) -> str:
    """Return `span` of `data` as one masked line of at most `max_length` characters."""
    start, end = span.tolist()
    stop = min(end, start + max_length + _READ_AHEAD_BYTES)
    text = settings.mask_text(data[start:stop].decode(errors="replace")).strip()
    if stop < end:
        text = text.rpartition(" ")[0] or text
    return text if stop == end and len(text) <= max_length else text[: max_length - 1] + "…"
