"""The `journald` source."""

import os
import select
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal

import msgspec

from isolarm.api import Batch, ConfigPath, InputError, Source
from isolarm.toolkit.textio import CHUNK_BYTES, LineSplitter
from isolarm_plugins.sources._positions import decode_position
from isolarm_plugins.sources.journald.entries import JOURNAL_FIELDS, Entry, EntryParser
from isolarm_plugins.sources.journald.units import UNIT_FIELDS, UnitFilter

MAX_ENTRY_BYTES = 4 * 1024 * 1024
_READ_TIMEOUT_SECONDS = 0.9
_LINGER_SECONDS = 0.05
_BACKLOG = ("",)
"""The journal has one origin, with an empty name."""
_EMPTY_JOURNAL_POSITION: dict[str, Any] = {}
"""Stored if `start: end` finds no entry, so that a restart does not seek to the end again."""


class JournalPosition(msgspec.Struct, forbid_unknown_fields=True):
    """The stored position of a `journald` source: the last entry that was read."""

    cursor: str
    time: int
    """Unix time in microseconds."""


class Journald(Source):
    """Reads the systemd journal, through journalctl."""

    yields_lines = False

    class Options(Source.Options):
        units: list[str] = []
        """The units to read, as names or globs such as `nginx` or `app-*`; by default, all."""
        start: Literal["beginning", "end"] = "beginning"
        """Where to start reading the journal at the first start."""
        directory: ConfigPath | None = None
        """A directory of journal files to read instead of this host's journal."""

    options: Options
    rereadable = True

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._unit_filter = UnitFilter(options.units)

    def read(self, position: Any) -> Iterator[Batch]:
        is_empty = position == _EMPTY_JOURNAL_POSITION
        last = None if is_empty else decode_position(position, JournalPosition)
        if position is None and self.options.start == "end":
            for batch in self._read_batches(["--lines=1"], None):
                last = batch.position or last
            yield Batch(position=last or _EMPTY_JOURNAL_POSITION, backlog=_BACKLOG)
        # Catch up in a separate run, because `--follow` does not signal the end of the backlog.
        for batch in self._read_after(last, []):
            last = batch.position or last
            yield batch._replace(backlog=_BACKLOG)
        access_error = self._check_access()
        yield Batch(error=access_error)
        for batch in self._read_after(last, ["--follow"]):
            if access_error and batch.data:
                access_error = self._check_access()
            yield batch._replace(error=access_error)
        raise InputError("journalctl has stopped")

    def history(self) -> Iterator[Batch]:
        for batch in self._read_after(None, []):
            yield batch._replace(backlog=_BACKLOG)
        if access_error := self._check_access():
            raise InputError(access_error)

    def _check_access(self) -> str | None:
        """Return why entries are inaccessible, or None. With JSON output journalctl is silent."""
        stderr = self._spawn_journalctl(["--lines=0"], subprocess.PIPE).communicate()[1]
        if b"not seeing messages" in stderr:
            return "only this user's journal can be read; add it to the group systemd-journal"
        return "there are no journal files" if b"No journal files" in stderr else None

    def _read_after(self, last: JournalPosition | None, flags: Sequence[str]) -> Iterator[Batch]:
        """Read the entries after `last`, seeking by its time if journalctl rejects its cursor."""
        # `--follow` implies `--boot`, the current boot of one host, unless `--boot=all` follows it.
        flags = [*flags, "--boot=all", "--no-tail", *self._unit_filter.flags]
        # --after-cursor would skip a new entry whenever the cursor's own entry is gone.
        seek_flags = [f"--cursor={last.cursor}"] if last else []
        try:
            yield from self._read_batches([*flags, *seek_flags], last)
        except InputError as error:
            if last is None or "cursor" not in str(error):
                raise
            seconds, microseconds = divmod(last.time + 1, 1_000_000)
            yield from self._read_batches([*flags, f"--since=@{seconds}.{microseconds:06}"], last)

    def _read_batches(self, flags: Sequence[str], last: JournalPosition | None) -> Iterator[Batch]:
        """Run journalctl with `flags`, and yield all its entries except `last`."""
        # In a config, the options include those that every source has.
        parser = EntryParser(getattr(self.options, "programs", {}))
        splitter = LineSplitter(max_line=MAX_ENTRY_BYTES)
        for output in self._iter_output(flags):
            entries, position, dropped = [], None, Counter[str]()
            for line in splitter.feed(output).splitlines():
                try:
                    entry = msgspec.json.decode(line, type=Entry)
                except msgspec.DecodeError:
                    dropped["max_entry_bytes"] += line.startswith(b"{")
                    continue
                if last is None or entry["__CURSOR"] != last.cursor:
                    microseconds = int(entry["__REALTIME_TIMESTAMP"])
                    position = JournalPosition(entry["__CURSOR"], microseconds)
                    if self._unit_filter.matches_entry(entry):
                        entries.append(entry)
            yield Batch(parser.parse(entries) or (), position, dropped=+dropped)

    def _iter_output(self, flags: Sequence[str]) -> Iterator[bytes]:
        """Yield journalctl's JSON output in chunks, and an empty chunk at each read timeout."""
        fields = ",".join(dict.fromkeys([*JOURNAL_FIELDS, *UNIT_FIELDS]))
        flags = ["--output=json", "--all", f"--output-fields={fields}", *flags]
        with tempfile.TemporaryFile() as stderr, self._spawn_journalctl(flags, stderr) as process:
            assert process.stdout
            try:
                is_eof = False
                while not is_eof:
                    output, is_eof = _read_chunk(process.stdout.fileno())
                    yield output
                if status := process.wait():
                    stderr.seek(0)
                    message = stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise InputError(f"journalctl failed: {message or f'status {status}'}")
            finally:
                process.kill()

    def _spawn_journalctl(
        self, flags: Sequence[str], stderr: IO[bytes] | int
    ) -> subprocess.Popen[bytes]:
        if self.options.directory:
            flags = [*flags, "--merge", f"--directory={self.options.directory}"]
        try:
            return subprocess.Popen(
                ["journalctl", *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                start_new_session=True,  # only the daemon should receive Ctrl-C
            )
        except OSError as error:
            raise InputError(f"cannot run journalctl: {error.strerror}") from None


def _read_chunk(descriptor: int) -> tuple[bytes, bool]:
    """Read until a pause of `_LINGER_SECONDS`. Return the bytes, and whether input has ended."""
    output, timeout, poller = bytearray(), _READ_TIMEOUT_SECONDS, select.poll()
    deadline = time.monotonic() + timeout
    poller.register(descriptor, select.POLLIN)
    while len(output) < CHUNK_BYTES and timeout > 0 and poller.poll(timeout * 1000):
        if not (data := os.read(descriptor, CHUNK_BYTES)):
            return bytes(output), True
        output += data
        timeout = min(_LINGER_SECONDS, deadline - time.monotonic())
    return bytes(output), False
