"""An outage raises an alert in request logs of any layout."""

import json
import random
from datetime import datetime, timedelta

import pytest
from click.testing import CliRunner

from isolarm.cli import main

START = datetime.fromisoformat("2027-01-02T00:00:00Z")
OUTAGE_MINUTES = range(150, 160)
LAYOUTS = {
    "haproxy": "{time:%FT%T}+00:00 lb haproxy[7]: 10.0.0.1:9 [{time:%d/%b/%Y:%T}.000] in app/s1 "
    '0/0/0/24/24 {status} 740 - - ---- 1/1/0/0/0 0/0 "GET /cart HTTP/1.1"',
    "envoy": '[{time:%FT%T}.000Z] "GET /cart HTTP/1.1" {status} - 0 740 24 24 "-" "curl"',
    "gin": '[GIN] {time:%Y/%m/%d - %T} | {status} |  24.5ms |  10.0.0.1 | GET      "/cart"',
    "configured": "{time:%FT%T}Z served rc{status}",
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_server_errors_raise_an_alert(name, tmp_path):
    rng, log, config = random.Random(0), tmp_path / "app.log", tmp_path / "isolarm.yaml"
    with log.open("w") as file:
        for second in range(0, 170 * 60, 2):
            status = 503 if second // 60 in OUTAGE_MINUTES and rng.random() < 0.6 else 200
            time = START + timedelta(seconds=second)
            print(LAYOUTS[name].format(time=time, status=status), file=file)
    programs = {"till": {"lines": "... rc{status:int}"}}
    source = {"type": "file", "paths": [str(log)], "programs": programs}
    config.write_text(json.dumps({"timezone": "UTC", "sources": {"app": source}}))
    result = CliRunner().invoke(main, ["replay", "-c", str(config), "--json"])
    assert "1 incident" in result.stderr
    first_alert = result.stdout.splitlines()[0]
    assert "requests failed with 503" in first_alert
    assert "2027-01-02T02:30:00" in first_alert
