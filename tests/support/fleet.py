"""Opens and resolves incidents in a running daemon on demand."""

NORMAL, HIGH = 1, 500


class Fleet:
    """A CSV file with one row per host and window, in which `HIGH` opens an incident."""

    def __init__(self, directory, hosts, *, start=1_700_000_400, step=600):
        self.hosts = [f"web-{index:04}" for index in range(hosts)]
        self.next_window, self._step = start, step
        self._path = directory / "fleet.csv"
        self._path.write_text("time,host,load\n")
        self.source = {
            "type": "file",
            "paths": [self._path],
            "step": step,
            "by": ["host"],
            "detect": {"metrics": {"load": {"limits": {"max": 100}}}},
        }

    def write(self, value, windows=1):
        with self._path.open("a") as file:
            for _ in range(windows):
                file.writelines(f"{self.next_window},{host},{value}\n" for host in self.hosts)
                self.next_window += self._step
