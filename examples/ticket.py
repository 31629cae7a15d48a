from isolarm.api import ConfigPath, Sink
from isolarm.api.message import alert_text


class Ticket(Sink):
    """Keeps a text file for each incident, and adds every later alert to it."""

    class Options(Sink.Options):
        folder: ConfigPath
        """Where the tickets are kept."""

    def send(self, alerts, receipt):
        (alert,) = alerts
        name = receipt or f"{alert.started_at:%Y-%m-%d}-{alert.id}.txt"
        self.options.folder.mkdir(parents=True, exist_ok=True)
        with (self.options.folder / name).open("a", encoding="utf-8") as ticket:
            print(alert_text(alert, self.zone), file=ticket)
        return name
