import json
import os
import subprocess
import sys
from pathlib import Path

from support.engine import make_spike_table


def test_wheel_runs_outside_checkout(tmp_path):
    site = tmp_path / "site"
    install = ["install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    source = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-m", "pip", *install, "--target", site, source], check=True)
    (tmp_path / "app.csv").write_text("".join(make_spike_table(spikes=[700])))

    def run_command(*command):
        env = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    script = "import isolarm, isolarm_plugins; print(isolarm.__file__, isolarm_plugins.__file__)"
    assert all(
        path.startswith(str(site)) for path in run_command(sys.executable, "-c", script).split()
    )
    first_alert = run_command(site / "bin/isolarm", "replay", "app.csv", "--json").splitlines()[0]
    assert json.loads(first_alert)["causes"][0]["metric"] == "latency_ms"
