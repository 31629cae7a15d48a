"""Generate varied log lines for benchmarks/logs.py, with new random values in each line."""

import json
import random
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

PATHS = (
    *("/", "/login", "/health", "/api/v1/users/{n}", "/api/v1/orders/{n}/items", "/cart"),
    *("/static/js/app.{hex}.js", "/search?q={word}&page={small}", "/products/{word}", "/feed.xml"),
)
AGENTS = (
    "Mozilla/5.0 (Windows NT 10.0; Win64; x64) AppleWebKit/537.36 (KHTML, like Gecko) "
    "Chrome/131.0.0.0 Safari/537.36",
    "Mozilla/5.0 (X11; Linux x86_64; rv:133.0) Gecko/20100101 Firefox/133.0",
    "curl/8.5.0",
    "okhttp/4.12.0",
)
WORDS = ("alpha", "billing", "catalog", "delta", "export", "fraud", "gateway", "ledger", "mailer")
MESSAGES = (
    ("INFO", "Accepted connection from {ip} port {n}"),
    ("INFO", "Request {hex} completed in {small} ms"),
    ("INFO", "Received block blk_{n}{n} of size {n} from /{ip}"),
    ("INFO", "User u{n} signed in from {ip}"),
    ("INFO", "Flushed {small} segments to /var/lib/{word}/part-{n}.db"),
    ("INFO", "Scheduled job {n} on worker {small} with priority {small}"),
    ("INFO", "Session {hex} closed after {n} bytes"),
    ("INFO", "Finished task {small}.0 in stage {small}.0 (TID {n}), {n} bytes sent to the driver"),
    ("DEBUG", "Cache lookup for {word}:{n} hit={small} miss={small}"),
    ("DEBUG", "Heartbeat from node-{small} acknowledged"),
    ("WARN", "Slow query on table {word} took {n} ms"),
    ("WARN", "Retrying call to {ip}:{n}, attempt {small}"),
    ("ERROR", "Connection to {ip} failed: timeout after {small} s"),
    ("ERROR", "Could not write /var/lib/{word}/part-{n}.db: no space left"),
)
MESSAGE_WEIGHTS = (20, 20, 12, 8, 5, 5, 10, 6, 6, 5, 1, 1, 0.5, 0.1)
STATUSES = (200,) * 85 + (201, 204, 301, 302, 304, 304, 304, 304, 400, 401, 403, 404, 404, 404, 500)


class _RandomValues(dict[str, object]):
    def __missing__(self, name: str) -> object:
        bits = random.getrandbits(32)
        match name:
            case "ip":
                return f"10.{bits & 255}.{bits >> 8 & 255}.{bits >> 16 & 255}"
            case "hex":
                return f"{bits:08x}"
            case "word":
                return WORDS[bits % len(WORDS)]
        return bits % (100 if name == "small" else 100_000)


def _fill_placeholders(text: str) -> str:
    return text.format_map(_RandomValues())


def _make_message() -> tuple[str, str]:
    level, text = random.choices(MESSAGES, MESSAGE_WEIGHTS)[0]
    return level, _fill_placeholders(text)


def make_access_line(time: datetime) -> str:
    request = (
        f"{random.choice(('GET', 'GET', 'GET', 'POST'))} {_fill_placeholders(random.choice(PATHS))}"
    )
    referrer = random.choice(("-", "https://example.com/"))
    return (
        f'{_fill_placeholders("{ip}")} - - [{time:%d/%b/%Y:%H:%M:%S} +0000] "{request} HTTP/1.1" '
        f'{random.choice(STATUSES)} {random.lognormvariate(8, 1):.0f} "{referrer}" '
        f'"{random.choice(AGENTS)}" {random.lognormvariate(-3, 0.6):.3f}'
    )


