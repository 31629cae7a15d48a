import os
from collections.abc import Sequence
from typing import Any, Literal

import msgspec
from pydantic import ByteSize

from isolarm.api import Alert, ConfigPath, DeliveryError, Sink
from isolarm.api.message import alert_text


class File(Sink):
    """Appends alerts to a file, which may be rotated at any time."""

    class Options(Sink.Options):
        path: ConfigPath
        """The file. It is created if missing, with mode 0640."""
        format: Literal["json", "text"] = "json"
        """One JSON object a line, or the console's text."""
        max_size: ByteSize = ByteSize(100 << 20)
        """The size at which the file is renamed to `PATH.1`, replacing any previous one."""

    options: Options

    def payload(self, alerts: Sequence[Alert]) -> str:
        if self.options.format == "text":
            return alert_text(alerts[0], self.zone)
        return msgspec.json.encode(alerts[0]).decode()

    def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        path = self.options.path
        try:
            self._append(f"{self.payload(alerts)}\n".encode())
        except OSError as error:
            raise DeliveryError(f"cannot write {path}: {error.strerror}") from None
        self.last_response = f"appended to {path}"

    def _append(self, record: bytes) -> None:
        path = self.options.path
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file() and path.stat().st_size >= self.options.max_size:
            path.replace(f"{path}.1")
        descriptor = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o640)
        with os.fdopen(descriptor, "wb") as file:
            # A full disk may have left a partial last line.
            size = os.fstat(descriptor).st_size
            is_truncated = size and os.pread(descriptor, 1, size - 1) != b"\n"
            file.write(b"\n" + record if is_truncated else record)
            file.flush()
            if path.is_file():
                os.fsync(descriptor)
