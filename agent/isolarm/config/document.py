"""Parses the YAML config into built-in types, recording the line number of every key.

It imports no plugin, so commands that only need to locate the daemon start quickly.
"""

import os
import re
from pathlib import Path
from typing import Any, Self

import yaml

from isolarm.config import credentials
from isolarm.config.credentials import CREDENTIALS, SYSTEM_DIRECTORY

Location = tuple[str | int, ...]

MAX_NODES = 200_000
MAX_DEPTH = 50

_VARIABLE = re.compile(r"\$(\$?)\{(\w+)(?::-([^}]*))?\}")
_CREDENTIAL = re.compile(rf"\$\{{{credentials.VARIABLE}\}}/([^/$]+)")
_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?")
_KEYWORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_NO_BREAK_SPACE = re.compile(r"^[ -]*([\w-]+:)? *\xa0", re.MULTILINE)
_UNQUOTED_HASH = re.compile(r" +#\S")
_URL = re.compile(r"(https?://)[^\s/]+/[^\s']*[^\s':]")
_SYNTAX_HINTS = {
    r"'\\t'": "indent with spaces, not tabs",
    "'`'": "remove the code fence",
    "alias": "put a value that starts with * in quotes",
    "but got '{'": "inside [] or {}, put a value that holds ${...} in quotes",
    "unknown escape": "put a value that holds a backslash in single quotes",
    "another document": "remove this ---",
    "block end|mapping values": "check the indentation, and put a value that holds ': ' in quotes",
}
"""Hints by a regex on the parser's error. The source line is not quoted: it may hold a secret."""


class ConfigError(Exception):
    """All errors in a config, one per line."""


class _Decimal(float):
    """A float whose `str` is its source text, so that a string option keeps 1.10 as "1.10"."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = str(text)
        return number

    def __str__(self) -> str:
        return self.text


class Document:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.directory = path.absolute().parent
        self.errors: dict[Location, list[tuple[int, str]]] = {}
        self._lines: dict[Location, int] = {}
        self._node_count = 0
        # Outside systemd, default to the directory from which the unit loads its credentials.
        self._variables = {credentials.VARIABLE: str(self.directory / CREDENTIALS), **os.environ}
        self.text = _read_file(path)
        self.data: dict[str, Any] = self._convert(_parse_yaml(path, self.text), ())

    @property
    def state_dir(self) -> Path:
        configured = self.data.get("state_dir") or os.environ.get("STATE_DIRECTORY")
        # A shell has no STATE_DIRECTORY, yet commands must find the system service's state.
        if not configured and self.directory.resolve().match(str(SYSTEM_DIRECTORY)):
            return self.directory.resolve().parents[1] / "var/lib/isolarm"
        return self.resolve_path(configured or "state")

    def resolve_path(self, path: object) -> Path:
        return self.directory / os.path.expanduser(str(path))  # noqa: PTH111 (pathlib may raise)

    def add_error(self, location: Location, message: str, line: int | None = None) -> None:
        ancestor = location
        while ancestor and ancestor not in self._lines:
            ancestor = ancestor[:-1]
        self.errors.setdefault(location, []).append((line or self._lines.get(ancestor, 1), message))

    def raise_errors(self) -> None:
        """Raise ConfigError with all recorded errors, sorted by line, if there are any."""
        report = sorted(
            (line, ".".join(map(str, location)), message)
            for location, errors in self.errors.items()
            for line, message in errors
        )
        if report:
            lines = (f"{self.path}:{line}: {key}: {message}" for line, key, message in report)
            # A misplaced webhook URL is still a secret, and this message may be sent to a chat.
            raise ConfigError(_URL.sub(r"\1***", "\n".join(lines)))

    def _convert(self, node: yaml.Node, location: Location) -> Any:
        self._node_count += 1
        if self._node_count > MAX_NODES or len(location) > MAX_DEPTH:
            raise ConfigError(f"{self.path}: over {MAX_NODES:,} values or {MAX_DEPTH} levels")
        self._lines.setdefault(location, node.start_mark.line + 1)
        if node.tag.startswith("!"):
            hint = "write ${NAME} for a variable, or {file: PATH} for a secret"
            self.add_error(location, f"the tag {node.tag} is not known; {hint}")
        if isinstance(node, yaml.MappingNode):
            return self._convert_mapping(node, location)
        if isinstance(node, yaml.ScalarNode):
            return self._convert_scalar(node, location)
        return [self._convert(item, (*location, index)) for index, item in enumerate(node.value)]

    def _convert_mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        explicit: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = str(key_node.value), key_node.start_mark.line + 1
            key_location = (*location, key)
            if key == "<<":
                bases = self._convert(value_node, key_location)
                for base in bases if isinstance(bases, list) else [bases]:
                    if isinstance(base, dict):
                        merged = base | merged
                    else:
                        self.add_error(key_location, "can only merge a mapping")
            elif key in explicit:
                first_line = self._lines[key_location]
                self.add_error(key_location, f"duplicate key, first on line {first_line}", line)
            else:
                self._lines[key_location] = line
                explicit[key] = self._convert(value_node, key_location)
        return merged | explicit

    def _convert_scalar(self, node: yaml.ScalarNode, location: Location) -> Any:
        # YAML 1.1 would parse 22:00 as 1320 and "no" as False; such values stay strings here.
        text: str = node.value
        if node.style is None:
            end: Any = node.end_mark
            if not text and location[1:] and _UNQUOTED_HASH.match(end.buffer, end.pointer):
                self.add_error(location, "# starts a comment: put the value in quotes")
            if text.startswith(("\u201c", "\u2018", "\u201e")):
                self.add_error(location, "use straight quotes, not curly ones")
            if text.lower() in _KEYWORDS:
                return _KEYWORDS[text.lower()]
            if _NUMBER.fullmatch(text):
                return int(text) if text.lstrip("-").isdigit() else _Decimal(text)

        if reference := _CREDENTIAL.fullmatch(text):
            try:
                return str(credentials.resolve_credential(reference[1], self.directory))
            except ValueError as error:
                self.add_error(location, str(error))

        def expand_variable(match: re.Match[str]) -> str:
            escaped, name, default = match.groups()
            if escaped:
                return match[0][1:]
            if name not in self._variables and default is None:
                self.add_error(location, f"the environment variable {name} is not set")
            return self._variables.get(name) or default or ""

        return _VARIABLE.sub(expand_variable, text)


def _read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        hint = "name the config with -c, or write one with `isolarm init`"
        raise ConfigError(f"{path} does not exist: {hint}") from None
    except PermissionError:
        raise ConfigError(f"you may not read {path}: use sudo, or join its group") from None
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None


def _parse_yaml(path: Path, content: bytes) -> yaml.MappingNode:
    try:
        loader = yaml.SafeLoader(content)
        if match := _NO_BREAK_SPACE.search(loader.buffer):
            line = loader.buffer.count("\n", 0, match.end()) + 1
            raise ConfigError(f"{path}:{line}: a no-break space: replace it with an ordinary one")
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{error.context} {error.problem}"
        hint = next((text for key, text in _SYNTAX_HINTS.items() if re.search(key, problem)), None)
        raise ConfigError(f"{path}:{line}: not valid YAML: {hint or error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{path}: {error.reason}; save the file as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path}: nested deeper than {MAX_DEPTH} levels") from None
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path}:1: expected keys such as sources and sinks")
    return root
