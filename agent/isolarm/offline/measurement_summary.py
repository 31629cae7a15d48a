"""Tells, for `isolarm parse`, which metrics a source's records and samples will give."""

import re
from collections import Counter

import numpy as np

from isolarm.api import Records, Samples
from isolarm.engine.logs.fields import NumericFields
from isolarm.engine.settings import SourceSettings
from isolarm.state import State
from isolarm.toolkit.log_fields import find_records_with, is_method, is_route, read_statuses
from isolarm.util.formatting import format_count

MAX_LISTED_METRICS = 20

_REQUEST_LINE = re.compile(rb" HTTP/[123]\b")


class MeasurementSummary:
    def __init__(self, settings: SourceSettings) -> None:
        self._settings = settings.measure
        self._fields = NumericFields(settings.measure, settings.by or (), State(keep=False))
        self._counts: Counter[str] = Counter()
        self._omitted: Counter[str] = Counter()
        self._series_names: dict[str, None] = {}

    def add_batch(self, parsed: Records | Samples) -> None:
        if isinstance(parsed, Samples):
            indices = np.unique(parsed.series).tolist()
            self._series_names.update(dict.fromkeys(parsed.catalog[i].name for i in indices))
            return
        self._fields.read_values(parsed, self._omitted)
        is_request = find_records_with(parsed, is_method) & find_records_with(parsed, is_route)
        self._counts.update(
            records=len(parsed),
            levels=int(np.count_nonzero(parsed.levels)),
            statuses=int(np.count_nonzero(read_statuses(parsed))),
            requests=sum(
                has_fields or bool(_REQUEST_LINE.search(parsed.data, *span))
                for has_fields, span in zip(is_request.tolist(), parsed.lines.tolist(), strict=True)
            ),
        )

    def format_lines(self) -> list[str]:
        """Return any warning, and then a sentence that lists the measurements."""
        counts, lines = self._counts, []
        # Some programs log each request twice: when it starts, and with its status when it ends.
        if counts["requests"] > 3 * counts["statuses"]:
            missing = format_count(counts["requests"] - counts["statuses"], "record")
            lines.append(
                f"Warning: no HTTP status was found in {missing} with a request, so their errors "
                "will not count in status.5xx. Describe the layout under the source's `programs`."
            )
        if names := self._list_log_measurements() + self._list_series():
            lines.append(f"Will measure: {', '.join(names)}.")
        return lines

    def _list_log_measurements(self) -> list[str]:
        if not self._counts["records"]:
            return []
        names = ["lines", "templates"]
        for key, label in (("levels", "levels"), ("statuses", "HTTP statuses")):
            if self._counts[key]:
                names.append(f"{label} (in {format_count(self._counts[key], 'record')})")
        for name in self._fields.names:
            unit = self._fields.get_unit(name)
            names.append(f"{name} ({unit})" if unit else name)
        names += [*self._settings.counts, *(f"{name}.distinct" for name in self._settings.distinct)]
        if self._omitted["max_fields"]:
            names[-1] += f"; no further fields, since max_fields is {self._settings.max_fields}"
        return names

    def _list_series(self) -> list[str]:
        names = [self._settings.mask_text(name) for name in self._series_names]
        if (excess := len(names) - MAX_LISTED_METRICS) > 0:
            return [*names[:MAX_LISTED_METRICS], f"and {excess:,} more"]
        return names
