"""Finds the files that `${CREDENTIALS_DIRECTORY}/NAME` refers to, in the service and in a shell."""

import os
from pathlib import Path

VARIABLE = "CREDENTIALS_DIRECTORY"
SYSTEM_DIRECTORY = Path("etc/isolarm")
CREDENTIALS = "credentials"
UNIT_PATH = Path("etc/systemd/system/isolarm.service")
DIRECTORY_ID = "isolarm"
"""The unit loads the whole directory under this ID, and systemd names each file `ID_NAME`."""


def format_directive(name: str | None = None) -> str:
    """Return the unit's line that loads the credential `name`, or by default the directory."""
    path = SYSTEM_DIRECTORY / CREDENTIALS / (name or "")
    return f"LoadCredential={name or DIRECTORY_ID}:/{path}\n"


def resolve_credential(name: str, config_directory: Path) -> Path:
    """Return the path of `name`. Raise ValueError if the installed service would not receive it."""
    if directory := os.environ.get(VARIABLE):
        path, prefixed = Path(directory, name), Path(directory, f"{DIRECTORY_ID}_{name}")
        return prefixed if not os.path.lexists(path) and os.path.lexists(prefixed) else path
    path = config_directory / CREDENTIALS / name
    if os.path.lexists(path) and (unit := _read_unit(config_directory.resolve())):
        # systemd skips symbolic links when it loads a directory.
        is_in_directory = format_directive() in unit and not path.is_symlink()
        if not is_in_directory and f"={name}:" not in unit:
            raise ValueError(
                f"the service's unit does not load the credential {name}: run "
                "`isolarm install-service`, then `systemctl daemon-reload`"
            )
    return path


def _read_unit(config_directory: Path) -> str:
    """Return the text of the unit and its drop-ins, if `config_directory` is the service's."""
    if not config_directory.match(str(SYSTEM_DIRECTORY)):
        return ""
    unit = config_directory.parents[1] / UNIT_PATH
    try:
        paths = unit, *unit.parent.glob(f"{unit.name}.d/*.conf")
        return "".join(path.read_text(errors="replace") for path in paths)
    except OSError:
        return ""
