"""The `prometheus` source."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, model_validator

from isolarm.api import Batch, ConfigPath, Duration, InputError, Secret, Source
from isolarm.util.validation import as_list
from isolarm_plugins.sources._positions import decode_position
from isolarm_plugins.sources.prometheus.client import Client, parse_url
from isolarm_plugins.sources.prometheus.querying import Querier
from isolarm_plugins.sources.prometheus.scraping import scrape_targets

DEFAULT_STEP = 10.0


def _validate_url(url: SecretStr) -> SecretStr:
    parse_url(url)
    return url


def _validate_header(value: SecretStr) -> SecretStr:
    if not value.get_secret_value().isprintable():
        raise ValueError("must be one line of text")
    return value


SecretUrl = Annotated[Secret, AfterValidator(_validate_url)]
Header = Annotated[Secret, AfterValidator(_validate_header)]


class Prometheus(Source):
    """Scrapes Prometheus targets, or runs PromQL queries on a server."""

    rereadable = True
    yields_lines = False

    class Options(Source.Options):
        targets: Annotated[tuple[SecretUrl, ...], BeforeValidator(as_list)] = ()
        """What to scrape: URLs, or `HOST:PORT` for `http://HOST:PORT/metrics`."""
        url: SecretUrl | None = None
        """The server that runs the `queries`."""
        queries: dict[str, str] = Field(default_factory=dict)
        """PromQL queries, keyed by the metric name for their results."""
        backfill: Duration = 15 * 86400.0
        """How far back queries are read at the first start, after downtime, and in a replay."""
        token: Header | None = None
        """A bearer token. For basic authentication, put `USER:PASSWORD@` in the URL."""
        headers: dict[str, Header] = Field(default_factory=dict)
        """Extra headers for each request, such as `X-Scope-OrgID`."""
        ca: ConfigPath | None = None
        """The certificates to trust instead of the system's."""
        max_body: ByteSize = Field(ByteSize(64 << 20), gt=0)
        """The maximum size of a response, after decompression."""

        @model_validator(mode="after")
        def _validate_combination(self) -> Self:
            if bool(self.url) != bool(self.queries) or bool(self.targets) == bool(self.url):
                raise ValueError("needs either `targets` to scrape, or a `url` with `queries`")
            urls = [self.url] if self.url else self.targets
            has_auth_header = self.token or "authorization" in map(str.lower, self.headers)
            if has_auth_header and any("@" in parse_url(url).authority for url in urls):
                raise ValueError("give a token, or a user in the URL, but not both")
            return self

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._step: float = getattr(options, "step", None) or DEFAULT_STEP

    async def read(self, position: Any) -> AsyncGenerator[Batch]:
        """The position is the Unix time of the last step that was queried."""
        async with self._create_client() as client:
            if url := self.options.url:
                querier = Querier(client, parse_url(url), self.options.queries, self._step)
                batches = querier.read_live(decode_position(position, float), self.options.backfill)
            else:
                urls = [parse_url(target) for target in self.options.targets]
                batches = scrape_targets(client, urls, self._step)
            async with contextlib.aclosing(batches):
                async for batch in batches:
                    yield batch

    def history(self) -> Iterator[Batch]:
        if not self.options.url:
            raise InputError("scraped targets have no history to replay; `queries` have")
        batches = self._read_history(self.options.url)

        async def fetch_next_batch() -> Batch | None:
            return await anext(batches, None)

        with asyncio.Runner() as runner:
            while (batch := runner.run(fetch_next_batch())) is not None:
                yield batch

    async def _read_history(self, url: SecretStr) -> AsyncGenerator[Batch]:
        async with self._create_client() as client:
            querier = Querier(client, parse_url(url), self.options.queries, self._step)
            async for batch in querier.read_history(self.options.backfill):
                yield batch

    def _create_client(self) -> "contextlib.aclosing[Client]":
        headers = {name: value.get_secret_value() for name, value in self.options.headers.items()}
        if self.options.token:
            headers["Authorization"] = f"Bearer {self.options.token.get_secret_value()}"
        return contextlib.aclosing(Client(headers, self.options.ca, self.options.max_body))
