"""Parsing of an export's times, whose order of day and month depends on the writer's locale."""

import time

import numpy as np

from isolarm.api import Floats, Ints
from isolarm.toolkit.timestamps import AmbiguousDatesError, TimeReader

_RECENT_SECONDS = 2 * 86400


def read_times(reader: TimeReader, data: bytes, spans: Ints, mtime: float | None) -> Floats:
    """Parse times. Accept an ambiguous date only in an order that puts it close to `mtime`."""
    reader.strict = True
    try:
        return reader.read(data, spans, mtime)
    except AmbiguousDatesError:
        reader.strict = False
        times = reader.read(data, spans, mtime)
        if not (np.abs(times - (mtime or time.time())) < _RECENT_SECONDS).any():
            raise
        return times
