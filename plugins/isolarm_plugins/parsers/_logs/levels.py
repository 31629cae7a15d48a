"""The names and numbers of log levels."""

from collections.abc import Mapping

import numpy as np

from isolarm.api import Ints, Level
from isolarm.toolkit.spans import Bytes, decode_spans, factorize_spans

LEVEL_KEYS = ("level", "severity", "lvl", "levelname", "loglevel", "log_level", "log.level", "@l")
"""The usual keys of a level, in lower case."""

_NAMES = {
    Level.DEBUG: "debug trace verbose fine finer finest dbg trc vrb dbug trce debg debu trac",
    Level.INFO: "info information informational notice note noti log inf",
    Level.WARNING: "warning warn wrn",
    Level.ERROR: "error err severe fail eror erro",
    Level.CRITICAL: "critical crit fatal panic dpanic alert emerg emergency emer ftl fata pani crt",
}
WORDS = {word: level for level, words in _NAMES.items() for word in words.split()}
LETTERS = {
    **dict.fromkeys("vd", Level.DEBUG),
    **{"i": Level.INFO, "w": Level.WARNING, "e": Level.ERROR, "f": Level.CRITICAL},
}
SEVERITIES = [*[Level.CRITICAL] * 3, Level.ERROR, Level.WARNING, *[Level.INFO] * 2, Level.DEBUG]
"""Levels indexed by syslog severity."""

_TENS = [Level.DEBUG, Level.DEBUG, Level.INFO, Level.WARNING, Level.ERROR, Level.CRITICAL]
_LEVELS_BY_NAME = {
    **WORDS,
    **LETTERS,
    **dict.fromkeys(
        ("config", "silly", *(f"debug{number}" for number in range(1, 6))), Level.DEBUG
    ),
    **dict.fromkeys(("success", "http", "system", "default"), Level.INFO),
    **dict.fromkeys(("exception", "failure"), Level.ERROR),
    # Severity 0 is omitted, since other loggers use 0 for "info". Tens are pino's and Bunyan's.
    **{str(number): level for number, level in enumerate(SEVERITIES) if number},
    **{str(10 * number): level for number, level in enumerate(_TENS, 1)},
}


def read_level_words(data: bytes, spans: Ints) -> Bytes:
    """Like `read_levels`, but numbers and letters are not levels."""
    codes, uniques = factorize_spans(data, spans)
    levels = [WORDS.get(name.lower(), Level.UNKNOWN) for name in decode_spans(data, uniques)]
    return np.array(levels, np.uint8)[codes]


def read_levels(data: bytes, spans: Ints, meanings: Mapping[str, Level] = {}) -> Bytes:
    """Return the level that each span names. `meanings` adds to and overrides the usual names."""
    codes, uniques = factorize_spans(data, spans)
    names = (name.strip().lower() for name in decode_spans(data, uniques))
    levels = [meanings.get(name) or _LEVELS_BY_NAME.get(name, Level.UNKNOWN) for name in names]
    return np.array(levels, np.uint8)[codes]
