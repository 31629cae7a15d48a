import time

from isolarm.api import ConfigPath, Duration, Sample, Source


class Spool(Source):
    """How many files wait in a folder, and how long the oldest has waited."""

    class Options(Source.Options):
        folder: ConfigPath
        """The folder in which jobs wait."""
        every: Duration = 5.0
        """How often to look."""

    def read(self, position):
        while True:
            times = [job.stat().st_mtime for job in self.options.folder.iterdir()]
            waited = time.time() - min(times) if times else 0.0
            yield [Sample("waiting", len(times)), Sample("oldest_seconds", waited)], None
            time.sleep(self.options.every)
