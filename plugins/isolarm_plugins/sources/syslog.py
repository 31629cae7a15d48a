"""The `syslog` source."""

from pydantic import Field

from isolarm_plugins.sources._network.addresses import MessageAddresses
from isolarm_plugins.sources._network.lines import LineListener


class Syslog(LineListener):
    """Syslog over UDP, TCP in both framings, or a Unix socket."""

    default_format = "syslog"
    is_syslog = True

    class Options(LineListener.Options):
        listen: MessageAddresses = Field("127.0.0.1:5514", validate_default=True)
        """One or more of `udp://HOST:PORT`, `tcp://HOST:PORT`, `HOST:PORT` (both), `unix://PATH`."""
