"""The `otlp` source."""

import asyncio
import codecs
from collections.abc import AsyncIterator
from typing import Any

import msgspec
from aiohttp import web
from pydantic import Field

from isolarm.api import Batch
from isolarm_plugins.sources._network.addresses import HttpAddresses
from isolarm_plugins.sources._network.web import IngestResult, RejectedError, WebListener
from isolarm_plugins.sources._positions import decode_position
from isolarm_plugins.sources.otlp import limits
from isolarm_plugins.sources.otlp.senders import InstanceSlots, SlotPosition
from isolarm_plugins.sources.otlp.translator import Translator

try:
    from google.protobuf import json_format
    from google.protobuf.message import DecodeError, Message
    from google.protobuf.wrappers_pb2 import StringValue
    from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs
    from opentelemetry.proto.collector.metrics.v1 import metrics_service_pb2 as metrics
except ImportError as error:
    raise ImportError("it needs `pip install opentelemetry-proto`, the otlp extra") from error

_JSON, _PROTOBUF = "application/json", "application/x-protobuf"
_STATUS_MESSAGE_TAG = b"\x12"
_NON_IDENTIFYING_ATTRIBUTES = (
    "telemetry.*",
    "os.*",
    "host.arch",
    "process.command*",
    "process.executable.*",
    "process.owner",
    "process.parent_pid",
    "process.runtime.*",
    "service.version",
)


class Otlp(WebListener):
    """OpenTelemetry metrics and logs over HTTP, as protobuf or JSON."""

    default_step = 60.0  # the default export interval of the SDKs
    yields_lines = False

    class Options(WebListener.Options):
        listen: HttpAddresses = Field("127.0.0.1:4318", validate_default=True)
        """One or more of `HOST:PORT` and `unix://PATH`."""
        ignore_attributes: tuple[str, ...] = _NON_IDENTIFYING_ATTRIBUTES
        """Patterns for the resource attributes that do not identify a sender."""

    options: Options

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._translator = Translator(options.ignore_attributes)
        self._slots_restored = asyncio.Event()

    async def read(self, position: Any) -> AsyncIterator[Batch]:
        """The position holds each process's slot, to keep counters separate after a restart."""
        slots = self._translator.slots = InstanceSlots(decode_position(position, SlotPosition))
        self._slots_restored.set()
        async for batch in super().read(None):
            yield batch._replace(position=slots.pop_changed_position())

    async def ingest_body(self, request: web.BaseRequest, body: bytes) -> IngestResult:
        content_type, translator = request.content_type, self._translator
        if content_type not in (_JSON, _PROTOBUF):
            raise RejectedError(415, "wrong_type", f"Content-Type must be {_PROTOBUF} or {_JSON}")
        if request.path.endswith("/v1/metrics"):
            export: Any = metrics.ExportMetricsServiceRequest()
            response: Any = metrics.ExportMetricsServiceResponse()
            await asyncio.to_thread(decode_message, body, content_type, export)
            await asyncio.to_thread(limits.check_point_count, export.resource_metrics)
            await self._slots_restored.wait()
            samples = await asyncio.to_thread(translator.to_samples, export.resource_metrics)
            if samples.skipped:
                response.partial_success.rejected_data_points = sum(samples.skipped.values())
                response.partial_success.error_message = ", ".join(samples.skipped)
            self.buffer.put_decoded(samples, len(body) + 32 * len(samples))
        elif request.path.endswith("/v1/logs"):
            export, response = logs.ExportLogsServiceRequest(), logs.ExportLogsServiceResponse()
            await asyncio.to_thread(decode_message, body, content_type, export)
            await asyncio.to_thread(limits.check_log_count, export.resource_logs)
            records = await asyncio.to_thread(translator.to_records, export.resource_logs)
            self.buffer.put_decoded(records, len(records.data) + records.fields.nbytes)
        else:
            raise RejectedError(404, "wrong_path", "only /v1/metrics and /v1/logs are served")
        return self.buffer.create_commit_future(), _encode_response(response, content_type)

    def create_error_response(self, request: web.BaseRequest, message: str) -> web.Response:
        """Encode a `google.rpc.Status` directly, because its class is in another package."""
        if request.content_type != _PROTOBUF:
            return web.json_response({"message": message})
        length_and_text = StringValue(value=message).SerializeToString()[1:]
        return web.Response(body=_STATUS_MESSAGE_TAG + length_and_text, content_type=_PROTOBUF)


def decode_message(body: bytes, content_type: str, message: Message) -> None:
    """Parse `body` into `message`, or raise RejectedError."""
    try:
        if content_type == _PROTOBUF:
            limits.check_protobuf_size(body, message.DESCRIPTOR)
            message.ParseFromString(body)
        else:
            limits.check_json_size(body)
            # OTLP's trace and span ids are hex. They decode as base64, and are never used.
            document = msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8) or b"{}", type=dict)
            json_format.ParseDict(document, message, ignore_unknown_fields=True)
    except (DecodeError, json_format.Error, ValueError, RecursionError) as error:
        raise RejectedError(400, "malformed", f"not an OTLP request: {str(error)[:300]}") from None


def _encode_response(message: Message, content_type: str) -> web.Response:
    if content_type == _JSON:
        return web.json_response(json_format.MessageToDict(message))
    return web.Response(body=message.SerializeToString(), content_type=_PROTOBUF)
