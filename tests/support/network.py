"""Runs an asynchronous source on its own event loop, without a daemon."""

import asyncio
import contextlib
import http.client
import math
import re
import subprocess
import threading
from collections import Counter
from zoneinfo import ZoneInfo

from isolarm.api import Lines, ParserContext, Records, Samples
from isolarm.engine.settings import SourceSettings
from isolarm.registry import get_default_registry
from support.daemon import wait_for
from support.programs import require_program


def send_post(port, body, headers=None, path="/"):
    """Post to loopback, and return the response with its content in `body`."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        client.request("POST", path, body, headers or {})
        response = client.getresponse()
        response.body = response.read()
        return response


def make_certificate(directory):
    cert, key = directory / "cert.pem", directory / "key.pem"
    flags = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    command = [require_program("openssl"), *flags.split(), "-out", cert, "-keyout", key]
    command += ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, check=True, capture_output=True)
    return {"cert": str(cert), "key": str(key)}


def make_source(**section):
    return get_default_registry().create_spec("source", section, SourceSettings).create()


def make_parser(name, **options):
    spec = get_default_registry().create_spec("parser", {"type": name, **options})
    return spec.create(ParserContext(ZoneInfo("UTC")))


def list_sample_rows(samples):
    """Return each sample as (series, time, value), with None for no time."""
    times = [None if math.isnan(time) else time for time in samples.times.tolist()]
    series = [samples.catalog[index] for index in samples.series]
    return list(zip(series, times, samples.values.tolist(), strict=True))


class AsyncSourceHarness:
    def __init__(self, source, position=None):
        self.source = source
        self.batches = []
        self.consuming = threading.Event()
        """Clear it to simulate a busy daemon."""
        self.consuming.set()
        self.commit_result = True
        """The argument for each `on_commit`. With None, the test calls it."""
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever)
        self._thread.start()
        self._read_task = None
        try:
            self._call(source.open())
        except Exception:
            self.stop()
            raise
        self._read_task = self._call(self._start(position))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result(100)

    async def _start(self, position):
        return asyncio.create_task(self._read(position))

    async def _read(self, position):
        async for batch in self.source.read(position):
            self.batches.append(batch)
            while not self.consuming.is_set():
                await asyncio.sleep(0.01)
            if batch.on_commit and self.commit_result is not None:
                batch.on_commit(self.commit_result)

    async def _finish(self):
        await self.source.close()
        if self._read_task:
            await asyncio.wait(
                [self._read_task], timeout=5 if hasattr(self.source, "buffer") else 0
            )
            if not self._read_task.cancel():
                self._read_task.result()
            await asyncio.wait([self._read_task])
        await self.loop.shutdown_asyncgens()

    def abort(self):
        """Cancel reading before closing, as the daemon does after its shutdown timeout."""
        task, self._read_task = self._read_task, None
        self.loop.call_soon_threadsafe(task.cancel)
        wait_for(task.done)
        self.stop()

    def stop(self):
        if not self.loop.is_closed():
            self.consuming.set()
            try:
                self._call(self._finish())
            finally:
                self.loop.call_soon_threadsafe(self.loop.stop)
                self._thread.join()
                self.loop.close()

    def list_data(self, data_type):
        return [batch.data for batch in list(self.batches) if isinstance(batch.data, data_type)]

    @property
    def lines(self):
        return b"".join(lines.data for lines in self.list_data(Lines)).decode().split("\n")[:-1]

    @property
    def samples(self):
        return [row for samples in self.list_data(Samples) for row in list_sample_rows(samples)]

    @property
    def records(self):
        return self.list_data(Records)

    @property
    def dropped(self):
        return sum((Counter(batch.dropped) for batch in list(self.batches)), Counter())

    def wait_for_lines(self, count):
        wait_for(lambda: len(self.lines) >= count)
        return self.lines


def decode_frames_reference(stream, is_syslog, max_frame):
    """Return the lines of a complete `stream` and its oversized frame count, in plain Python."""
    lines, oversized_count = [], 0
    while stream:
        if is_syslog and (count := re.match(rb"(\d{1,9}) (?=<)", stream)) and int(count[1]):
            size, stream = int(count[1]), stream[count.end() :]
            if size <= max_frame and size > len(stream):
                break
            frame, stream = re.sub(rb"[\r\n]", b" ", stream[:size].rstrip(b"\n\0")), stream[size:]
        else:
            frame = re.match(rb"[^\n\0]*" if is_syslog else rb"[^\n]*", stream)[0]
            size, stream = len(frame), stream[len(frame) + 1 :]
        oversized_count += size > max_frame
        if size <= max_frame and (frame or not is_syslog):
            lines.append(frame + b"\n")
    return b"".join(lines), oversized_count
