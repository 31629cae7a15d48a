"""The `socket` source."""

from isolarm_plugins.sources._network.addresses import LineAddresses
from isolarm_plugins.sources._network.lines import LineListener


class Socket(LineListener):
    """Lines in any format, over TCP, UDP or a Unix socket."""

    class Options(LineListener.Options):
        listen: LineAddresses
        """One or more of `tcp://HOST:PORT`, `udp://HOST:PORT`, `unix://PATH`, `unixgram://PATH`."""
