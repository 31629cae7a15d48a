"""Configures the daemon's own log: text on a terminal, JSON otherwise, and rate limited."""

import contextlib
import io
import logging
import os
import sys
import syslog
import time
from collections import Counter
from functools import partial

import structlog
from structlog.processors import JSONRenderer, TimeStamper, add_log_level, format_exc_info
from structlog.typing import EventDict, Processor

from isolarm.util.masking import to_printable

MAX_REPEATS_PER_MINUTE = 20

_PRIORITIES = {
    "debug": syslog.LOG_DEBUG,
    "info": syslog.LOG_INFO,
    "warning": syslog.LOG_WARNING,
    "error": syslog.LOG_ERR,
    "critical": syslog.LOG_CRIT,
}


class _RateLimiter:
    def __init__(self) -> None:
        self._minute = 0
        self._counts: Counter[str] = Counter()
        self._suppressed_counts: Counter[str] = Counter()

    def __call__(self, _logger: object, _level: str, entry: EventDict) -> EventDict:
        if (minute := int(time.monotonic() // 60)) != self._minute:
            self._minute = minute
            self._counts.clear()
        event = entry["event"]
        self._counts[event] += 1
        if self._counts[event] > MAX_REPEATS_PER_MINUTE:
            self._suppressed_counts[event] += 1
            raise structlog.DropEvent
        if suppressed_count := self._suppressed_counts.pop(event, 0):
            entry["suppressed_count"] = suppressed_count
        return entry


class _LibraryHandler(logging.Handler):
    """Forwards libraries' warnings without text arguments, which may contain a secret URL."""

    def emit(self, record: logging.LogRecord) -> None:
        error_type = record.exc_info and record.exc_info[0]
        structlog.get_logger().warning(
            "library warning",
            library=record.name,
            message=_format_without_text(record).partition("\n")[0],
            error=error_type.__name__ if error_type else None,
        )


def _format_without_text(record: logging.LogRecord) -> str:
    def mask_value(value: object) -> object:
        return value if isinstance(value, int | float) else "***"

    if not record.args:
        return str(record.msg)
    arguments: object = tuple(map(mask_value, record.args))
    if not isinstance(record.args, tuple):
        arguments = {name: mask_value(value) for name, value in record.args.items()}
    try:
        return str(record.msg) % arguments
    except (TypeError, ValueError, KeyError):
        return str(record.msg)


def _is_stderr_journal() -> bool:
    """Return whether stderr is the journal, which reads a line's priority from a `<N>` prefix."""
    with contextlib.suppress(OSError):
        status = os.fstat(2)
        return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"
    return False


class _JournalErrorStream(io.TextIOWrapper):
    """Gives error priority to what bypasses the log, such as a config error or a traceback."""

    _is_line_start = True

    def write(self, text: str) -> int:
        for line in io.StringIO(text):
            super().write(f"<{syslog.LOG_ERR}>{line}" if self._is_line_start else line)
            self._is_line_start = line.endswith("\n")
        return len(text)


def configure_stderr() -> None:
    if _is_stderr_journal():
        buffer = io.BufferedWriter(io.FileIO(2, "w", closefd=False))
        sys.stderr = _JournalErrorStream(buffer, errors="backslashreplace", line_buffering=True)


class _StderrLogger:
    """Drops a line that cannot be written, as on a full disk, instead of raising."""

    def __init__(self, is_journal: bool) -> None:
        for level, priority in _PRIORITIES.items():
            setattr(self, level, partial(self._write, f"<{priority}>" if is_journal else ""))

    def _write(self, prefix: str, line: str) -> None:
        with contextlib.suppress(OSError):
            os.write(sys.stderr.fileno(), f"{prefix}{line}\n".encode(errors="replace"))


def _sanitize_entry(_logger: object, _level: str, entry: EventDict) -> EventDict:
    return {key: to_printable(x) if isinstance(x, str) else x for key, x in entry.items()}


def configure_logging() -> None:
    processors: list[Processor] = [_RateLimiter(), add_log_level]
    if sys.stderr.isatty():
        formatter = structlog.dev.plain_traceback  # The rich formatter prints local variables.
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=formatter, sort_keys=False)
        processors += [TimeStamper("%H:%M:%S", utc=False), _sanitize_entry, renderer]
    else:
        processors += [TimeStamper("iso"), format_exc_info, JSONRenderer()]
    logger = _StderrLogger(_is_stderr_journal())
    structlog.configure(processors, logger_factory=lambda *_: logger)
    logging.basicConfig(handlers=[_LibraryHandler()], level=logging.WARNING)
