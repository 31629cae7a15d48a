import asyncio
import inspect

import pytest

from isolarm.api import InputError
from support.network import make_source


async def read_first_batch(source, position):
    batches = source.read(position)
    return await anext(batches) if inspect.isasyncgen(batches) else next(batches)


@pytest.mark.parametrize(
    ("section", "position"),
    [
        ({"type": "demo"}, "1798884000"),
        ({"type": "file", "paths": "app.log"}, {}),
        ({"type": "journald"}, {"cursor": "s=1"}),
        ({"type": "journald"}, {"cursor": "s=1", "time": 1, "boot": 2}),
        ({"type": "journald"}, []),
        ({"type": "otlp"}, {"[]": "process"}),
        ({"type": "prometheus", "url": "127.0.0.1:9090", "queries": {"a": "b"}}, [1.0]),
        ({"type": "statsd"}, "sender 1"),
    ],
)
def test_position_of_wrong_type_is_rejected_before_any_io(section, position):
    with pytest.raises(InputError, match="the stored position is invalid"):
        asyncio.run(read_first_batch(make_source(**section), position))
