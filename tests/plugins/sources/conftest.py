import contextlib

import pytest

from support.daemon import find_free_port
from support.network import AsyncSourceHarness, make_source


@pytest.fixture
def port():
    return find_free_port()


@pytest.fixture
def start_source():
    """Return a function that starts a source from its config section."""
    with contextlib.ExitStack() as stack:

        def start_harness(position=None, **section):
            return stack.enter_context(AsyncSourceHarness(make_source(**section), position))

        yield start_harness
