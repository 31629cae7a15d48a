"""The `file` source."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from isolarm.api import Batch, ConfigPath, Source
from isolarm.toolkit.textio import Encoding
from isolarm.util.validation import as_list
from isolarm_plugins.sources._positions import decode_position
from isolarm_plugins.sources.file.cursor_registry import CursorRegistry, FilePosition
from isolarm_plugins.sources.file.follower import Follower
from isolarm_plugins.sources.file.history import read_history


class File(Source):
    """Follows logs and tables in files, through rotation and across restarts."""

    class Options(Source.Options):
        paths: Annotated[list[ConfigPath], Field(min_length=1), BeforeValidator(as_list)]
        """Files, directories or globs; `**` matches directories at any depth."""
        start: Literal["beginning", "end"] = "beginning"
        """Where to start reading the files that exist at the first start."""
        encoding: Encoding | None = None
        """The files' encoding, such as `cp1252`; by default, detected from each file's start."""

    options: Options
    rereadable = True

    def read(self, position: Any) -> Iterator[Batch]:
        options = self.options
        paths = [path.absolute() for path in options.paths]
        stored = decode_position(position, FilePosition) or FilePosition([], {})
        registry = CursorRegistry(paths, options.start == "end", options.encoding, stored)
        yield from Follower(registry).iter_batches()

    def history(self) -> Iterator[Batch]:
        return read_history(self.options.paths, self.options.encoding)
