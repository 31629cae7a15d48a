"""Routes every call of a kernel to the machine code of its one declared signature."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from isolarm.util.jit import Kernel
from isolarm.util.jit.cache import KernelCache
from isolarm.util.jit.compiler import KernelCompiler
from isolarm.util.jit.signatures import derive_signature, is_compatible, is_contiguous


class KernelDispatcher:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._lock = threading.Lock()
        self._aliases: set[tuple[Any, ...]] = set()
        self.is_loaded = bool(numba.config.DISABLE_JIT)
        self.cache = KernelCache(kernel)
        self.function = numba.njit(pipeline_class=KernelCompiler, **kernel.options)(kernel.py_func)
        if not numba.config.DISABLE_JIT:
            self.function._cache = self.cache
            self.function._compile_for_args = self._resolve_call

    @functools.cached_property
    def signature(self) -> tuple[Any, ...]:
        return derive_signature(self._kernel.py_func)

    def is_cached(self) -> bool:
        return self.is_loaded or self.cache.read_entry(self.signature) is not None

    def load(self) -> None:
        """Load the declared signature from the cache, or compile it."""
        if not self.is_loaded:
            self.function.compile(self.signature)
            self.is_loaded = True

    def _resolve_call(self, *arguments: Any) -> Any:
        """Return the callable for `arguments`. numba calls this for types that it has not seen."""
        actual = tuple(map(self.function.typeof_pyval, arguments))
        is_declared = False
        with contextlib.suppress(TypeError):
            is_declared = is_compatible(actual, self.signature)
        if not is_declared:
            # Compiling now delays the data, but raising would lose it.
            self._warn_unprepared(f"its annotations do not match the arguments {actual}")
            return self.function.compile(actual)
        if not self.is_loaded:
            self._warn_unprepared("it is not among the kernels that were loaded at start-up")
        self.load()
        entry_point = self.function.overloads[self.signature].entry_point
        if not is_contiguous(actual):
            return functools.partial(_call_with_copies, entry_point)
        with self._lock:
            if actual != self.signature and actual not in self._aliases:
                self._aliases.add(actual)
                self.function._insert([item._code for item in actual], entry_point, False)
        return entry_point

    def _warn_unprepared(self, reason: str) -> None:
        if Kernel.warn_if_unprepared and self._kernel.has_exact_annotations:
            message = f"kernel not compiled in advance: {self._kernel.name}: {reason}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)


def _call_with_copies(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` with contiguous copies of strided arrays, and copy its writes back."""
    copies = []

    def make_contiguous(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(make_contiguous, value))
        if isinstance(value, np.ndarray) and not value.flags.c_contiguous:
            copies.append((value, value.copy()))
            return copies[-1][1]
        return value

    result = function(*make_contiguous(arguments))
    for original, copy in copies:
        if original.flags.writeable:
            original[...] = copy
    return result
