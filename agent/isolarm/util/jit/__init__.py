"""Declares numba kernels. numba is not imported until a kernel is first loaded.

A kernel that Python calls has one signature, which its annotations declare, so it can be compiled
before its first call. The modules of this package use private attributes of numba, so
pyproject.toml caps numba at the newest minor version tested.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

if TYPE_CHECKING:
    from isolarm.util.jit.dispatch import KernelDispatcher

Function = TypeVar("Function", bound=Callable[..., Any])

_DEFAULT_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_BLAS = "scipy.linalg.cython_blas"
_INEXACT_MODULES = {
    f"isolarm.engine.detection.{name}" for name in ("envelope", "rhythm", "views", "yardstick")
}
"""Modules whose kernels omit array dimensions, and are therefore compiled at their first call."""

_kernels: list["Kernel"] = []


class Kernel:
    warn_if_unprepared: ClassVar[bool] = False
    """Set by a process that loads, in advance, every kernel that it expects to call."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        functools.update_wrapper(self, function)
        self.py_func = function
        self.name = f"{function.__module__}:{function.__qualname__}"
        self.options = _DEFAULT_OPTIONS | options
        self.has_exact_annotations = function.__module__ not in _INEXACT_MODULES
        if self.has_exact_annotations:
            _kernels.append(self)

    @functools.cached_property
    def dispatcher(self) -> "KernelDispatcher":
        _import_numba()
        from isolarm.util.jit.dispatch import KernelDispatcher

        return KernelDispatcher(self)

    @functools.cached_property
    def compiled(self) -> Any:
        return self.dispatcher.function

    @functools.cached_property
    def _numba_type_(self) -> Any:
        """The numba type, which lets other kernels call this one. It is cached in its callers."""
        _import_numba()
        from isolarm.util.jit.compiler import create_callee

        self._callee = create_callee(self.py_func, self.options)
        return self._callee._numba_type_

    def __call__(self, *arguments: Any) -> Any:
        return self.compiled(*arguments)

    def iter_globals(self) -> Iterator[object]:
        """Yield the globals that the kernel reads, including attributes of modules."""
        names = self.py_func.__code__.co_names
        scope = self.py_func.__globals__
        for value in (scope[name] for name in names if name in scope):
            if not isinstance(value, ModuleType):
                yield value
            elif value.__name__ != "numpy":
                yield from (vars(value)[name] for name in names if name in vars(value))


@functools.cache
def _import_numba() -> None:
    """Import numba without scipy (16 MiB), which it uses only to speed up `np.convolve`."""
    importlib.import_module("numba")
    if sys.modules.setdefault(_BLAS, cast(Any, None)) is None:  # None makes an import fail
        try:
            importlib.import_module("numba.np.arraymath")
        finally:
            sys.modules.pop(_BLAS, None)


def list_entry_kernels() -> list[Kernel]:
    """Return the kernels of all imported modules, except those that other kernels call."""
    kernels = list(_kernels)
    callees = {id(value) for caller in kernels for value in caller.iter_globals()}
    return [candidate for candidate in kernels if id(candidate) not in callees]


def kernel_with(**options: Any) -> Callable[[Function], Function]:
    """Return a decorator like `kernel` that passes `options` to `numba.njit`."""

    def decorator(function: Function) -> Function:
        return cast(Function, Kernel(function, options))

    return decorator


def kernel(function: Function) -> Function:
    """Compile `function` when it is first loaded or called, and cache the result on disk.

    A kernel is called either by Python or by other kernels. In the first case its annotations must
    be exact: `int`, `float`, `bool`, numpy scalars, arrays, and tuples of those. An array is 1-D
    unless it has a marker such as `Ints2D`, and a record array is `Annotated[NDArray[Any], DTYPE]`.
    Writing to a read-only array is not detected.
    """
    return kernel_with()(function)
