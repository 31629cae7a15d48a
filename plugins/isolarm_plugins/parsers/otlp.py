"""OpenTelemetry logs in OTLP JSON, as the Collector's file exporter writes them."""

import re
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw

from isolarm.api import Lines
from isolarm_plugins.parsers._logs.base import LogParser, measure_match_rate
from isolarm_plugins.parsers._logs.columns import Block, LogRecords
from isolarm_plugins.parsers._logs.pairs import assign_roles, scan_json

_LINE = re.compile(rb'\s*\{\s*"resourceLogs"')
_NULL = Raw(b"null")
_LEVELS = [None, *["debug"] * 8, *["info"] * 4, *["warning"] * 4, *["error"] * 4, *["fatal"] * 4]
"""Level names, indexed by severity number."""


class _Message(msgspec.Struct, rename="camel", gc=False):
    pass


class _Attribute(_Message):
    key: str
    value: dict[str, Raw] = {}
    """One entry, whose key is the type: `stringValue`, `intValue` and so on."""


class _LogRecord(_Message):
    time_unix_nano: str | int = 0
    observed_time_unix_nano: str | int | None = None
    severity_number: int | str = 0
    severity_text: str | None = None
    body: dict[str, Raw] = {}
    attributes: list[_Attribute] = []


class _Resource(_Message):
    attributes: list[_Attribute] = []


class _ScopeLogs(_Message):
    log_records: list[_LogRecord] = []


class _ResourceLogs(_Message):
    resource: _Resource = msgspec.field(default_factory=_Resource)
    scope_logs: list[_ScopeLogs] = []


class _Export(_Message):
    resource_logs: list[_ResourceLogs]


_DECODER = msgspec.json.Decoder(_Export)
_ENCODER = msgspec.json.Encoder()


class Otlp(LogParser):
    """OpenTelemetry logs, with one export request in JSON on each line. Attributes are fields."""

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        return 0.97 * measure_match_rate(lines, _LINE.match)

    def create_block(self, lines: Lines) -> Block:
        """Return a block with a flat JSON object for each log record in `lines`."""
        parts = []
        for line in lines.data.split(b"\n")[:-1]:
            try:
                parts.append(_ENCODER.encode_lines(list(_flatten_export(_DECODER.decode(line)))))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                parts.append(line + b"\n")
        return super().create_block(Lines(b"".join(parts), written=lines.written))

    def read(self, block: Block) -> LogRecords:
        return assign_roles(block, scan_json(block))


def _flatten_export(export: _Export) -> Iterator[dict[str, Any]]:
    for logs in export.resource_logs:
        resource = {a.key: value for a in logs.resource.attributes for value in a.value.values()}
        for scope in logs.scope_logs:
            for record in scope.log_records:
                time, number = record.time_unix_nano, record.severity_number
                has_number = isinstance(number, int) and 0 < number < len(_LEVELS)
                flat = {
                    "@timestamp": record.observed_time_unix_nano if time in (0, "0") else time,
                    "level_name": _LEVELS[int(number)] if has_number else record.severity_text,
                    "msg": next(iter(record.body.values()), _NULL),
                }
                attributes = {a.key: v for a in record.attributes for v in a.value.values()}
                yield {**flat, **attributes, **resource, **flat}