def make_json_line(time: datetime) -> str:
    level, message = _make_message()
    return json.dumps(
        {
            "time": time.isoformat(timespec="milliseconds"),
            "level": level.lower(),
            "msg": message,
            "service": random.choice(WORDS),
            "request_id": _fill_placeholders("{hex}{hex}"),
            "status": random.choice(STATUSES),
            "latency_ms": round(random.lognormvariate(4, 0.6), 1),
        }
    )


def make_text_line(time: datetime) -> str:
    level, message = _make_message()
    origin = _fill_placeholders("[worker-{small}] com.example.{word}.Service")
    return f"{time:%Y-%m-%d %H:%M:%S},{time.microsecond // 1000:03} {level} {origin}: {message}"


def _make_request() -> tuple[str, str, int, int]:
    """Return a client address, a path, a status and a latency in milliseconds."""
    client, path = _fill_placeholders("{ip}"), _fill_placeholders(random.choice(PATHS))
    return client, path, random.choice(STATUSES), round(random.lognormvariate(4, 0.6))


def make_haproxy_line(time: datetime) -> str:
    client, path, status, latency = _make_request()
    return (
        f"{time:%Y-%m-%dT%H:%M:%S}+00:00 lb1 haproxy[640]: {client}:50111 "
        f"[{time:%d/%b/%Y:%H:%M:%S}.000] www~ shop/web1 0/0/0/{latency}/{latency} {status} 740 "
        f'- - ---- 4/4/1/1/0 0/0 "GET {path} HTTP/1.1"'
    )


def make_envoy_line(time: datetime) -> str:
    client, path, status, latency = _make_request()
    return (
        f'[{time:%Y-%m-%dT%H:%M:%S}.{time.microsecond // 1000:03}Z] "GET {path} HTTP/1.1" {status} '
        f'- 0 740 {latency} {latency} "{client}" "{random.choice(AGENTS)}" '
        f'"{_fill_placeholders("{hex}{hex}")}" "shop.example" "10.1.0.8:8080"'
    )


def make_gin_line(time: datetime) -> str:
    client, path, status, latency = _make_request()
    columns = f'{status} | {latency:>9}.5ms | {client:>15} | GET      "{path}"'
    return f"[GIN] {time:%Y/%m/%d - %H:%M:%S} | {columns}"


def make_w3c_line(time: datetime) -> str:
    client, path, status, latency = _make_request()
    agent = random.choice(AGENTS).replace(" ", "+")
    stem = path.partition("?")[0]
    return f"{time:%Y-%m-%d %H:%M:%S} GET {stem} {client} {agent} {status} {latency}"


def make_compose_line(time: datetime) -> str:
    return f"shop-1  | {make_json_line(time)}"


def make_otlp_line(time: datetime) -> str:
    level, message = _make_message()
    record = {
        "timeUnixNano": str(int(time.timestamp() * 1e9)),
        "severityText": level,
        "body": {"stringValue": message},
        "attributes": [{"key": "status", "value": {"intValue": str(random.choice(STATUSES))}}],
    }
    return json.dumps({"resourceLogs": [{"scopeLogs": [{"logRecords": [record]}]}]})


HEADERS = {
    "w3c": "#Fields: date time cs-method cs-uri-stem c-ip cs(User-Agent) sc-status time-taken\n"
}
FORMATS: dict[str, Callable[[datetime], str]] = {
    "access": make_access_line,
    "json": make_json_line,
    "text": make_text_line,
    "haproxy": make_haproxy_line,
    "envoy": make_envoy_line,
    "gin": make_gin_line,
    "w3c": make_w3c_line,
    "compose": make_compose_line,
    "otlp": make_otlp_line,
}


def generate_lines(log_format: str, count: int, start: float, end: float) -> Iterator[str]:
    random.seed(0)
    yield HEADERS.get(log_format, "")
    for index in range(count):
        seconds = start + (index + random.random()) * (end - start) / count
        yield FORMATS[log_format](datetime.fromtimestamp(seconds, UTC)) + "\n"
