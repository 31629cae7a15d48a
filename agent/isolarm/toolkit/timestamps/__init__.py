"""Vectorized timestamp parsing, with automatic detection of the layout.

A timestamp's shape is its text with every digit replaced by 0. `layouts` compiles each distinct
shape to a plan, which gives the offsets of its fields, and `kernels` applies the plans.
"""

import copy
import re
import time
from collections.abc import Callable
from datetime import tzinfo
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
from pydantic import field_validator

from isolarm.api.options import Options
from isolarm.api.plugins import InputError
from isolarm.toolkit.spans import Flags, as_array, decode_spans, factorize_spans, parse_numbers
from isolarm.toolkit.timestamps import kernels, layouts, zone_names
from isolarm.toolkit.timestamps.dateless import DatelessResolver
from isolarm.toolkit.timestamps.kernels import DAY_SECONDS, ParsedTimes
from isolarm.toolkit.timestamps.layouts import Layout, Order
from isolarm.toolkit.timestamps.zones import LocalTimeConverter, get_utc_offset
from isolarm.util.arrays import Floats, Ints

_LayoutFinder = Callable[[bytes, Order, str | None], Layout]

_NUMERIC_FORMATS = ("unix", "spreadsheet")
SPREADSHEET_DAYS = (25_569, 73_050)
"""The spreadsheet serial dates of 1970 and 2100."""
_MAX_SECONDS = 7e9
_ZONE_STEP_SECONDS = 900
_FORMATTED_EPOCH = re.compile(r"[1-3](?:[.,]\d+[eE]\+?\d\d?|(?:[,.' ]\d{3}){3,6})")
_MAX_CANDIDATES_PER_LINE = 3
_WEAK_KINDS = (kernels.UNIX_CANDIDATE, kernels.DATELESS, kernels.UPTIME)
"""Kinds that a message can start with by coincidence: a long number, or a time of day."""
_ORDERS: dict[bool | None, list[Order]] = {
    None: ["mdy", "dmy", "ymd"],
    True: ["dmy"],
    False: ["mdy", "ymd"],
}


class AmbiguousDatesError(InputError):
    """The dates are equally valid with the day or the month first."""

    def __init__(self, text: str) -> None:
        self.reason = f"cannot tell whether {text!r} has the day or the month first"
        super().__init__(f"{self.reason}; set day_first to true or false in the format's options")


