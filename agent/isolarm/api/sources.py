"""Sources produce data; parsers decode one format. Any parser works on any source of lines."""

from abc import ABC, abstractmethod
from collections.abc import (
    AsyncIterator,
    Callable,
    Collection,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, ClassVar, NamedTuple
from zoneinfo import ZoneInfo

from isolarm.api.plugins import InputError, Plugin
from isolarm.api.records import Lines, Record, Records
from isolarm.api.samples import Sample, Samples

Data = Lines | Records | Samples | Sequence[Sample] | Sequence[Record] | Sequence[str]


class Batch(NamedTuple):
    """One item of `Source.read`. A `(data, position)` tuple is also accepted."""

    data: Data = ()
    position: Any = None
    """Serialisable data that is committed with `data`, and passed to `read` after a restart.

    None keeps the previous position. It must not be mutated after it has been yielded.
    """
    backlog: Collection[str] = ()
    """The origins that have unread data. No window closes ahead of their event time."""
    ended: Collection[str] = ()
    """The origins that have reached end of input, so that their parsers can be released."""
    dropped: Mapping[str, int] = {}
    """Counts of input lost since the last batch, by reason. For a limit, that is its name."""
    error: str | None = None
    """An error message. The source is unhealthy for as long as its batches carry one."""
    progress: float | None = None
    """The fraction of a finite history that has been read, from 0 to 1."""
    on_commit: Callable[[bool], None] | None = None
    """Called on the event loop with True once the batch is committed, or False if that fails.

    After False its data has still been ingested, and is committed with a later transaction.
    """
    on_reject: Callable[[], None] | None = None
    """Called instead of `on_commit` if the engine fails on all of `data`, which is then discarded.

    Set it only if the sender will retry. Without it, the daemon keeps the batch and retries.
    """


class Source(Plugin, ABC):
    default_format: ClassVar[str] = "auto"
    """The parser to use if the config sets no `format`."""
    default_by: ClassVar[tuple[str, ...] | None] = None
    """The labels that split its samples into streams; None is all of them."""
    default_step: ClassVar[float | None] = None
    """The window length in seconds if the config sets no `step`; None infers it from the data."""
    yields_lines: ClassVar[bool] = True
    """Whether it can yield lines. If not, the daemon compiles no parsers for it."""
    rereadable: ClassVar[bool] = False
    """Whether it can read data that was produced while the daemon was stopped."""

    @abstractmethod
    def read(self, position: Any) -> Iterator[Batch] | AsyncIterator[Batch]:
        """Yield batches indefinitely, starting after `position`, which is None on the first run.

        A synchronous generator runs in its own thread, and an async one on the event loop. The
        next batch is requested once the previous one is ingested. After an exception, `read` is
        called again with the latest position, following a backoff.
        """

    async def open(self) -> None:
        """Acquire resources such as ports, before the daemon reports readiness."""

    async def close(self) -> None:
        """Stop accepting input. An async `read` may then yield its buffered data and return."""

    def history(self) -> Iterator[Batch]:
        """Yield the data that already exists, then return. `isolarm replay` calls this."""
        raise InputError("this type of source has no history to replay")


class ParserContext(NamedTuple):
    """The source's settings that affect parsing."""

    zone: ZoneInfo
    """The time zone of timestamps that have no offset."""
    by: tuple[str, ...] = ()
    """The columns or fields that the user splits streams by."""
    programs: Mapping[str, Any] = {}
    """The source's `programs`, for the built-in log parsers."""
    mask_name: Callable[[str], str] = str
    """Returns a metric's or label's name as the core masks it, for a parser that saves names."""


class Parser(Plugin, ABC):
    """Parses the lines of one origin. The result must not depend on batch boundaries."""

    def __init__(self, options: Plugin.Options, context: ParserContext) -> None:
        super().__init__(options)
        self.context = context

    @abstractmethod
    def parse(self, lines: Lines) -> Records | Samples | Sequence[Record] | Sequence[Sample]:
        """Parse `lines`. An invalid line must not affect the others.

        Raise InputError only if no line of the input can be parsed.
        """

    @classmethod
    def sniff(cls, lines: Lines) -> float:
        """Return the confidence, from 0 to 1, that input starting with `lines` has this format.

        `format: auto` selects the highest confidence, and buffers more lines until one is 0.5.
        """
        return 0.0

    def flush(self) -> Records | Samples | None:
        """Return buffered data. Called when the input has ended, or has been idle for seconds."""
        return None

    def save(self) -> Any:
        """Return serialisable state, which is stored and passed to `restore` after a restart."""
        return None

    def restore(self, saved: Any) -> None:
        """Resume from `saved`, a result of `save`."""
