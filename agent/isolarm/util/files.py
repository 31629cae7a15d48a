"""Writes small files that hold secrets."""

import os
from pathlib import Path


def write_private_file(path: Path, text: str) -> None:
    """Replace `path` atomically with a file that only its owner can read."""
    temp_path = path.with_suffix(".new")
    temp_path.unlink(missing_ok=True)
    with os.fdopen(os.open(temp_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file)
    temp_path.replace(path)
