"""The `statsd` source."""

from pydantic import Field

from isolarm_plugins.sources._network.addresses import MessageAddresses
from isolarm_plugins.sources._network.lines import LineListener


class StatsD(LineListener):
    """StatsD and DogStatsD over UDP, TCP or a Unix socket."""

    default_format = "statsd"
    allows_length_prefix = True

    class Options(LineListener.Options):
        listen: MessageAddresses = Field("udp://127.0.0.1:8125", validate_default=True)
        """One or more of `udp://HOST:PORT`, `tcp://HOST:PORT`, `HOST:PORT` (both), `unix://PATH`."""
