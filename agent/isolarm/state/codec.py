"""MessagePack encoding of stored values: the types that msgspec supports, and numpy arrays."""

import functools
import sys
import zlib
from typing import Any, get_args, get_origin

import numpy as np
from msgspec import ValidationError, msgpack

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_ARRAY_CODE, _ZLIB_ARRAY_CODE, _ZSTD_ARRAY_CODE = 1, 2, 3
"""Only format 1 wrote zlib, which takes several times as long."""


def _encode_numpy(value: Any, *, compress: bool = False) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray):
        raise TypeError(f"{type(value).__name__} is not plain data")
    code, data = _ARRAY_CODE, value.tobytes()
    if compress and data:
        # Bytes at the same offset in each row are similar, so transposing improves compression.
        planes = np.frombuffer(data, np.uint8).reshape(len(value), -1).T
        code, data = _ZSTD_ARRAY_CODE, zstd.compress(planes.tobytes(), 1)
    return msgpack.Ext(code, msgpack.encode([value.dtype.str, value.shape, data]))


def _decode_array(code: int, body: memoryview) -> Any:
    dtype, shape, data = msgpack.decode(body)
    if code != _ARRAY_CODE:
        planes = zlib.decompress(data) if code == _ZLIB_ARRAY_CODE else zstd.decompress(data)
        data = np.frombuffer(planes, np.uint8).reshape(-1, shape[0]).T.tobytes()
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _validate_array(array_type: Any, value: Any) -> Any:
    if get_origin(array_type) is not np.ndarray or not isinstance(value, np.ndarray):
        raise TypeError(f"Expected `{array_type}`, got `{type(value).__name__}`")
    (scalar_type,) = get_args(get_args(array_type)[1])
    if issubclass(scalar_type, np.generic) and value.dtype != scalar_type:
        raise TypeError(f"Expected dtype `{scalar_type.__name__}`, got `{value.dtype}`")
    return value


encode = msgpack.Encoder(enc_hook=_encode_numpy).encode
encode_compressed = msgpack.Encoder(enc_hook=functools.partial(_encode_numpy, compress=True)).encode
decode = msgpack.Decoder(ext_hook=_decode_array).decode
"""Decode without a schema. Structs are returned as dicts or lists, and tuples as lists."""


@functools.cache
def _get_decoder(value_type: Any) -> msgpack.Decoder[Any]:
    return msgpack.Decoder(value_type, ext_hook=_decode_array, dec_hook=_validate_array)


def decode_strictly(data: bytes, value_type: Any) -> Any:
    """Decode `data` as `value_type`. Raise ValidationError for any missing or unknown field.

    msgspec ignores unknown fields and fills in defaults; a round trip exposes both.
    """
    value = _get_decoder(value_type).decode(data)
    if (round_trip := encode(value)) != data:
        _compare_fields(msgpack.decode(data), msgpack.decode(round_trip), "$")
    return value


def _compare_fields(stored: Any, expected: Any, path: str) -> None:
    if isinstance(stored, dict):
        if names := stored.keys() ^ expected.keys():
            name = min(names)
            problem = "unknown" if name in stored else "missing"
            raise ValidationError(f"{problem} field `{name}` - at `{path}`")
        for name, item in stored.items():
            _compare_fields(item, expected[name], f"{path}.{name}")
    elif isinstance(stored, list):
        if len(stored) != len(expected):
            raise ValidationError(f"{len(stored)} fields, expected {len(expected)} - at `{path}`")
        for index, item in enumerate(stored):
            _compare_fields(item, expected[index], f"{path}[{index}]")
