"""The timestamp grammar, which compiles shapes (every digit replaced by 0) to plans.

An input has few distinct shapes, so each is compiled once, in Python, and cached.
"""

import functools
import re
from typing import Literal, NamedTuple

import numpy as np

from isolarm.toolkit.timestamps import kernels, zone_names
from isolarm.util.arrays import Ints

Order = Literal["mdy", "dmy", "ymd"]
"""The field order of a date whose numbers are all short."""

_MONTH_NAMES = (
    "january jan januar jän janvier janv enero ene gennaio gen janeiro januari янв января",
    "february feb februar février févr fév febrero febbraio fevereiro fev februari фев февраля",
    "march mar märz mär mrz mars marzo março maart mrt мар марта",
    "april apr avril avr abril abr aprile апр апреля",
    "may mai mayo maggio mag maio mei maj мая май",
    "june jun juni juin junio giugno giu junho июн июня",
    "july jul juli juillet juil julio luglio lug julho июл июля",
    "august aug août agosto ago augustus авг августа",
    "september sep sept septembre septiembre settembre set setembro сен сентября",
    "october oct oktober okt octobre octubre ottobre ott outubro out окт октября",
    "november nov novembre noviembre novembro ноя ноября",
    "december dec dezember dez décembre déc diciembre dic dicembre dezembro дек декабря",
)
_MONTHS = {
    spelling.encode().decode("latin-1").lower(): month
    for month, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for spelling in (name, name.upper(), name.title())
}
"""The number of each month, by its name as `_decode_shape` decodes it."""

_NAME = rf"(?P<name>{'|'.join(sorted(_MONTHS, key=len, reverse=True))})\.?"
_WEEKDAY = r"(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?"
_DAY = r"(?P<day>00?)(?:st|nd|rd|th)?"
_HALF_DAY = r"(?P<half>[ap])\.?m\b\.?"
_OFFSET = r"(?P<sign>[-+])(?P<zone_hours>00?)(?::?(?P<zone_minutes>00))?"
_ZONE_NAMES = f"{zone_names.IANA_PATTERN}|{zone_names.ABBREVIATION_PATTERN}"
_ZONE_NAME = rf"(?P<zone>(?-i:{_ZONE_NAMES}|z))(?![a-z])"
_ZONE = rf"(?: ?{_ZONE_NAME})?(?: ?{_OFFSET}(?!0)(?-i: [A-Z]{{2,3}}[TCK]\b)?)?"
_ZONE_COMMENT = r"(?:\[[\w/]+\]| \([a-z ]+\))?"
_FRACTION = r"(?:(?P<mark>[.,:])(?P<fraction>0{1,9})0*)?"
_SECONDS = rf"(?:(?P=colon)(?P<second>00?){_FRACTION})?"
_CLOCK = rf"(?P<hour>00?)(?P<colon>[:.-])(?P<minute>00?){_SECONDS}(?: *{_HALF_DAY})?{_ZONE}"
_COMPACT_CLOCK = rf"(?P<hour>00)(?P<minute>00)(?:(?P<second>00){_FRACTION})?{_ZONE}"
_SPLIT_CLOCK = (  # the cells of several columns, joined by spaces
    rf"(?P<hour>00?) (?P<minute>00?)(?: (?P<second>00?){_FRACTION})?(?: {_HALF_DAY})?{_ZONE}"
)
_JOINER = r"(?:,? +(?:at |- |@ )?|::|[T_:,@/-])"

