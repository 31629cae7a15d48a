"""Drives a source whose `read` is a plain generator, and stores its position as the daemon does."""

import time
from collections import Counter, defaultdict

from isolarm.api import Lines, Records
from isolarm.state.scopes import decode, encode
from isolarm.toolkit.spans import decode_spans

TIMEOUT_SECONDS = 30


class SyncSourceHarness:
    def __init__(self, source):
        self.source = source
        self.position = None
        """The latest position, encoded."""
        self.lines = []
        self.lines_by_origin = defaultdict(list)
        self.dropped = Counter()
        self.ended = []
        self.last_batch = None
        self._batches = None

    def read_batch(self):
        """Read the next batch. After `stop`, restart the source from `position`."""
        self._batches = self._batches or self.source.read(self.position and decode(self.position))
        batch = self.last_batch = next(self._batches)
        if batch.position is not None:
            self.position = encode(batch.position)
        if isinstance(batch.data, Lines):
            lines = batch.data.data.decode().split("\n")
            assert lines.pop() == ""
            self.lines += lines
            self.lines_by_origin[batch.data.origin] += lines
        elif isinstance(batch.data, Records):
            self.lines += decode_spans(batch.data.data, batch.data.lines)
        self.dropped.update(batch.dropped)
        self.ended += batch.ended
        return batch

    def read_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            assert time.monotonic() < deadline, f"timeout at {self.lines[-5:]}: {self.last_batch}"
            self.read_batch()

    def drain(self, empty_batch_count=6):
        """Read until `empty_batch_count` consecutive batches have neither data nor a backlog."""
        empty_count = 0
        while empty_count < empty_batch_count:
            batch = self.read_batch()
            empty_count = 0 if batch.data or batch.backlog else empty_count + 1

    def assert_next_lines(self, *expected):
        """Assert that the source yields exactly the `expected` lines and then becomes idle."""
        self.read_until(lambda: len(self.lines) >= len(expected))
        self.drain()
        assert self.lines == list(expected)
        self.lines = []

    def stop(self):
        if self._batches:
            self._batches.close()
        self._batches = None
