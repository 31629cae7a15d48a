"""Loads the kernels that a config can need, so that none is compiled while data waits."""

import asyncio
import itertools
import time

import structlog

from isolarm.config.loading import Config
from isolarm.daemon.systemd import notify_systemd
from isolarm.engine.detection.settings import DEFAULT_DETECTORS
from isolarm.util.jit import Kernel, list_entry_kernels
from isolarm.util.jit.precompile import fill_cache, find_uncached

PROGRESS_LOG_SECONDS = 5
TIMEOUT_EXTENSION_SECONDS = 120

log = structlog.get_logger()


def load_cached_kernels(config: Config, *, is_worker: bool = False) -> list[Kernel]:
    """Load the kernels that `config` can need, and return those that must be compiled first."""
    if not (config.sources or is_worker):
        return []
    _import_plugins(config, is_worker)
    kernels = list_entry_kernels()
    uncached = find_uncached(kernels)
    for kernel in kernels:
        if kernel not in uncached:
            _load_kernel(kernel)
    # Restoring the state may call kernels, and precedes `compile_kernels`.
    Kernel.warn_if_unprepared |= not uncached
    return uncached


async def compile_kernels(kernels: list[Kernel]) -> None:
    """Compile and load `kernels`, reporting progress to the log and to systemd."""
    if not kernels:
        return
    started_at, compiled = time.monotonic(), set[Kernel]()
    reporter = asyncio.create_task(_report_progress(compiled, len(kernels)))
    try:
        await fill_cache(kernels, compiled.add)
        for kernel in kernels:  # compiles in this process if no cache is writable
            await asyncio.to_thread(_load_kernel, kernel)
            compiled.add(kernel)
    finally:
        reporter.cancel()
    Kernel.warn_if_unprepared = True
    seconds = round(time.monotonic() - started_at, 1)
    log.info("kernels compiled", count=len(kernels), seconds=seconds)


def _import_plugins(config: Config, is_worker: bool) -> None:
    """Import the plugins that are selected at run time. Validation has imported the others."""
    if is_worker:
        config.registry.load_all("detector")  # each agent's config names its own
        return
    for source in config.sources.values():
        settings = config.resolve_source_settings(source)
        if source.plugin.yields_lines and settings.format is None:
            config.registry.load_all("parser")
        if not (settings.detect.detectors or config.cluster):
            for section in DEFAULT_DETECTORS:
                config.registry.load("detector", str(section["type"]))


def _load_kernel(kernel: Kernel) -> None:
    try:
        kernel.dispatcher.load()
    except Exception as error:  # the config may never call it
        log.warning("kernel cannot be loaded", kernel=kernel.name, error=str(error).strip()[:300])


async def _report_progress(compiled: set[Kernel], total: int) -> None:
    for second in itertools.count():
        notify_systemd(
            status=f"Compiling kernels: {len(compiled)} of {total}",
            extend_timeout_usec=TIMEOUT_EXTENSION_SECONDS * 1_000_000,
        )
        if second % PROGRESS_LOG_SECONDS == 0:
            log.info("compiling kernels", done=len(compiled), total=total)
        await asyncio.sleep(1)