_DATES = (
    r"(?P<year>0000)(?P<slash>[-/. _])(?P<month>00?)(?P=slash)(?P<day>00?)",
    r"(?P<first>00?)(?P<slash>[-/.]) ?(?P<next>00?)(?P=slash) ?(?P<year>0000|00)",
    rf"{_DAY}[-/. ]*{_NAME}[-/, ]*(?P<year>0000|00(?!:00(?!:00:0)))",  # not 14 Nov 07:01:22
    rf"{_NAME}[-/ ]+{_DAY}[-/, ]+(?P<year>0000)",
    rf"(?P<year>0000)[-/. ]{_NAME}[-/ ]{_DAY}",
    r"(?P<year>0000)-+(?P<month>00?)-+(?P<day>00?)-+(?= |$)",  # 2027年1月2日, after `_decode_shape`
    r"(?P<year>0000)(?P<month>00)(?P<day>00)",
)
_YEARLESS_DATES = (
    rf"{_NAME}[-/ ]*{_DAY}",
    rf"{_DAY}[-/. ]*{_NAME}",
    r"(?P<first>00?)[-/.](?P<next>00?)\.?",
    r"(?P<month>00)(?P<day>00)",
)
_SHORT_DATE = r"(?P<year>00)(?P<month>00)(?P<day>00)"
_STAMPS = (
    rf"{_YEARLESS_DATES[0]} +{_CLOCK} (?P<year>0000)",
    rf"{_ZONE_NAME} {_YEARLESS_DATES[0]} +(?P<hour>00):(?P<minute>00):(?P<second>00)",
    *(date + _JOINER + _CLOCK for date in (*_DATES, _SHORT_DATE)),
    *(date + r"(?:,? +|[T@])" + _CLOCK for date in _YEARLESS_DATES),
    rf"{_DATES[0]}[T _-]{_COMPACT_CLOCK}",
    rf"{_DATES[-1]}[T :_-]?{_COMPACT_CLOCK}",
    rf"{_SHORT_DATE}[T _-](?=0{{6}}){_COMPACT_CLOCK}",
    r"(?P<epoch>0{10})(?P<fraction>(?:000){1,3})(?:\.0+)?",
    rf"(?P<epoch>0{{9,10}}){_FRACTION}",
)
_CELLS = (
    *(date + _ZONE for date in _DATES),
    *(date + rf"[T ](?P<hour>00?)(?: *{_HALF_DAY})?{_ZONE}" for date in _DATES[:-1]),
    *(rf"{date} {clock}" for date in _DATES for clock in (_SPLIT_CLOCK, _COMPACT_CLOCK)),
    rf"{_DATES[-1]} (?P<hour>00?){_ZONE}",
    *(rf"{_CLOCK}(?:,? |,){date}" for date in _DATES[:4]),
    r"(?P<year>0000)[-/](?P<month>00)",
    rf"{_NAME}[- ](?P<year>0000)",
)
_CLOCK_ALONE = rf"(?=00:00:00(?!:00:)){_CLOCK}"
_UPTIME = r"(?<=^\[) *(?P<uptime>)(?P<epoch>0{1,8})\.(?P<fraction>0{6})$"
_REPLACEMENTS = {"\u202f": " ", "\u00a0": " ", **dict.fromkeys("年月日", "-")}
"""Replacements for each byte of no-break spaces and the CJK year, month and day signs."""

_DIRECTIVES = {
    "Y": "(?P<year>0000)",
    "y": "(?P<year>00)",
    "m": "(?P<month>00?)",
    "M": "(?P<minute>00?)",
    "S": "(?P<second>00?)",
    "f": "(?P<fraction>0{1,9})",
    "s": "(?P<epoch>0{1,10})",
    "p": _HALF_DAY,
    "z": f"(?:(?P<zone>Z)|{_OFFSET})",
    "Z": f"(?P<zone>{zone_names.IANA_PATTERN}|[a-z]{{1,5}})",
    "%": "%",
    **dict.fromkeys("de", " ?(?P<day>00?)"),
    **dict.fromkeys("HI", " ?(?P<hour>00?)"),
    **dict.fromkeys("bB", _NAME),
    **dict.fromkeys("aA", _WEEKDAY),
}
_DIGIT_ROWS = {
    "year": kernels.YEAR,
    "month": kernels.MONTH,
    "day": kernels.DAY,
    "hour": kernels.HOUR,
    "minute": kernels.MINUTE,
    "second": kernels.SECOND,
    "fraction": kernels.FRACTION,
    "epoch": kernels.EPOCH,
    "zone_hours": kernels.ZONE_HOURS,
    "zone_minutes": kernels.ZONE_MINUTES,
}
# A time in a line follows a separator, glog's level letter, or Zabbix's process id.
_BOUNDARY = r"""(?:(?<![^\s\[(<>|="',;*])|(?<=^[IWEF])(?=0{4})|(?<=0:)(?=0{8}:))"""
_WORD = r"[A-Z]?[a-z]+[:,]? "
# Prefixes that show a time to be part of the message. Weak kinds need less evidence.
_PROSE = rf"{_WORD}(?:.* )?{_WORD}"
_NO_HEADER = {kernels.UNIX: _WORD, kernels.DATELESS: r"\s*\S+\s+[^\s\[]"}


class Layout(NamedTuple):
    plan: Ints
    ambiguous: bool = False
    """Whether the plan depends on the order of day and month."""


_NO_LAYOUT = Layout(np.zeros((kernels.PLAN_ROWS, 3), np.int64))


@functools.cache
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    return re.compile(pattern, re.IGNORECASE)


def convert_format(time_format: str) -> str:
    """Translate a strptime format to a regex over shapes. Raise ValueError if it is invalid."""

    if time_format == "clock":
        return _CLOCK

    def convert_token(token: re.Match[str]) -> str:
        if token[1] is None:
            return r"\s+" if token[0].isspace() else re.escape(re.sub(r"\d", "0", token[0]))
        if token[1] not in _DIRECTIVES:
            supported = " ".join(f"%{code}" for code in sorted(_DIRECTIVES, key=str.lower))
            raise ValueError(f"{token[0]} is not one of %F %T {supported}")
        return _DIRECTIVES[token[1]]

    expanded = time_format.replace("%F", "%Y-%m-%d").replace("%T", "%H:%M:%S")
    pattern = re.sub(r"%-?(.?)|\s+|.", convert_token, expanded)
    try:
        parts = _compile_pattern(pattern).groupindex
    except re.error:
        raise ValueError(f"{time_format!r} repeats a field of the time") from None
    if not parts:
        raise ValueError(f"{time_format!r} is not a format such as %d/%m/%Y %H:%M")
    return pattern


