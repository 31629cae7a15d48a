"""Validates the output of third-party plugins, because the kernels do no bounds checks."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any

import numpy as np
from msgspec import ValidationError

from isolarm.api import Batch, InputError, Level, Lines, Records, Samples, Series
from isolarm.engine.ingest.parser_pool import Parsed, as_columns
from isolarm.state import decode, encode
from isolarm.state.codec import decode_strictly
from isolarm.util.masking import mask_secrets


class ContractError(Exception):
    """A plugin's output violates the plugin contract."""


def describe_error(error: BaseException) -> str:
    """Return the message with secrets masked, after the type name if the error is unexpected."""
    if isinstance(error, InputError | ContractError):
        return mask_secrets(str(error))
    return mask_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))


def as_batch(item: object) -> Batch:
    if isinstance(item, Batch):
        return item
    if type(item) is tuple and len(item) == 2:
        return Batch(*item)
    raise ContractError(f"`read` yielded a {type(item).__name__}, not a (data, position) pair")


def validate_batch(item: object) -> Batch:
    """Return `item` as a batch of lines or columns, with a deep copy of its position."""
    batch = as_batch(item)
    data: Any = batch.data
    if isinstance(data, Lines):
        is_terminated = isinstance(data.data, bytes) and data.data[-1:] in (b"", b"\n")
        _require(is_terminated, "Lines.data must be bytes that end in a newline")
        _require(isinstance(data.origin, str), "Lines.origin must be a str")
        _require(isinstance(data.written, Real | None), "Lines.written must be a number or None")
        _check_labels(data.labels)
    elif not (isinstance(data, list | tuple) and _contains_only_str(data)):
        data = validate_columns(data) or ()
    for origins in (batch.backlog, batch.ended):
        is_valid = not isinstance(origins, str) and _contains_only_str(origins)
        _require(is_valid, "Batch.backlog and Batch.ended must be collections of origins")
    _check_counts(batch.dropped)
    _require(isinstance(batch.error, str | None), "Batch.error must be a str or None")
    return batch._replace(data=data, position=copy_via_codec(batch.position, "its position"))


def validate_columns(data: Any) -> Parsed | None:
    """Return a plugin's records or samples as validated columns, or None for an empty list."""
    if isinstance(data, Iterator):
        data = list(data)
    if isinstance(data, list | tuple):
        _require(len(set(map(type, data))) <= 1, "a list must hold only records, or only samples")
    elif not isinstance(data, Records | Samples | None):
        raise ContractError(f"expected a list of records or samples, not a {type(data).__name__}")
    try:
        parsed = as_columns(() if data is None else data)
    except (TypeError, ValueError, AttributeError, OverflowError) as error:
        raise ContractError(f"invalid records or samples: {error}") from None
    if isinstance(parsed, Samples):
        _check_samples(parsed)
    elif parsed is not None:
        _check_records(parsed)
    return parsed


def copy_via_codec(value: object, description: str) -> Any:
    """Return `value` as it would be loaded after a restart. `description` names it in errors."""
    try:
        return decode(encode(value))
    except Exception as error:
        raise ContractError(f"{description} cannot be saved: {error}") from None


def _check_samples(samples: Samples) -> None:
    count = len(samples.values)
    _check_counts(samples.skipped)
    _check_arrays(samples, np.float64, (count,), "times", "values")
    _check_arrays(samples, np.int64, (count,), "series")
    if samples.weights is not None:
        _check_arrays(samples, np.float64, (count,), "weights")
    _check_range(samples.series, len(samples.catalog) - 1, "Samples.series")
    for series in samples.catalog:
        _require(isinstance(series, Series), "Samples.catalog must hold only Series")
        _check_labels(series.labels)
    try:  # Series are stored, and one with a field of the wrong type could not be loaded again.
        decode_strictly(encode(list(samples.catalog)), list[Series])
    except (TypeError, ValueError, OverflowError, ValidationError) as error:
        raise ContractError(f"invalid series in Samples.catalog: {error}") from None


def _check_records(records: Records) -> None:
    count, fields = len(records.times), records.fields
    _check_counts(records.skipped)
    _require(isinstance(records.data, bytes), "Records.data must be bytes")
    _check_arrays(records, np.float64, (count,), "times")
    _check_arrays(records, np.int64, (count, 2), "lines", "messages")
    _check_arrays(records, np.int64, (len(fields), 4), "fields")
    _check_arrays(records, np.uint8, (count,), "levels")
    _check_arrays(records, np.bool_, (count,), "parsed")
    for spans in (records.lines, records.messages, fields[:, 2:]):
        _check_range(spans, len(records.data), "offsets into Records.data")
        _require((spans[:, 0] <= spans[:, 1]).all(), "a span must not end before its start")
    _check_range(fields[:, 0], count - 1, "record indices in Records.fields")
    _check_range(fields[:, 1], len(records.field_names) - 1, "name indices in Records.fields")
    _require((np.diff(fields[:, 0]) >= 0).all(), "Records.fields must be sorted by record index")
    _require(_contains_only_str(records.field_names), "Records.field_names must hold only str")
    _check_range(records.levels, int(max(Level)), "Records.levels")


def _check_arrays(parsed: Parsed, dtype: type, shape: tuple[int, ...], *names: str) -> None:
    for name in names:
        array = getattr(parsed, name)
        is_valid = isinstance(array, np.ndarray) and array.dtype == dtype and array.shape == shape
        _require(is_valid, f"{name} must be an array of {np.dtype(dtype)} with shape {shape}")


def _check_labels(labels: Any) -> None:
    is_valid = isinstance(labels, tuple) and all(
        isinstance(pair, tuple) and len(pair) == 2 and _contains_only_str(pair) for pair in labels
    )
    _require(is_valid, "labels must be a tuple of (name, value) pairs of str")


def _check_counts(counts: Any) -> None:
    is_valid = isinstance(counts, Mapping) and all(
        isinstance(reason, str) and isinstance(count, int) for reason, count in counts.items()
    )
    _require(is_valid, "dropped and skipped must map each reason (str) to a count (int)")


def _check_range(values: np.ndarray[Any, Any], maximum: int, description: str) -> None:
    is_valid = ((values >= 0) & (values <= maximum)).all()
    _require(is_valid, f"{description} must be between 0 and {maximum}")


def _contains_only_str(items: Any) -> bool:
    return all(isinstance(item, str) for item in items)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ContractError(message)
