"""Split a source's log records into streams, and hold each stream's template rates."""

import functools
from collections import Counter

import numpy as np

from isolarm.api import Floats, Ints, Labels, Records
from isolarm.engine.logs import fields
from isolarm.engine.logs.record_groups import factorize_keys
from isolarm.engine.logs.settings import MeasureSettings
from isolarm.engine.logs.template_rates import RecordColumns, TemplateRates
from isolarm.engine.logs.template_successors import SuccessorTracker
from isolarm.engine.logs.templates import MiningResult
from isolarm.state import State, Table
from isolarm.toolkit.spans import Bytes
from isolarm.util.aliases import AliasTable
from isolarm.util.masking import to_printable

_MAX_LABEL_LENGTH = 200


class LogStreams:
    def __init__(
        self,
        settings: MeasureSettings,
        by: tuple[str, ...],
        successors: SuccessorTracker,
        step: float,
        state: State,
        aliases: AliasTable,
    ) -> None:
        self._step, self._aliases = step, aliases
        self._settings, self._successors, self._by = settings, successors, sorted(set(by))
        self._get_label = functools.lru_cache(2 * settings.max_streams)(self._make_label)
        self._saved: Table[Labels, Floats] = Table(state, Labels, Floats)
        self._rates = {labels: TemplateRates(table) for labels, table in self._saved.load().items()}

    def __contains__(self, labels: Labels) -> bool:
        return labels in self._rates

    def assign_streams(
        self, records: Records, input_labels: Labels, skipped: Counter[str]
    ) -> tuple[list[Labels], Ints]:
        """Return the streams of `records`, and each record's index into them.

        A record that lacks a `by` field takes its value from `input_labels`.
        """
        combinations: list[Labels] = [()]
        codes = np.zeros(len(records), np.int64)
        if not self._by:
            self._rates.setdefault((), TemplateRates())
            return combinations, codes
        for name in self._by:
            indices, value_codes, values = fields.factorize_field(records, name)
            values.append(dict(input_labels).get(name, ""))
            if not len(indices):
                combinations = [
                    prefix + self._get_label(name, values[0]) for prefix in combinations
                ]
                continue
            column = np.full(len(records), len(values) - 1)
            column[indices] = value_codes
            pairs, codes = factorize_keys(codes * len(values) + column)
            combinations = [
                combinations[key // len(values)] + self._get_label(name, values[key % len(values)])
                for key in pairs.tolist()
            ]
        # Streams are admitted under `max_streams` in order of first occurrence.
        first_indices, stream_codes = np.empty((2, len(combinations)), np.int64)
        first_indices[codes[::-1]] = np.arange(len(codes))[::-1]
        streams: dict[Labels, int] = {}
        sizes = np.bincount(codes)
        for code in np.argsort(first_indices).tolist():
            labels = combinations[code]
            if labels not in self._rates and len(self._rates) >= self._settings.max_streams:
                labels = tuple((name, "other") for name in self._by)
                skipped["max_streams"] += int(sizes[code])
            if labels not in self._rates:
                self._rates[labels] = TemplateRates()
            stream_codes[code] = streams.setdefault(labels, len(streams))
        return list(streams), stream_codes[codes]

    def compute_flags(
        self, streams: list[Labels], codes: Ints, columns: RecordColumns, mined: MiningResult
    ) -> Bytes:
        """Update the template rates and return each record's flags. `codes` indexes `streams`."""
        flags, max_metrics = np.empty(len(codes), np.uint8), self._settings.template_metrics
        for labels, indices in zip(streams, _split_indices(codes, len(streams)), strict=True):
            rates = self._rates[labels]
            for occurrence in rates.flag_records(
                mined, indices, columns, self._step, max_metrics, flags
            ):
                self._successors.add_candidate(labels, occurrence)
            self._saved.save(labels, rates.table)
        return flags

    def remove_stream(self, labels: Labels) -> None:
        self._rates.pop(labels, None)
        self._successors.remove_stream(labels)
        self._saved.save(labels, None)

    def _make_label(self, name: str, value: str) -> Labels:
        """Return the label, masked and truncated, or no label if `value` is empty."""
        value = to_printable(value[: 4 * _MAX_LABEL_LENGTH])
        if not value:
            return ()
        masked = self._settings.mask_field(name, value)[:_MAX_LABEL_LENGTH]
        return ((name, self._aliases.get_alias(value[:_MAX_LABEL_LENGTH], masked)),)


def _split_indices(codes: Ints, code_count: int) -> list[Ints]:
    """Return, for each code, the indices at which it occurs in `codes`."""
    if code_count == 1:
        return [np.arange(len(codes))]
    # numpy uses a linear-time radix sort for narrow integer types.
    order = np.argsort(codes.astype(np.min_scalar_type(code_count)), kind="stable")
    return np.split(order, np.cumsum(np.bincount(codes))[:-1])
