"""Real journal files, written by systemd-journal-remote."""

import subprocess

from isolarm_plugins.sources.journald import Journald
from support.programs import require_program

START = 1_798_884_000


class Journal:
    def __init__(self, directory, start=START):
        require_program("journalctl")
        self.writer_program = require_program("/lib/systemd/systemd-journal-remote")
        self.directory, self.start, self.entry_count = directory, start, 0

    def add(self, *messages, file="a", unit="app.service", extra=(), boot="ab"):
        export = b""
        for message in messages:
            self.entry_count += 1
            fields = [
                f"__REALTIME_TIMESTAMP={(self.start + self.entry_count) * 10**6}",
                f"__MONOTONIC_TIMESTAMP={self.entry_count * 10**6}",
                f"_BOOT_ID={boot * 16}",
                f"_SYSTEMD_UNIT={unit}",
                *extra,
            ]
            body = message if isinstance(message, bytes) else message.encode()
            export += "\n".join([*fields, "MESSAGE\n"]).encode()
            export += len(body).to_bytes(8, "little") + body + b"\n\n"
        command = [self.writer_program, f"--output={self.directory}/{file}.journal", "-"]
        subprocess.run(command, input=export, check=True, capture_output=True)

    def create_source(self, **options):
        return Journald(Journald.Options(directory=self.directory, **options))
