"""Installs the wheel with the lowest declared version of each dependency, and smoke-tests it."""

import re
import subprocess
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/config",
    "tests/util/test_jit.py",
    "tests/integration/test_smoke.py",
]


def main() -> None:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = [re.sub(r">=([\w.]+)(,<[\w.]+)?", r"==\1", item) for item in project["dependencies"]]
    with tempfile.TemporaryDirectory() as directory:
        venv.create(directory, with_pip=True)
        python = f"{directory}/bin/python"
        for arguments in (
            ["pip", "install", "--quiet", ROOT, "pytest", *pins],
            ["isolarm", "compile"],
            ["pytest", "--quiet", "-p", "no:cacheprovider", *TESTS],
        ):
            subprocess.run([python, "-m", *arguments], cwd=ROOT, check=True)


if __name__ == "__main__":
    main()
