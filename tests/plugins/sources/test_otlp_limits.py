"""The kernel that counts nested protobuf messages agrees with the decoded request."""

import random

import numpy as np
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from isolarm.toolkit.spans import as_array
from isolarm_plugins.sources.otlp import limits


def count_with_kernel(body):
    field_types = limits._build_field_types(ExportLogsServiceRequest.DESCRIPTOR)
    return limits._count_messages(as_array(body), field_types, np.empty((100, 2), np.int64), 10**6)


def count_decoded(message):
    children = []
    for field, value in message.ListFields():
        if field.message_type:
            children += [value] if hasattr(value, "ListFields") else value
    return len(children) + sum(map(count_decoded, children))


def generate_request(rng):
    request = ExportLogsServiceRequest()
    for _ in range(rng.randint(1, 3)):
        scope = request.resource_logs.add().scope_logs.add()
        for _ in range(rng.randint(1, 9)):
            record = scope.log_records.add(time_unix_nano=rng.getrandbits(63), flags=1)
            record.body.string_value = "\x12\x00" * rng.randint(0, 200)
            for _ in range(rng.randint(0, 3)):
                values = record.attributes.add(key="k").value.array_value.values
                values.add(int_value=rng.randint(-9, 9))
    return request


def test_count_matches_decoded_request():
    rng = random.Random(0)
    for _ in range(50):
        request = generate_request(rng)
        body = request.SerializeToString()
        assert count_with_kernel(body) == count_decoded(request)
        assert count_with_kernel(body[:-1]) == -1


def test_count_terminates_on_corrupt_bytes():
    rng = random.Random(0)
    for _ in range(300):
        body = bytearray(generate_request(rng).SerializeToString())
        index = rng.randrange(len(body))
        body[index : index + 1] = rng.choice([rng.randbytes(1), b"\xff" * 9 + b"\x01"])
        assert -1 <= count_with_kernel(bytes(body)) <= len(body) // 2
