"""The disk cache of compiled kernels, which replaces numba's.

numba's cache raises on a truncated file, runs corrupt machine code, misses a change to a callee or
constant in another file, and ignores the entries of a read-only installation.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
import uuid
from pathlib import Path
from types import CodeType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, serialize
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target

from isolarm.util.jit import Kernel, compiler, lowering

SUFFIX = ".kernel"

_CHECKSUM_SIZE = hashlib.sha256().digest_size


class KernelCache:
    """An entry is one file: a checksum, then the pickled machine code.

    The file's name has a digest of the code, the signature, the processor and library versions.
    """

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.directory: Path | None = None
        """The directory to which entries are written; None if no directory is writable."""
        with contextlib.suppress(RuntimeError):
            locator = caching.CompileResultCacheImpl(kernel.py_func).locator
            self.directory = Path(locator.get_cache_path())
        installed = Path(inspect.getfile(kernel.py_func)).with_name("__pycache__")
        candidates = self.directory, None if numba.config.CACHE_DIR else installed
        self._search_path = [path for path in candidates if path]

    def get_file_name(self, signature: tuple[Any, ...]) -> str:
        digest = _hash_value((self._code_digest, repr(signature))).hex()[:32]
        return f"{self._kernel.py_func.__name__}.{digest}{SUFFIX}"

    def read_entry(self, signature: tuple[Any, ...]) -> bytes | None:
        """Return the payload of the entry for `signature`, if it exists and is intact."""
        for directory in self._search_path:
            with contextlib.suppress(OSError):
                content = (directory / self.get_file_name(signature)).read_bytes()
                checksum, payload = content[:_CHECKSUM_SIZE], content[_CHECKSUM_SIZE:]
                if checksum == hashlib.sha256(payload).digest():
                    return payload
        return None

    def load_overload(self, signature: tuple[Any, ...], context: Any) -> Any:
        if (payload := self.read_entry(signature)) is None:
            return None
        _initialize_context(context)
        return CompileResult._rebuild(context, *pickle.loads(payload))

    def save_overload(self, signature: tuple[Any, ...], result: Any) -> None:
        if self.directory is None or result.library.has_dynamic_globals:
            return
        payload = serialize.dumps(result._replace(type_annotation="")._reduce())
        temporary = self.directory / f"{uuid.uuid4().hex}.tmp"
        with contextlib.suppress(OSError):  # a full disk must not fail the call
            try:
                temporary.write_bytes(hashlib.sha256(payload).digest() + payload)
                temporary.replace(self.directory / self.get_file_name(signature))
            finally:
                temporary.unlink(missing_ok=True)

    @functools.cached_property
    def _code_digest(self) -> bytes:
        return _hash_value((_hash_toolchain(), self._kernel))


@functools.cache
def _hash_toolchain() -> bytes:
    versions = sys.implementation.cache_tag, *(x.__version__ for x in (numba, llvmlite, np))
    processor = cpu_target.target_context.codegen().magic_tuple()
    pipeline = tuple(_hash_file(inspect.getfile(module)) for module in (compiler, lowering))
    settings = numba.config.BOUNDSCHECK, int(numba.config.OPT)
    return _hash_value((versions, processor, pipeline, settings))


@functools.cache
def _initialize_context(context: Any) -> None:
    context.refresh()


@functools.cache
def _hash_file(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _hash_value(value: object, callers: tuple[Kernel, ...] = ()) -> bytes:
    """Hash a value that numba compiles into a kernel: a callee, an intrinsic or a constant."""
    if isinstance(value, np.ndarray):
        content = repr((value.dtype, value.shape)).encode() + value.tobytes()
    elif isinstance(value, Kernel) and value not in callers:
        # The imported code is hashed, because an upgrade may since have replaced its file.
        parts = value.name, *value.options.items(), value.py_func.__code__, *value.iter_globals()
        content = _hash_value(parts, (*callers, value))
    elif isinstance(value, CodeType):
        content = _hash_value((value.co_code, value.co_names, value.co_consts))
    elif isinstance(value, tuple):
        content = b"".join(_hash_value(item, callers) for item in value)
    elif isinstance(value, set | frozenset):
        content = b"".join(sorted(map(_hash_value, value)))
    elif callable(value) or hasattr(type(value), "_numba_type_"):
        has_source = hasattr(type(value), "_numba_type_")
        content = _hash_file(inspect.getfile(type(value))) if has_source else b""
        content += repr([getattr(value, name, None) for name in ("__name__", "_fields")]).encode()
    else:
        content = repr(value).encode()
    return hashlib.sha256(content).digest()


def remove_unused_entries(kernels: list[Kernel]) -> None:
    """Remove all other entries, including numba's own, from the directories of `kernels`."""
    dispatchers = [kernel.dispatcher for kernel in kernels]
    used_names = {item.cache.get_file_name(item.signature) for item in dispatchers}
    for directory in {item.cache.directory for item in dispatchers if item.cache.directory}:
        for path in directory.iterdir():
            if path.suffix in (SUFFIX, ".nbi", ".nbc") and path.name not in used_names:
                path.unlink(missing_ok=True)
