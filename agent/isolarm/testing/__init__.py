"""For the authors of plugins: contract suites, a recording sink and a fake clock.

The suites are in the modules `sources`, `parsers`, `detectors` and `sinks`. They need pytest.
"""

import pytest

from isolarm.testing.helpers import FakeClock, RecordingSink, create

# Make failed assertions in the suites show their values, as they do in test files.
for _suite in ("detectors", "parsers", "plugins", "sinks", "sources"):
    pytest.register_assert_rewrite(f"{__name__}.{_suite}")

__all__ = ["FakeClock", "RecordingSink", "create"]