@functools.lru_cache(maxsize=4096)
def find_cell_layout(shape: bytes, order: Order, pattern: str | None) -> Layout:
    """Return the layout of a `shape` that consists of a timestamp alone."""
    text = _decode_shape(shape)
    if "0" in text:
        for body in [pattern] if pattern else (*_STAMPS, *_CELLS):
            full_pattern = rf"""[\s"'\[]*(?:{_WEEKDAY},? +)?{body}{_ZONE_COMMENT}[\s"'\]]*"""
            if match := _compile_pattern(full_pattern).fullmatch(text):
                return _build_layout(match, order, kernels.UNIX)
    return _NO_LAYOUT


@functools.lru_cache(maxsize=4096)
def find_head_layout(shape: bytes, order: Order, pattern: str | None) -> Layout:
    """Return the layout of the timestamp near the end of a line's head."""
    text = _decode_shape(shape)
    matches: list[re.Match[str]] = []
    for body in [pattern] if pattern else (*_STAMPS, _CLOCK_ALONE, _UPTIME):
        regex = _compile_pattern(rf"{_BOUNDARY}(?:{_WEEKDAY},? +)?{body}(?![0a-z])")
        matches += regex.finditer(text)
    if not matches:
        return _NO_LAYOUT
    last = max(match.start() for match in matches)
    match = min((match for match in matches if match.end() > last), key=re.Match.start)
    if re.match(_NO_HEADER.get(_get_kind(match), _PROSE), text[: match.start()]):
        return _NO_LAYOUT
    return _build_layout(match, order, kernels.UNIX_CANDIDATE)


def _decode_shape(shape: bytes) -> str:
    """Decode `shape` to one character for each byte, so that offsets stay valid."""
    for sign, replacement in _REPLACEMENTS.items():
        shape = shape.replace(sign.encode(), replacement.encode() * len(sign.encode()))
    return shape.decode("latin-1")


def _get_kind(match: re.Match[str]) -> int:
    parts = match.re.groupindex.keys()
    if "epoch" in parts:
        return kernels.UPTIME if "uptime" in parts else kernels.UNIX
    if "year" in parts:
        return kernels.DATED
    return kernels.YEARLESS if parts & {"day", "first"} else kernels.DATELESS


def _build_layout(match: re.Match[str], order: Order, epoch_kind: int) -> Layout:
    fields = {name: text for name, text in match.groupdict().items() if text}
    spans = {name: match.span(name) for name in fields}
    if ambiguous := "first" in fields:
        first, second = spans["first"], spans["next"]
        if order == "ymd" and len(fields["first"]) == len(fields.get("year", "")) == 2:
            spans.update(year=first, month=second, day=spans["year"])
        elif order == "dmy":
            spans.update(day=first, month=second)
        else:
            spans.update(month=first, day=second)

    plan = np.zeros_like(_NO_LAYOUT.plan)
    for name in spans.keys() & _DIGIT_ROWS.keys():
        plan[_DIGIT_ROWS[name], :2] = spans[name]
    constants = plan[:, 2]
    constants[kernels.KIND] = epoch_kind if _get_kind(match) == kernels.UNIX else _get_kind(match)
    constants[[kernels.START, kernels.END]] = match.span()
    constants[kernels.YEAR] = 2000 if len(fields.get("year", "")) == 2 else 0
    constants[kernels.DAY] = 0 if "day" in spans else 1
    if "month" not in spans:
        constants[kernels.MONTH] = _MONTHS[fields.get("name", "jan").lower()]
    # After a colon the fraction is in milliseconds, which some writers do not zero-pad.
    min_digits = 3 if fields.get("mark") == ":" else 0
    constants[kernels.FRACTION_SCALE] = 10 ** max(len(fields.get("fraction", "")), min_digits)
    if "half" in fields:
        constants[kernels.HALF_DAY] = kernels.PM if fields["half"] in "pP" else kernels.AM
    zone = fields.get("zone", "")
    if "sign" in fields:
        is_west = fields["sign"] == ("+" if zone == "Etc/GMT" else "-")  # Etc/GMT+3 is UTC-3
        constants[kernels.ZONE_SIGN] = -1 if is_west else 1
    elif (minutes := zone_names.OFFSET_MINUTES.get(zone.upper())) is not None:
        constants[kernels.ZONE_SIGN] = -1 if minutes < 0 else 1
        constants[kernels.ZONE_MINUTES] = abs(minutes)
    elif zone and zone in zone_names.list_zone_names():
        constants[kernels.ZONE_NAME] = 1 + zone_names.list_zone_names().index(zone)
    return Layout(plan, ambiguous)
