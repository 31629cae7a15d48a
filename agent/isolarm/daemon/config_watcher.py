"""Detects changes to the config file."""

import asyncio
import contextlib
from collections.abc import Callable
from pathlib import Path

from isolarm.config.loading import Config

POLL_SECONDS = 0.5


async def watch_config(
    path: Path, get_config: Callable[[], Config], reload_requested: asyncio.Event
) -> None:
    """Set `reload_requested` when the content of `path` changes, while the config has `watch`.

    Comparing the content also detects a replaced file, symlink or directory.
    """
    handled_text = previous_text = get_config().text
    while True:
        await asyncio.sleep(POLL_SECONDS)
        if not get_config().watch:
            handled_text = previous_text = get_config().text
            continue
        with contextlib.suppress(OSError):  # An editor may have renamed the file temporarily.
            text = await asyncio.to_thread(path.read_bytes)
            # A partly written config may be valid and would drop sources: require two equal reads.
            if text == previous_text != handled_text:
                handled_text = text
                reload_requested.set()
            previous_text = text
