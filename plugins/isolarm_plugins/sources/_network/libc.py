"""C library functions that kernels call. Arguments and results are machine words."""

import ctypes
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class _ExternalFunction:
    """Linked by name, because numba cannot cache a kernel that calls through a ctypes pointer."""

    name: str
    arity: int

    @property
    def _numba_type_(self) -> Any:
        from numba import types

        return types.ExternalFunction(self.name, types.intp(*[types.intp] * self.arity))

    def __call__(self, *arguments: Any) -> int:
        """Call through ctypes. Used only when the JIT is disabled."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_ssize_t, *[ctypes.c_ssize_t] * self.arity)
        return int(prototype((self.name, ctypes.CDLL(None)))(*arguments))


clock_gettime = _ExternalFunction("clock_gettime", 2)
memmove = _ExternalFunction("memmove", 3)
poll = _ExternalFunction("poll", 3)
recvfrom = _ExternalFunction("recvfrom", 6)
usleep = _ExternalFunction("usleep", 1)
