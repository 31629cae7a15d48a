"""Compares the CPU time of `isolarm replay` with scikit-learn's forest alone on one file."""

import argparse
import resource
import subprocess
import sys
from pathlib import Path

from _markdown import print_header, print_row

PEER_SCRIPT = """
import sys
import numpy as np
from sklearn.ensemble import IsolationForest
rows = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, converters={0: len})[:, 1:]
for start in range(256, len(rows), 256):
    forest = IsolationForest(random_state=0).fit(rows[max(start - 8192, 0) : start])
    forest.score_samples(rows[start : start + 256])
print(len(rows))
"""


def measure_cpu_seconds(*command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    output = subprocess.run(command, capture_output=True, check=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, output


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="holds streams/smd")
    path = min((parser.parse_args().data / "streams/smd").glob("*.csv.gz"))
    replay = Path(sys.executable).with_name("isolarm"), "replay", path, "--json"
    measure_cpu_seconds(*replay)  # compiles the kernels
    own_seconds, _ = measure_cpu_seconds(*replay)
    peer_seconds, rows = measure_cpu_seconds(sys.executable, "-c", PEER_SCRIPT, path)
    print_header("File", "Rows", "isolarm, µs a row", "scikit-learn, µs a row", "Ratio")
    per_row = (f"{1e6 * seconds / int(rows):.0f}" for seconds in (own_seconds, peer_seconds))
    print_row(path.name, f"{int(rows):,}", *per_row, f"{peer_seconds / own_seconds:.1f}")


if __name__ == "__main__":
    main()
