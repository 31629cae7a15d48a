import os
import sys
from collections.abc import Sequence
from typing import Any, Literal

import msgspec

from isolarm.api import Alert, Sink
from isolarm.api.message import alert_text


class Console(Sink):
    """Prints alerts on standard output."""

    class Options(Sink.Options):
        format: Literal["text", "json"] = "text"
        """A few readable lines, or one JSON object a line."""

    options: Options

    def payload(self, alerts: Sequence[Alert]) -> str:
        if self.options.format == "json":
            return msgspec.json.encode(alerts[0]).decode()
        colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        return alert_text(alerts[0], self.zone, colour=colour) + "\n"

    def send(self, alerts: Sequence[Alert], receipt: Any) -> None:
        sys.stdout.buffer.write(f"{self.payload(alerts)}\n".encode())
        sys.stdout.flush()
