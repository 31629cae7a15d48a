"""Time zone abbreviations and IANA names, and zones that are stated apart from a timestamp."""

import functools
import re
from datetime import timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

_ABBREVIATIONS_BY_HOURS = {
    -11: "SST",
    -10: "HST",
    -9: "AKST HDT",
    -8: "PST AKDT",
    -7: "MST PDT",
    -6: "MDT",
    -5: "EST CDT COT",
    -4: "EDT CLT VET",
    -3.5: "NST",
    -3: "ADT BRT CLST UYT",
    -2.5: "NDT",
    -2: "BRST",
    0: "Z UT UTC GMT WET",
    1: "CET MEZ WEST WAT",
    2: "CEST MESZ MEST EET SAST",
    3: "EEST MSK EAT IDT TRT",
    3.5: "IRST",
    4: "MSD SAMT",
    5: "PKT YEKT UZT",
    5.75: "NPT",
    6: "OMST",
    7: "WIB ICT KRAT NOVT",
    8: "SGT HKT AWST WITA MYT PHT IRKT",
    9: "JST KST WIT YAKT",
    9.5: "ACST",
    10: "AEST VLAT",
    10.5: "ACDT",
    11: "AEDT",
    12: "NZST",
    13: "NZDT",
}
OFFSET_MINUTES = {
    name: int(60 * hours)
    for hours, names in _ABBREVIATIONS_BY_HOURS.items()
    for name in names.split()
}
"""The UTC offset of each abbreviation that has one common meaning."""
AMBIGUOUS_HOURS = {"BST": (1, 6), "AST": (-4, 3), "CST": (-6, 8, -5), "IST": (5.5, 1, 2)}
"""The possible UTC offsets of the other abbreviations."""
DEFAULT_HOURS = {"BST": 1, "AST": -4}
"""Of those, the abbreviations to which the tz database gives only one meaning."""

ABBREVIATION_PATTERN = "|".join([*OFFSET_MINUTES, *AMBIGUOUS_HOURS])
IANA_PATTERN = (
    r"(?:Africa|America|Antarctica|Arctic|Asia|Atlantic|Australia|Brazil|Canada|Etc|Europe|Indian"
    r"|Mexico|Pacific|US)(?:/[A-Z][A-Za-z]*(?:[_-][A-Za-z]+)*){1,2}"
)
_OFFSET = re.compile(r"(?:(?:UTC|GMT) ?|\()([-+])(\d\d?)(?::?(\d\d))?(?:\)|(?![\d:]))")
_PERFMON_BIAS = re.compile(r"\(PDH-[CT]SV [\d.]+\).*\((-?\d{1,3})\)")
_WORD = re.compile(rf"{IANA_PATTERN}|[A-Za-z]{{3,}}")


@functools.cache
def list_zone_names() -> list[str]:
    """Return the names whose offset depends on the date or on the source's zone."""
    return [*AMBIGUOUS_HOURS, *sorted(available_timezones())]


def find_stated_zone(text: str) -> tzinfo | None:
    """Return the zone that a column name or a title states, as `Time (UTC+2)` does."""
    if bias := _PERFMON_BIAS.match(text):  # Windows adds the bias to local time to get UTC
        return timezone(timedelta(minutes=-int(bias[1])))
    words = _WORD.findall(text)
    for word in words:
        if "/" in word and word in list_zone_names() and not word.startswith("Etc/"):
            return ZoneInfo(word)
    if (offset := _OFFSET.search(text)) and int(offset[2]) <= 14:
        delta = timedelta(hours=int(offset[2]), minutes=int(offset[3] or 0))
        return timezone(-delta if offset[1] == "-" else delta)
    for word in words:
        # In lower case, most abbreviations are also ordinary words, such as `west` and `est`.
        name = "UTC" if word.lower().endswith(("utc", "gmt")) else word
        if name in OFFSET_MINUTES:
            return timezone(timedelta(minutes=OFFSET_MINUTES[name]))
    return None
