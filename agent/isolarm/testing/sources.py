"""The contract suite for sources. Subclass it, and define `make`."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from isolarm.api import Batch, Lines, Source
from isolarm.daemon.validation import as_batch, copy_via_codec, validate_batch
from isolarm.testing.plugins import PluginContract
from isolarm.util.threads import PluginThread


def _has_data(batch: Batch) -> bool:
    return bool(batch.data.data if isinstance(batch.data, Lines) else len(batch.data))


class SourceContract(PluginContract):
    timeout = 60.0
    """The time limit in seconds for one run of the source."""

    def make(self) -> Source:
        """Return a new, unopened source. A short polling interval keeps the tests fast."""
        raise NotImplementedError

    def feed(self) -> None:
        """Produce new input for the source, if it needs any. Called after `open`."""

    def run(self, is_done: Callable[[list[Batch]], object], position: Any = None) -> list[Batch]:
        """Open, feed and read a new source until `is_done(batches)`, then close it."""
        return asyncio.run(asyncio.wait_for(self._run(is_done, position), self.timeout))

    def first_data(self) -> Any:
        """Return the first non-empty data; a list of samples or records is converted to columns."""
        return self.run(lambda batches: _has_data(batches[-1]))[-1].data

    async def _run(self, is_done: Callable[[list[Batch]], object], position: Any) -> list[Batch]:
        source, thread = self.make(), PluginThread("source")
        batches: list[Batch] = []
        positions = []
        await source.open()
        feed_task = asyncio.create_task(asyncio.to_thread(self.feed))
        items: Any = source.read(position)
        is_async = inspect.isasyncgenfunction(source.read)
        try:
            while not (batches and is_done(batches)):
                read_next = partial(next, items, None)
                item = await (anext(items, None) if is_async else thread.call(read_next))
                assert item is not None, "`read` must yield indefinitely"
                batches.append(validate_batch(item))
                positions.append(as_batch(item).position)
                if on_commit := batches[-1].on_commit:
                    on_commit(True)
            await feed_task
            await (items.aclose() if is_async else thread.call(items.close))
        finally:
            await source.close()
            thread.close()
        copies = [repr(copy_via_codec(value, "its position")) for value in positions]
        assert copies == [repr(batch.position) for batch in batches], "a yielded position changed"
        return batches

    def test_yields_valid_data(self) -> None:
        assert _has_data(Batch(self.first_data()))

    def test_resumes_from_saved_position(self) -> None:
        """The second run also checks that the first released its resources, such as a port."""
        first = self.run(lambda batches: _has_data(batches[-1]))
        saved = [batch.position for batch in first if batch.position is not None]
        second = self.run(lambda batches: _has_data(batches[-1]), saved[-1] if saved else None)
        if saved and self.make().rereadable:
            assert repr(second[-1].data) != repr(first[-1].data), "it read the same data again"

    def test_clears_backlog(self) -> None:
        """The daemon sends no alert until it has received a batch with an empty `backlog`."""

        def is_caught_up(batches: list[Batch]) -> bool:
            return any(map(_has_data, batches)) and not batches[-1].backlog

        assert is_caught_up(self.run(is_caught_up))

    def test_close_without_open(self) -> None:
        asyncio.run(asyncio.wait_for(self.make().close(), self.timeout))