class TimeState(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """The saved state of a `TimeReader`."""

    orders: list[Order]
    is_order_guessed: bool
    timed_balance: int
    recent_runs: list[tuple[float, int]]
    dateless: DatelessResolver


class TimeReader:
    """Parses the timestamps of one input, in order.

    If the order of day and month is ambiguous, a `strict` reader raises AmbiguousDatesError. Any
    other takes the order that gives the time nearest to the input's modification time. A `strict`
    reader also raises InputError for an abbreviation, such as CST, that `zone` does not resolve.
    """

    def __init__(
        self,
        zone: tzinfo,
        format: str | None = None,
        day_first: bool | None = None,
        strict: bool = False,
    ) -> None:
        self._zone, self._format, self.strict = zone, format, strict
        self._pattern = _to_pattern(format)
        self._orders = _ORDERS[day_first]
        """The date orders that are still possible, with the one in use first."""
        self._is_order_guessed = False
        self._timed_balance = 0
        """4 times the number of lines that had a time, minus the number of all lines."""
        self.zone_error: str | None = None
        """Why `zone` was applied to a time that states another zone, if that has happened."""
        self._converter = LocalTimeConverter(zone)
        self._dateless = DatelessResolver(None, None, 0.0)

    def read(self, data: bytes, spans: Ints, mtime: float | None = None) -> Floats:
        """Return Unix seconds for each span, or NaN. `mtime` supplies a missing year or date."""
        if self._format == "unix":
            seconds = parse_numbers(data, spans)
            return np.where(np.abs(seconds) < _MAX_SECONDS, seconds, np.nan)
        if self._format == "spreadsheet":
            days = parse_numbers(data, spans) - SPREADSHEET_DAYS[0]
            local_times = np.round(days * DAY_SECONDS, 3)
            local_times[~(np.abs(local_times) < _MAX_SECONDS)] = np.nan
            return self._to_unix(local_times, np.full(len(local_times), np.nan))
        spans = np.ascontiguousarray(spans)
        parsed = self._parse(data, spans, layouts.find_cell_layout, mtime)
        times = self._to_unix(parsed.local_times, parsed.offsets)
        failed = np.flatnonzero(np.isnan(times) & (spans[:, 1] - spans[:, 0] > 10))
        if len(failed) and not self._pattern:
            times[failed] = list(map(_parse_formatted_epoch, decode_spans(data, spans[failed])))
        return times

    def find(self, data: bytes, lines: Ints, mtime: float | None = None) -> tuple[Floats, Ints]:
        """Return the time in each line's header, and its span.

        A line without a time gets NaN and an empty span at its start.
        """
        starts, all_lines = lines[:, :1], lines
        spans = np.column_stack([starts, starts])
        local_times, offsets = np.empty((2, len(lines)))
        is_weak = np.zeros(len(lines), np.bool_)
        rows, heads = np.arange(len(lines)), spans.copy()
        for _ in range(_MAX_CANDIDATES_PER_LINE):
            run_heads, runs = _extend_heads(data, lines, heads)
            parsed = self._parse(data, run_heads, layouts.find_head_layout, mtime)
            kernels.broadcast_runs(parsed, runs, heads, rows, (local_times, offsets, spans))
            weak = (parsed.plans[:, kernels.KIND, 2:] == _WEAK_KINDS).any(axis=1)
            if weak.any():
                is_weak[rows] = weak[parsed.plan_indices][runs]
            missed = np.isnan(parsed.local_times) & (run_heads[:, 1] > run_heads[:, 0])
            if not missed.any():
                break
            retry = np.flatnonzero(missed[runs])
            rows, lines, heads = rows[retry], lines[retry], heads[retry]
        rejected = self._reject_rare_times(~np.isnan(local_times), np.flatnonzero(is_weak))
        local_times[rejected], spans[rejected] = np.nan, starts[rejected]
        if len(epoch_rows := np.flatnonzero(is_weak & (offsets == 0) & ~np.isnan(local_times))):
            epoch_lines, epochs = all_lines[epoch_rows], local_times[epoch_rows]
            spans[epoch_rows, 1] = self._skip_repeats(data, epoch_lines, spans[epoch_rows], epochs)
        return self._to_unix(local_times, offsets), spans

    def set_date(self, midnight: float) -> None:
        """Put the next time of day, read without an `mtime`, on the local day of `midnight`."""
        self._dateless = DatelessResolver.from_midnight(midnight)
        self._converter.recent_runs = []

    def save(self) -> TimeState:
        runs, dateless = list(self._converter.recent_runs), copy.copy(self._dateless)
        return TimeState(self._orders, self._is_order_guessed, self._timed_balance, runs, dateless)

    def restore(self, state: TimeState) -> None:
        """Continue from `state`. A configured `day_first` overrides the saved orders."""
        self._orders = [order for order in state.orders if order in self._orders] or self._orders
        self._is_order_guessed, self._timed_balance = state.is_order_guessed, state.timed_balance
        self._converter.recent_runs, self._dateless = state.recent_runs, state.dateless

    def _skip_repeats(self, data: bytes, lines: Ints, spans: Ints, times: Floats) -> Ints:
        """Return the ends of `spans`, extended over a date that repeats the Unix time."""
        heads = spans.copy()
        _extend_heads(data, lines, heads)
        reader = TimeReader(self._zone)
        dates = reader._apply_plans(data, heads, layouts.find_head_layout, float(times.max()))
        same = (dates.local_times - times + 1) % _ZONE_STEP_SECONDS < 3
        ends = heads[:, 0] + dates.plans[dates.plan_indices, kernels.END, 2]
        return np.where(same, ends, spans[:, 1])

    def _reject_rare_times(self, timed: Flags, rows: Ints) -> Ints:
        """Return those of `rows` up to which at most a quarter of the lines had a time."""
        if len(rows):
            rows = rows[self._timed_balance + 4 * np.cumsum(timed)[rows] <= rows]
        self._timed_balance += 4 * int(np.count_nonzero(timed)) - len(timed)
        return rows

    def _parse(
        self, data: bytes, spans: Ints, find_layout: _LayoutFinder, mtime: float | None
    ) -> ParsedTimes:
        now = time.time() if mtime is None else mtime
        local_now = now + get_utc_offset(self._zone, now)
        parsed = self._apply_plans(data, spans, find_layout, local_now)
        kinds, local_times = parsed.plans[:, kernels.KIND, 2], parsed.local_times
        for kind, resolve, reference in (
            (kernels.DATELESS, self._dateless.resolve_clocks, local_now),
            (kernels.UPTIME, self._dateless.resolve_uptimes, now),
        ):
            if kind not in kinds:
                continue
            if (rows := (kinds[parsed.plan_indices] == kind) & (local_times >= 0)).any():
                local_times[rows] = resolve(local_times[rows], mtime, reference)
        name_codes = parsed.plans[:, kernels.ZONE_NAME, 2]
        for code in set(name_codes.tolist()) - {0}:
            if (rows := (name_codes[parsed.plan_indices] == code) & ~np.isnan(local_times)).any():
                name = zone_names.list_zone_names()[code - 1]
                parsed.offsets[rows] = self._compute_offsets(name, local_times[rows])
        return parsed

    def _compute_offsets(self, zone_name: str, local_times: Floats) -> Floats | float:
        """Return the UTC offsets of `local_times`, or NaN to apply the input's zone."""
        if zone_name not in zone_names.AMBIGUOUS_HOURS:
            return np.round(local_times - self._converter.to_unix(local_times, ZoneInfo(zone_name)))
        time = float(np.clip(local_times[0], 0, _MAX_SECONDS))
        adjacent_days = (time - DAY_SECONDS, time + DAY_SECONDS)
        own_hours = {get_utc_offset(self._zone, day) / 3600 for day in adjacent_days}
        if matches := own_hours.intersection(zone_names.AMBIGUOUS_HOURS[zone_name]):
            return 3600 * min(matches)
        if zone_name not in zone_names.DEFAULT_HOURS:
            self.zone_error = (
                f"the time zone {zone_name} has several meanings, and {self._zone} is none of "
                "them; set timezone, or --timezone, to a name such as America/Chicago"
            )
            if self.strict:
                raise InputError(self.zone_error)
        return 3600 * zone_names.DEFAULT_HOURS.get(zone_name, np.nan)

    def _apply_plans(
        self, data: bytes, spans: Ints, find_layout: _LayoutFinder, now: float
    ) -> ParsedTimes:
        shapes, plan_indices = _extract_shapes(data, spans)

        def parse_as(order: Order) -> ParsedTimes:
            plan_list = [find_layout(shape, order, self._pattern).plan for shape in shapes]
            plans = np.array(plan_list, np.int64).reshape(-1, kernels.PLAN_ROWS, 3)
            local_times, offsets = np.empty((2, len(spans)))
            parsed = ParsedTimes(local_times, offsets, plan_indices, plans)
            kernels.apply_plans(as_array(data), spans, now, parsed)
            return parsed

        first = self._orders[0]
        ambiguous_shapes = [s for s in shapes if find_layout(s, first, self._pattern).ambiguous]
        if len(self._orders) == 1 or not ambiguous_shapes:
            return parse_as(first)

        candidates = {order: parse_as(order) for order in self._orders}
        local_times = {order: parsed.local_times for order, parsed in candidates.items()}
        orders = _select_best_orders(local_times)
        if self.strict:
            orders = [order for order in orders if order != "ymd"] or orders
            if "dmy" in orders and ambiguous_shapes[0].strip(b" \"'0").startswith(b"."):
                orders = ["dmy"]
        differ = np.flatnonzero(np.ptp([local_times[order] for order in orders], axis=0) > 0)
        if len(differ) and self.strict:
            raise AmbiguousDatesError(decode_spans(data, spans[differ[:1]])[0])
        if len(differ) and not (self._is_order_guessed and first in orders):
            ages = {order: now + DAY_SECONDS - local_times[order][differ[-1]] for order in orders}
            orders.sort(key=lambda order: (ages[order] < 0, abs(ages[order])))
            self._is_order_guessed = True
        self._orders = orders
        return candidates[orders[0]]

    def _to_unix(self, local_times: Floats, offsets: Floats) -> Floats:
        times = local_times - offsets
        local = np.isnan(offsets) & ~np.isnan(local_times)
        if local.all() and len(local):  # saves two copies
            return self._converter.to_unix(local_times)
        if local.any():
            times[local] = self._converter.to_unix(local_times[local])
        return times


def _to_pattern(time_format: str | None) -> str | None:
    """Return the regex of a strptime `time_format`; None for a numeric format or no format."""
    if time_format and time_format not in _NUMERIC_FORMATS:
        return layouts.convert_format(time_format)
    return None


def _parse_formatted_epoch(text: str) -> float:
    """Parse a Unix time as a spreadsheet formats it: 1.7040672E+12, or 1,704,067,200."""
    if not _FORMATTED_EPOCH.fullmatch(text):
        return np.nan
    seconds = float(text.replace(",", ".") if "e" in text.lower() else re.sub(r"\D", "", text))
    scaled = (seconds / unit for unit in (1, 1e3, 1e6, 1e9))
    return next((round(value, 6) for value in scaled if 1e9 <= value < 4e9), np.nan)


def _extend_heads(data: bytes, lines: Ints, heads: Ints) -> tuple[Ints, Ints]:
    run_heads, runs = np.empty_like(heads), np.empty(len(heads), np.int64)
    count = kernels.extend_to_clocks(as_array(data), lines, heads, run_heads, runs)
    return run_heads[:count], runs


def _extract_shapes(data: bytes, spans: Ints) -> tuple[list[bytes], Ints]:
    """Return the distinct shapes of `spans`, and each span's index into them."""
    text = np.empty(len(spans) * kernels.MAX_SHAPE, np.uint8)
    shape_spans, runs = np.empty((len(spans), 2), np.int64), np.empty(len(spans), np.int64)
    count = kernels.extract_shapes(as_array(data), spans, text, shape_spans, runs)
    shape_text = text[: shape_spans[count - 1, 1] if count else 0].tobytes()
    codes, uniques = factorize_spans(shape_text, shape_spans[:count])
    return [shape_text[start:end] for start, end in uniques.tolist()], codes[runs]


def _select_best_orders(local_times: dict[Order, Floats]) -> list[Order]:
    """Return the orders with the most valid dates, preferring continuity at midnight."""

    def score_order(order: Order) -> tuple[int, bool]:
        valid = local_times[order][~np.isnan(local_times[order])]
        new_day = np.diff(valid // DAY_SECONDS) != 0
        return len(valid), bool((np.abs(np.diff(valid))[new_day] < DAY_SECONDS).any())

    scores = {order: score_order(order) for order in local_times}
    return [order for order in local_times if scores[order] == max(scores.values())]


def parse_time(text: str, zone: ZoneInfo, mtime: float | None = None) -> float | None:
    """Return one timestamp as Unix seconds, or None if `text` is not a timestamp."""
    data = text.encode(errors="replace")
    seconds = float(TimeReader(zone).read(data, np.array([[0, len(data)]]), mtime)[0])
    return None if np.isnan(seconds) else seconds


class TimeOptions(Options):
    """The options of a parser that reads timestamps."""

    time_format: str | None = None
    """A strptime format, `unix` or `spreadsheet`, for times that are not detected."""
    day_first: bool | None = None
    """Whether 01/02/2027 is in February; by default, inferred from the dates."""

    @field_validator("time_format")
    @classmethod
    def _check_time_format(cls, time_format: str | None) -> str | None:
        _to_pattern(time_format)
        return time_format

    def create_time_reader(self, zone: ZoneInfo) -> TimeReader:
        return TimeReader(zone, self.time_format, self.day_first)
