"""Portable SIMD intrinsics, with which a kernel examines `WIDTH` bytes at once.

A loop over single bytes pays for a mispredicted branch at the end of nearly every word.
"""

import functools
import hashlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from isolarm.util.jit import kernel_with

Function = TypeVar("Function", bound=Callable[..., int])

WIDTH = 64

_WEIGHTS = np.frombuffer(hashlib.shake_128().digest(2 * WIDTH), np.int64) | 1


class _Intrinsic:
    def __init__(self, reference: Callable[..., int], declare: Callable[..., Any]) -> None:
        self._reference, self._declare = reference, declare

    @functools.cached_property
    def _numba_type_(self) -> Any:
        from numba.core.registry import cpu_target
        from numba.extending import intrinsic

        self._declared = intrinsic(self._declare)
        cpu_target.typing_context.refresh()
        return cpu_target.typing_context.resolve_value_type(self._declared)

    def __call__(self, *arguments: Any) -> int:
        return self._reference(*arguments)


def _compile_as(declare: Callable[..., Any]) -> Callable[[Function], Function]:
    """Compile calls with `declare`. The decorated reference runs when the JIT is off."""

    def decorator(reference: Function) -> Function:
        return cast(Function, _Intrinsic(reference, declare))

    return decorator


def _build_lowest_bit(_typing: Any, _bits: Any) -> Any:
    from numba import int64
    from numba.core.cgutils import false_bit

    return int64(int64), lambda _context, builder, _signature, args: builder.cttz(*args, false_bit)


def _load_vector(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, Any]:
    """Emit a load of `data` from `pos`, and a mask of the bytes that are before `end`."""
    from llvmlite import ir
    from numba.core import cgutils

    assert signature.args[0].layout == "C"
    vector, word = ir.VectorType(ir.IntType(8), WIDTH), ir.IntType(WIDTH)
    data, (pos, end) = context.make_array(signature.args[0])(context, builder, args[0]), args[1:3]
    start, remaining = builder.gep(data.data, [pos]), builder.sub(data.nitems, pos)
    source = cgutils.alloca_once_value(builder, start)
    # Near the end of the array, load from a zero-padded copy to stay in bounds.
    with builder.if_then(builder.icmp_unsigned("<", remaining, word(WIDTH)), likely=False):
        copy = builder.bitcast(cgutils.alloca_once(builder, vector, zfill=True), start.type)
        cgutils.raw_memcpy(builder, copy, start, remaining, 1)
        builder.store(copy, source)
    text = builder.load(builder.bitcast(builder.load(source), vector.as_pointer()), align=1)
    length = builder.sub(end, pos)
    is_partial = builder.icmp_signed("<", length, word(WIDTH))
    return text, builder.select(is_partial, builder.not_(builder.shl(word(-1), length)), word(-1))


def _build_match_range(_typing: Any, data: Any, _pos: Any, _end: Any, _low: Any, _high: Any) -> Any:
    from llvmlite import ir
    from numba import int64, uint8

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def broadcast_byte(byte: Any) -> Any:
            first = builder.insert_element(text.type(None), byte, in_range.type(0))
            return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

        (text, in_range), (low, high) = _load_vector(context, builder, signature, args), args[3:]
        distances = builder.sub(text, broadcast_byte(low))
        hits = builder.icmp_unsigned("<=", distances, broadcast_byte(builder.sub(high, low)))
        return builder.and_(builder.bitcast(hits, in_range.type), in_range)

    return int64(data, int64, int64, uint8, uint8), emit_code


def _build_hash_bytes(_typing: Any, data: Any, _pos: Any, _end: Any, _ignore_mask: Any) -> Any:
    from llvmlite import ir
    from numba import int64
    from numba.core.cgutils import get_or_insert_function

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        text, in_range = _load_vector(context, builder, signature, args)
        included = builder.and_(in_range, builder.not_(args[3]))
        flags = builder.bitcast(included, ir.VectorType(ir.IntType(1), WIDTH))
        narrow, wide = (ir.VectorType(ir.IntType(bits), len(_WEIGHTS)) for bits in (32, 64))
        masked = builder.select(flags, text, text.type(None))
        parts = builder.zext(builder.bitcast(masked, narrow), wide)
        name = f"llvm.vector.reduce.add.v{len(_WEIGHTS)}i64"
        total = get_or_insert_function(builder.module, ir.FunctionType(wide.element, [wide]), name)
        return builder.call(total, [builder.mul(parts, wide(_WEIGHTS.tolist()))])

    return int64(data, int64, int64, int64), emit_code


@_compile_as(_build_lowest_bit)
def find_lowest_bit(bits: int) -> int:
    """Return the index of the lowest set bit, or `WIDTH` if `bits` is 0."""
    return (int(bits) & -int(bits)).bit_length() - 1 if bits else WIDTH


@_compile_as(_build_match_range)
def match_range(data: NDArray[np.uint8], pos: int, end: int, low: int, high: int) -> int:
    """Return a bit mask of the `WIDTH` bytes from `pos` that are in `low..high`.

    Bytes at or after `end` never match. Requires `pos <= end`.
    """
    text = data[pos : min(pos + WIDTH, end)].tolist()
    bits = sum(1 << index for index, byte in enumerate(text) if low <= byte <= high)
    return bits - (1 << WIDTH) if bits >> WIDTH - 1 else bits  # as a signed integer


@_compile_as(_build_hash_bytes)
def hash_bytes(data: NDArray[np.uint8], pos: int, end: int, ignore_mask: int) -> int:
    """Hash `WIDTH` bytes from `pos`. Those in `ignore_mask`, or from `end` on, count as 0."""
    text = data[pos : min(pos + WIDTH, end)].tolist()
    masked = bytes(0 if ignore_mask >> index & 1 else byte for index, byte in enumerate(text))
    return int(np.frombuffer(masked.ljust(WIDTH, b"\0"), np.uint32) @ _WEIGHTS)


@kernel_with(_nrt=False, forceinline=True)
def find_byte(data: NDArray[np.uint8], pos: int, end: int, byte: int) -> int:
    """Return the offset of the next `byte`, or `max(pos, end)` if there is none."""
    while pos < end:
        hits = match_range(data, pos, end, byte, byte)
        if hits:
            return pos + find_lowest_bit(hits)
        pos = min(pos + WIDTH, end)
    return pos
