"""Masks the secrets in the stored names and labels of format 1, which did not mask them.

This pass turns format 1 rows into format 1 rows, before the conversions in `format1`. It replaces
each label and name with the alias that `LabelMasker` will give it, so every series keeps its state.
"""

import ast
import contextlib
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec

from isolarm.state import Changes, decode, encode
from isolarm.state.scopes import SEPARATOR, Row
from isolarm.util import masking
from isolarm.util.aliases import AliasTable, StoredAlias
from isolarm.util.formatting import format_labeled_name

_Path = tuple[str, ...]
_LABEL_SEPARATOR = re.compile(r",(?=[\w.-]+=)")
_LABELED_NAME = re.compile(r"([^{]*)\{(.*)\}(?:\.\w+)*", re.DOTALL)
_STATISTIC_SUFFIX = re.compile(r"\.(?:p50|p99|count)$")
_PARSER_ROWS = "intake", "parsers"


class Replacements:
    """The aliases of the names and labels of one source."""

    def __init__(self, series: Iterable[tuple[str, Iterable[Any]]]) -> None:
        """`series` holds pairs of name and labels. Aliases are numbered in sorted order."""
        series = list(series)
        labels = sorted({(name, value) for _, pairs in series for name, value in pairs})
        self.stored: dict[str, StoredAlias] = {}
        table = AliasTable(self.stored)
        names = {
            name: table.get_alias(name, masking.mask_metric_name(name))
            for name in sorted({name for name, _ in [*series, *labels]})
        }
        self._labels = {
            (name, value): masked
            for name, value in labels
            if (masked := (names[name], _get_value_alias(table, name, value))) != (name, value)
        }
        # In a sentence, a metric's name includes its labels outside `by`, as `name=value`.
        self._texts = {"=".join(old): "=".join(new) for old, new in self._labels.items()}
        self._texts |= {old: new for old, new in names.items() if old != new}
        texts = sorted(self._texts, key=len, reverse=True)
        self._pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, texts))})(?!\w)")

    def mask_value(self, value: Any) -> Any:
        """Return a copy of a decoded row, with aliases for all labels and names in it."""
        if not self._texts:
            return value
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._texts[match[0]], value)
        if isinstance(value, dict):
            return dict(self._mask_item(*item) for item in value.items())
        if isinstance(value, list) and _is_texts(value) and tuple(value) in self._labels:
            return list(self._labels[value[0], value[1]])
        return list(map(self.mask_value, value)) if isinstance(value, list) else value

    def _mask_item(self, key: Any, value: Any) -> tuple[Any, Any]:
        if isinstance(value, str) and (key, value) in self._labels:
            return self._labels[key, value]
        if _is_texts(value) and any((key, item) in self._labels for item in value):  # a silence
            values = [self._labels.get((key, item), (key, item))[1] for item in value]
            return self.mask_value(key), values
        return self.mask_value(key), self.mask_value(value)


class Format1Masker:
    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = {(*scope.split(SEPARATOR)[:-1], key): data for scope, key, data in rows}
        series: dict[_Path, list[Any]] = defaultdict(list)
        for path, data in self._rows.items():
            series[path[:2]] += _list_series(path, data)
        self._by_owner = {owner: Replacements(items) for owner, items in series.items() if items}
        """By the path of a source, or of a feed in a partition."""

    def get_changes(self) -> Changes:
        deleted: dict[_Path, bytes | None] = {}
        written: dict[_Path, bytes | None] = {}
        for path, data in self._rows.items():
            new_path, new_data = self._mask_row(path, data)
            if (new_path, new_data) != (path, data):
                deleted[path], written[new_path] = None, new_data
                written |= self._pin_partition(path, new_path)
        for owner, replacements in self._by_owner.items():
            for digest, alias in replacements.stored.items() if owner[0] == "sources" else ():
                written[*owner, "intake", "aliases", digest] = encode(alias)
        changes = (deleted | written).items()
        return Changes([], {(SEPARATOR.join((*p[:-1], "")), p[-1]): data for p, data in changes})

    def mask_alerts(self, value: Any) -> Any:
        """Mask every alert and silence in `value`, a decoded row, incident or cluster message."""
        match value:
            case {"summary": str(), "source": str(), "labels": dict()}:
                return self._mask_alert(value)
            case {"ends_at": _, "source": list(sources), "labels": dict(labels)}:  # a silence
                for name in sources or [owner[1] for owner in self._by_owner]:
                    labels = self._mask_known_series(name, labels)
                pairs = [
                    (k, item) for k, items in labels.items() for item in items if "*" not in item
                ]
                return value | {"labels": _mask_unknown_series([("", pairs)], labels)}
            case str(), str(), dict(labels):  # the origin of an alert in a cluster
                return _mask_unknown_series([("", labels.items())], value)
            case {"type": "Observe", "rows": list(windows)}:
                return value | {"rows": _mask_windows(windows)}
            case {"type": "Forget", "labels": labels, "metric": metric}:
                return _mask_unknown_series([("", labels), _split_metric_name(metric or "")], value)
            case dict():
                return {key: self.mask_alerts(item) for key, item in value.items()}
            case list():
                return list(map(self.mask_alerts, value))
        return value

    def _mask_known_series(self, source: str, value: Any) -> Any:
        replacements = self._by_owner.get(("sources", source))
        return replacements.mask_value(value) if replacements else value

    def _mask_alert(self, alert: dict[str, Any]) -> Any:
        alert = self._mask_known_series(alert["source"], alert)
        alert = alert | {"evidence": list(map(masking.mask_secrets, alert["evidence"]))}
        metrics = [item["metric"] for key in ("causes", "charts", "cuts") for item in alert[key]]
        series = [("", alert["labels"].items()), *map(_split_metric_name, metrics)]
        return _mask_unknown_series(series, alert)

    def _mask_row(self, path: _Path, data: bytes) -> tuple[_Path, bytes]:
        replacements = self._by_owner.get(path[:2])
        if path[0] not in ("sources", "feeds"):
            return path, _convert_data(data, self.mask_alerts)
        if path[2:4] == _PARSER_ROWS or path[2:] == ("position",):
            data = _convert_data(data, _mask_plugin_state)
            if replacements and path[2:4] == _PARSER_ROWS and _is_csv_state(decode(data)):
                data = _convert_data(data, replacements.mask_value)  # the names in its header
            return path, data
        if replacements and replacements.stored:
            path = (*path[:2], *(_mask_path_component(part, replacements) for part in path[2:]))
            return path, _convert_data(data, replacements.mask_value)
        return path, data

    def _pin_partition(self, path: _Path, new_path: _Path) -> dict[_Path, bytes]:
        """Store the hash of a renamed stream in an agent, so that it stays in its partition."""
        if path[2:4] != ("detection", "births") or path == new_path:
            return {}
        feed = decode(self._rows[*path[:3], "feed"])
        key = format_labeled_name(feed, json.loads(path[-1])).encode(errors="replace")
        return {(*path[:3], "partition hashes", new_path[-1]): encode(zlib.crc32(key))}


