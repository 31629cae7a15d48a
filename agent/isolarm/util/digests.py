"""Keyed digests, which identify secret texts in stored state.

The key is a separate file, so that a copy of the database cannot confirm a guessed password.
A process has one key: random at first, and that of its state directory once it has opened one.
"""

import hashlib
import secrets
from pathlib import Path

from isolarm.util.files import write_private_file

KEY_FILE_NAME = "digest.key"
_KEY_BYTES = 32

_key = secrets.token_bytes(_KEY_BYTES)


def load_key(directory: Path) -> bool:
    """Use the key in `directory`, and return True; or return False if it has no valid one."""
    global _key
    try:
        key = bytes.fromhex((directory / KEY_FILE_NAME).read_text())
    except (FileNotFoundError, ValueError):
        return False
    if len(key) == _KEY_BYTES:
        _key = key
    return key == _key


def save_key(directory: Path) -> None:
    write_private_file(directory / KEY_FILE_NAME, f"{_key.hex()}\n")


def compute_digest(text: str) -> str:
    data = text.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=8, key=_key).hexdigest()


def compute_key_id() -> str:
    """Return a short text that distinguishes the current key from others."""
    return compute_digest("")[:6]
