"""Fills the kernel cache from child processes.

Compiling in the calling process would hold its GIL, use one core, and leave the compiler's memory
allocated.
"""

import asyncio
import contextlib
import os
import pkgutil
import sys
from collections import defaultdict
from collections.abc import Callable

from isolarm.util.jit import Kernel

MAX_PROCESSES = 2
"""Each takes about 200 MiB."""

_CHILD_CODE = f"import {__name__} as module; module.serve_requests()"


def find_uncached(kernels: list[Kernel]) -> list[Kernel]:
    """Return the kernels that have no valid cache entry, omitting those without a signature."""
    uncached = []
    for kernel in kernels:
        with contextlib.suppress(TypeError):
            if not kernel.dispatcher.is_cached():
                uncached.append(kernel)
    return uncached


async def fill_cache(kernels: list[Kernel], on_compiled: Callable[[Kernel], None]) -> None:
    """Compile `kernels`. A failure leaves a kernel uncached: loading it reports the error."""
    # One process compiles a whole module, because its kernels share callees.
    by_module = defaultdict(list)
    for kernel in kernels:
        if kernel.dispatcher.cache.directory:
            by_module[kernel.py_func.__module__].append(kernel)
    pending = sorted(by_module.values(), key=lambda group: sum(map(_measure_code_size, group)))
    process_count = min(MAX_PROCESSES, len(os.sched_getaffinity(0)), len(pending))
    async with asyncio.TaskGroup() as tasks:
        for _ in range(process_count):
            tasks.create_task(_run_child(pending, on_compiled))


def _measure_code_size(kernel: Kernel) -> int:
    callees = (x for x in kernel.iter_globals() if isinstance(x, Kernel) and x is not kernel)
    return len(kernel.py_func.__code__.co_code) + sum(map(_measure_code_size, callees))


async def _run_child(pending: list[list[Kernel]], on_compiled: Callable[[Kernel], None]) -> None:
    with contextlib.suppress(OSError):
        child = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-c", _CHILD_CODE),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        assert child.stdin and child.stdout
        try:
            while pending:
                for kernel in pending.pop():
                    child.stdin.write(f"{kernel.name}\n".encode())
                    if not await child.stdout.readline():
                        return
                    on_compiled(kernel)
        finally:
            with contextlib.suppress(ProcessLookupError):
                child.kill()
            await child.wait()


def serve_requests() -> None:
    """Compile the kernel named on each line of stdin, and reply with an empty line."""
    for line in sys.stdin:
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(line.strip()).dispatcher.load()
        print(flush=True)
