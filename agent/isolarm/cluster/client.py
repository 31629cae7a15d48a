"""Sends a command's API request to the cluster's notifier."""

import asyncio
import contextlib

from msgspec import Struct
from nats.errors import NoRespondersError

from isolarm.api import InputError
from isolarm.cluster.broker import BROKER_ERRORS, RETRY_DELAY, Broker
from isolarm.cluster.wire import decode_message, encode_message
from isolarm.config.cluster import ClusterSettings

RESPONSE_TIMEOUT = 30.0


class ApiRequest(Struct):
    method: str
    path: str
    body: str | None


class ApiResponse(Struct):
    status: int
    body: bytes


class UnreachableError(InputError):
    pass


async def send_request(settings: ClusterSettings, request: ApiRequest) -> ApiResponse:
    async with contextlib.aclosing(Broker(settings)) as broker:
        try:
            await broker.connect("command", retry_forever=False)
        except BROKER_ERRORS:
            servers, error = ", ".join(settings.servers), broker.last_error
            raise UnreachableError(
                f"cannot reach the cluster's servers ({servers}): {error}"
            ) from None
        # A request without a responder was not executed, so it is safe to retry.
        for _ in range(round(2 * settings.lease / RETRY_DELAY)):
            try:
                reply = await broker.client.request(
                    broker.subjects.api, encode_message(request), RESPONSE_TIMEOUT
                )
            except NoRespondersError:
                await asyncio.sleep(RETRY_DELAY)
            except BROKER_ERRORS:
                raise UnreachableError("the cluster's notifier did not answer") from None
            else:
                response: ApiResponse = decode_message(reply.data, ApiResponse)
                return response
        raise UnreachableError(f"no worker of the cluster {settings.name} is running")
