import os
import shutil

import pytest


def require_program(program):
    """Return the path of `program`. If it is missing, skip the test, or fail it in CI."""
    path = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return path