def _mask_unknown_series(series: Iterable[tuple[str, Iterable[Any]]], value: Any) -> Any:
    """Mask `series` in `value`, without their source's aliases: evicted, or in another process."""
    unmasked = [
        ("" if masking.MASK in name else name, [p for p in pairs if masking.MASK not in p[1]])
        for name, pairs in series
    ]
    return Replacements(unmasked).mask_value(value)


def _mask_windows(windows: list[Any]) -> list[Any]:
    """Mask the windows of a cluster message: labels, encoded metrics, and then arrays."""
    headers = [[labels, decode(metrics)] for labels, metrics, *_ in windows]
    series = [("", labels) for labels, _ in headers]
    series += [_split_metric_name(metric[0]) for _, metrics in headers for metric in metrics]
    pairs = zip(_mask_unknown_series(series, headers), windows, strict=True)
    return [[labels, encode(metrics), *window[2:]] for (labels, metrics), window in pairs]


def _convert_data(data: bytes, convert: Callable[[Any], Any]) -> bytes:
    """Return `data` converted, or byte for byte if `convert` changes nothing."""
    value = decode(data)
    original, converted = encode(value), encode(convert(value))
    return data if converted == original else converted


def _get_value_alias(table: AliasTable, name: str, value: str) -> str:
    return table.get_alias(value, masking.mask_label_value(name, value))


def _is_csv_state(value: Any) -> bool:
    return isinstance(value, list) and value[:1] == ["csv"]


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _list_series(path: _Path, data: bytes) -> Iterator[tuple[str, Iterable[Any]]]:
    """Yield the name and labels of each series that a row defines."""
    match path:
        case "sources", _, "timeline", "windows", "series", _:
            yield tuple(decode(data)[0][:2])
        case "sources", _, "intake", "held":
            yield from (tuple(series[:2]) for part in decode(data) for series in part[0])
        case "feeds", _, "detection", "streams", labels, "metrics":
            yield "", json.loads(labels)
            yield from (_split_metric_name(series[0]) for series in decode(data))


def _split_metric_name(metric: str) -> tuple[str, Iterable[Any]]:
    """Return the name and labels of the series behind `metric`, such as `took{path=/}.p99`."""
    if match := _LABELED_NAME.fullmatch(metric):
        return match[1], [pair.partition("=")[::2] for pair in _LABEL_SEPARATOR.split(match[2])]
    return _STATISTIC_SUFFIX.sub("", metric), ()


def _mask_path_component(component: str, replacements: Replacements) -> str:
    """Mask a key that is a stream's labels, as JSON or as a Python tuple."""
    with contextlib.suppress(ValueError, SyntaxError):
        if component.startswith('[["'):
            labels = json.loads(component)
            if (masked := replacements.mask_value(labels)) != labels:
                return msgspec.json.encode(masked).decode()
        elif component.startswith("(('"):
            masked = replacements.mask_value(list(map(list, ast.literal_eval(component))))
            return repr(tuple(map(tuple, masked)))
    return component


def _mask_plugin_state(value: Any) -> Any:
    """Replace secret keys with digests, in StatsD's gauge levels and in OTLP's process slots."""
    match value:
        case "statsd", list(gauges):
            for gauge in gauges:
                text = format_labeled_name(gauge[0], gauge[1])
                if (key := masking.to_stored_key(text)) != text:
                    gauge[:2] = key, []
        case dict() if all(_is_texts(item) and "(" in str(key) for key, item in value.items()):
            return {masking.to_stored_key(key): item for key, item in value.items()}
    return value
