"""What the name of a table's column, or of a JSON key, implies about its role."""

import functools
import re
from collections.abc import Iterable

TIME_NAMES = ("timestamp", "datetime", "date_time", "time", "ts", "time_stamp", "date", "ds", "t")
"""The conventional names of a time column, in order of preference."""
VALUE_NAMES = ("value", "val", "metric_value", "reading")
"""The names of the value column of a long table, which has one row for each metric."""
METRIC_NAMES = ("metric", "metric_name", "field", "variable", "kpi", "parameter", "measurement")
METRIC_NAMES_BESIDE_VALUE = (*METRIC_NAMES, "name", "series", "key", "item", "counter")

ZONE_NAMES = ("timezone", "time_zone", "tz", "utc_offset", "tz_offset", "gmt_offset")
"""The names of a column that holds each row's time zone."""

_DATE_FIELDS = re.compile(r"(year|yr|yyyy|yy)_(month|mon|mo|mm)_(day|dd|dy)(_|$)")
_SUBSECOND = re.compile(r"(tv_)?(ns|nsec|nanos|nanoseconds?|usec|micros|microseconds?)")
_WHOLE_SECONDS = re.compile(r"clock|(tv_|epoch_)?sec(ond)?s?|ss")
_TIME = re.compile(
    r"(^|_)(timestamp|datetime|time|date|ts|epoch|unix|day|when|zeit|datum|fecha)(_|$)|_at$|^(ds|t)$"
)
_IDENTIFIER = re.compile(
    r"(^|_)((item|host)?id|uuid|guid|pid)$|^(index|idx|row|rownum|no|nr|seq|table|unnamed_0|)$"
)
_NUMERIC_LABEL = re.compile(
    r"(?:^|[_.-])(?i:(?:item|host)?id|port|core|shard|partition|type)$|[a-z]I[dD]$"
)
_PER_ROW = re.compile(
    r"(?i)(?:^|[_.-])(?:(?:req|request|trace|span|event|session|row|user|order)[_.-]?id"
    r"|uuid|guid|pid|seq|timestamp|date)$"
)
_ENTITY = re.compile(
    r"(host|server|instance|node|machine|device|sensor|service|pod|container|cluster|region"
    r"|interface|mount|disk|site|entity|topic|queue|station|meter)(_?name|_?id)?|item_?id"
)
_FREE_TEXT = re.compile(r"(notes?|comments?|remarks?|message|msg|description|text|uuid|guid)")
_ATTRIBUTE = re.compile(
    r"(state|status|note|comment|description|error|reason|ur[il]|request|referr?er|agent|addr"
    r"|client|email|user|day|shift|month)s?$"
)


@functools.lru_cache(maxsize=16384)
def normalize_name(name: str) -> str:
    """Convert `name` to snake case: `Host Name`, `hostName` and `_host.name` give `host_name`."""
    lowered = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    return re.sub(r"[\W_]+", "_", lowered).strip("_")


def is_time_name(name: str) -> bool:
    return bool(_TIME.search(normalize_name(name)))


def has_date_fields(header: Iterable[str]) -> bool:
    """Return whether `header` starts with columns for the year, the month and the day."""
    return bool(_DATE_FIELDS.match(normalize_name(" ".join(header))))


def is_subsecond_name(name: str, seconds_name: str) -> bool:
    """Return whether `name` is the fraction of the time `seconds_name`, as `ns` is of `clock`."""
    name, seconds_name = normalize_name(name), normalize_name(seconds_name)
    is_fraction = _SUBSECOND.fullmatch(name) or name in ("msec", "millis", "millisecond")
    return bool(is_fraction and _WHOLE_SECONDS.fullmatch(seconds_name))


def is_identifier(name: str) -> bool:
    """Return whether `name` denotes a row number or an id rather than a measurement."""
    return name != "%" and bool(_IDENTIFIER.search(normalize_name(name)))


def is_numeric_label_name(name: str) -> bool:
    """Return whether numbers under the key `name` identify a series, as a port or a core does."""
    return bool(_NUMERIC_LABEL.search(name))


def is_per_row_name(name: str) -> bool:
    """Return whether the key `name` has a new value in each row, as a request id does."""
    return bool(_PER_ROW.search(name))


def is_entity_name(name: str) -> bool:
    """Return whether `name` denotes a label regardless of its values, as `host` does."""
    return bool(_ENTITY.fullmatch(normalize_name(name)))


def is_free_text_name(name: str) -> bool:
    """Return whether `name` rules out a label regardless of its values, as `comment` does."""
    return bool(_FREE_TEXT.fullmatch(normalize_name(name)))


def is_attribute_name(name: str) -> bool:
    """Return whether `name` probably describes a row and not its series, as `status` does."""
    return bool(_ATTRIBUTE.search(normalize_name(name)))
