"""Converts JSON records without a message to samples: numbers are gauges, and text is labels."""

from collections import Counter

import msgspec
import numpy as np

from isolarm.api import Ints, Labels, Records, Samples, Series
from isolarm.toolkit.spans import decode_spans, factorize_spans, parse_numbers
from isolarm.toolkit.tables.names import METRIC_NAMES_BESIDE_VALUE, VALUE_NAMES, is_subsecond_name
from isolarm.toolkit.tables.roles import FieldRole, infer_field_role
from isolarm.util.masking import mask_secrets, to_printable, to_stored_key

MAX_COLUMNS = 1000
MAX_LABEL_LENGTH = 128


class JsonTable(msgspec.Struct, forbid_unknown_fields=True):
    """The schema inferred from one input's rows. The `json` parser saves it."""

    roles: dict[str, FieldRole] = msgspec.field(name="uses")
    """The role of each key, fixed when it first has a value. A key with a secret is a digest."""
    has_times: bool = msgspec.field(name="dated")
    """Once a row has had a time, a row without one is skipped, not given its arrival time."""

    def to_samples(self, records: Records, by: tuple[str, ...]) -> Samples:
        """Convert `records`, whose keys named in `by` are always labels."""
        names, rows, keys = records.field_names, records.fields[:, 0], records.fields[:, 1]
        skipped = Counter(max_columns=self._infer_roles(records, by)) + Counter(records.skipped)
        label_sets, label_codes = self._group_by_labels(records)
        self.has_times |= bool(np.isfinite(records.times).any())
        untimed = np.isnan(records.times) & records.parsed & self.has_times
        is_gauge = np.array([self._get_role(name) == "gauge" for name in names], np.bool_)
        gauges = np.flatnonzero(is_gauge[keys] & ~untimed[rows])
        codes = label_codes[rows[gauges]] * len(names) + keys[gauges]
        uniques, series = np.unique(codes, return_inverse=True)
        pairs = (divmod(code, len(names)) for code in uniques.tolist())
        catalog = [_build_series(names[key], label_sets[index], by) for index, key in pairs]
        unparsed = decode_spans(records.data, records.lines[~records.parsed])
        skipped["not JSON"] = sum(bool(line.strip(" \t[]")) for line in unparsed)
        skipped["bad time"] = int(untimed.sum())
        times = records.times[rows[gauges]]
        values = parse_numbers(records.data, records.fields[:, 2:])[gauges]
        row_count = int((records.parsed & ~untimed).sum())
        return Samples(catalog, series, times, values, rows=row_count, skipped=+skipped)

    def _get_role(self, name: str) -> FieldRole | None:
        return self.roles.get(name) or self.roles.get(to_stored_key(name))

    def _infer_roles(self, records: Records, by: tuple[str, ...]) -> int:
        """Give each new key a role. Return the number of values rejected for `MAX_COLUMNS`."""
        rejected_count, keys = 0, records.fields[:, 1]
        for key in np.flatnonzero(np.bincount(keys)).tolist():
            if self._get_role(name := records.field_names[key]):
                continue
            fields = records.fields[keys == key]
            if len(self.roles) == MAX_COLUMNS:
                rejected_count += len(fields)
                continue
            role = infer_field_role(name, records.data, fields[:, 2:], records.times[fields[:, 0]])
            if is_subsecond_name(name, "clock") and "itemid" in records.field_names:
                role = "unused"  # Zabbix's fraction of `clock`
            if role := "label" if name in by else role:
                self.roles[to_stored_key(name)] = role
        return rejected_count

    def _group_by_labels(self, records: Records) -> tuple[list[Labels], Ints]:
        """Return the distinct label sets, and each record's index into them."""
        label_sets: list[Labels] = [()]
        label_codes = np.zeros(len(records), np.int64)
        names, keys = records.field_names, records.fields[:, 1]
        for name in sorted(name for name in names if self._get_role(name) == "label"):
            fields = records.fields.compress(keys == names.index(name), axis=0)
            codes, uniques = factorize_spans(records.data, fields[:, 2:])
            values = map(truncate_label, decode_spans(records.data, uniques))
            labels = [(), *(((name, value),) for value in values)]
            label_codes *= len(labels)
            label_codes[fields[:, 0]] += 1 + codes
            combined, label_codes = np.unique(label_codes, return_inverse=True)
            pairs = (divmod(code, len(labels)) for code in combined.tolist())
            label_sets = [label_sets[previous] + labels[added] for previous, added in pairs]
        return label_sets, label_codes


def truncate_label(text: str) -> str:
    """Mask only a text that is cut, which could hide a secret from the core's masking.

    The core keeps labels with equal masks distinct, which it cannot do for masked input.
    """
    text = to_printable(text)
    return text if len(text) <= MAX_LABEL_LENGTH else mask_secrets(text)[:MAX_LABEL_LENGTH]


def _build_series(key: str, labels: Labels, by: tuple[str, ...]) -> Series:
    """Name the series after `key` or, in a long table, after the label that holds the metric."""
    if key.lower().removeprefix("data.") in VALUE_NAMES:
        by_name = {name.lower(): (name, value) for name, value in labels if name not in by}
        if metric := next(filter(None, map(by_name.get, METRIC_NAMES_BESIDE_VALUE)), None):
            return Series(metric[1], tuple(pair for pair in labels if pair != metric))
    return Series(key, labels)
