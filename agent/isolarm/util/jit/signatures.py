"""Derives a kernel's numba signature from its annotations, and matches arguments against it."""

import typing
from collections.abc import Callable
from typing import Annotated, Any

import numba
import numpy as np
from numba import types

_SCALAR_TYPES = {bool: types.boolean, int: types.int64, float: types.float64}


def derive_signature(function: Callable[..., Any]) -> tuple[Any, ...]:
    """Return the type of each parameter, or raise TypeError if an annotation is not exact."""
    annotations = typing.get_type_hints(function, include_extras=True)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    return tuple(_convert_annotation(annotations.get(name), name) for name in names)


def _convert_annotation(annotation: Any, parameter: str, dimension_count: int = 1) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Annotated and isinstance(arguments[-1], np.dtype):
        return types.Array(numba.from_dtype(arguments[-1]), dimension_count, "C")
    if origin is Annotated:
        return _convert_annotation(arguments[0], parameter, arguments[-1])
    if origin is np.ndarray:
        (scalar,) = typing.get_args(arguments[1])
        return types.Array(_convert_annotation(scalar, parameter), dimension_count, "C")
    if hasattr(origin, "__value__"):  # NDArray, where numpy defines it with a `type` statement
        return _convert_annotation(origin.__value__[arguments], parameter, dimension_count)
    if origin is tuple:
        return types.BaseTuple.from_types([_convert_annotation(a, parameter) for a in arguments])
    if isinstance(annotation, type) and hasattr(annotation, "_fields"):
        fields = typing.get_type_hints(annotation, include_extras=True).values()
        items = [_convert_annotation(field, parameter) for field in fields]
        return types.BaseTuple.from_types(items, annotation)
    if annotation in _SCALAR_TYPES:
        return _SCALAR_TYPES[annotation]
    if annotation in np.sctypeDict.values():
        return numba.from_dtype(np.dtype(annotation))
    raise TypeError(f"the annotation of {parameter} is {annotation}, which has no exact numba type")


def is_compatible(actual: Any, declared: Any) -> bool:
    """Return whether code compiled for `declared` can take a contiguous value of type `actual`."""
    if isinstance(declared, tuple | types.BaseTuple):
        is_tuple = isinstance(actual, tuple | types.BaseTuple) and len(actual) == len(declared)
        return is_tuple and all(map(is_compatible, actual, declared))
    if isinstance(declared, types.Array):
        is_array = isinstance(actual, types.Array)
        return is_array and (actual.dtype, actual.ndim) == (declared.dtype, declared.ndim)
    if isinstance(declared, types.Float):
        return isinstance(actual, types.Float | types.Integer | types.Boolean)
    if isinstance(declared, types.Integer):
        return isinstance(actual, types.Integer | types.Boolean)
    return bool(actual == declared)


def is_contiguous(actual: Any) -> bool:
    """Return whether every array in the type `actual` is C-contiguous."""
    if isinstance(actual, tuple | types.BaseTuple):
        return all(map(is_contiguous, actual))
    return not isinstance(actual, types.Array) or actual.layout == "C"
