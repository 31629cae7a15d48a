"""Predicts from file modes which paths the service cannot read, before its user exists."""

import grp
import stat
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

_PRIVATE_TMP_DIRECTORIES = (Path("/tmp"), Path("/var/tmp"))
"""The unit's PrivateTmp setting mounts empty directories over these."""
_LOG_GROUPS = ("adm", "systemd-journal")
_LOCATE_PACKAGES_SCRIPT = """
import importlib.util, os, sys
specs = [importlib.util.find_spec(name) for name in sys.argv[1:]]
print(*(os.path.dirname(spec.origin) if spec else "" for spec in specs), sep="\\n")
"""
_PACKAGES = ("isolarm", "isolarm_plugins", "numba", "numpy", "pydantic", "encodings")


def find_install_access_errors() -> list[str]:
    """Return the reasons why the service could not run this interpreter and its packages."""
    command = [sys.executable, "-I", "-c", _LOCATE_PACKAGES_SCRIPT, *_PACKAGES]
    directories = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    if not (directories and all(directories) and Path(__file__).is_relative_to(directories[0])):
        return [f"{sys.executable} finds this install only through your environment or home"]
    source_files = [file for directory in directories[:2] for file in Path(directory).rglob("*.py")]
    return find_access_errors([Path(sys.executable), *map(Path, directories), *source_files])


def find_access_errors(paths: Iterable[Path]) -> list[str]:
    """Describe the first inaccessible component of each of `paths`, once per component."""
    errors: dict[Path, str] = {}
    for path in paths:
        for component in _walk_components(path):
            if component in _PRIVATE_TMP_DIRECTORIES:
                reason = "is hidden from the service"
            elif not _is_accessible(component, (), needs_read=component == path.resolve()):
                reason = "is closed to other users"
            else:
                continue
            errors.setdefault(component, f"{component} {reason}, and leads to {path}")
            break
    return list(errors.values())


def is_log_readable(root: Path, path: Path) -> bool:
    """Return whether the service can read `path`, ignoring `root` and its parent directories."""
    group_ids = [group.gr_gid for group in grp.getgrall() if group.gr_name in _LOG_GROUPS]
    return all(
        _is_accessible(component, group_ids, needs_read=component == path.resolve())
        for component in _walk_components(path)
        if not root.resolve().is_relative_to(component)
    )


def _walk_components(path: Path) -> Iterator[Path]:
    """Yield every directory and file that path resolution visits, following symbolic links."""
    current = Path("/")
    for part in path.absolute().parts[1:]:
        current /= part
        if current.is_symlink():
            yield from _walk_components(current.parent / current.readlink())
        current = current.resolve()
        yield current


def _is_accessible(path: Path, group_ids: Collection[int], *, needs_read: bool) -> bool:
    """Check the mode of `path` for a user who is in `group_ids` and is not its owner."""
    status = path.stat()
    granted = status.st_mode >> 3 if status.st_gid in group_ids else status.st_mode
    required = stat.S_IROTH if needs_read else 0
    if stat.S_ISDIR(status.st_mode):
        required |= stat.S_IXOTH
    return granted & required == required
