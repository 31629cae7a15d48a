"""Pins the schema of the current format: every declared key, stored field and message field.

After adding the conversion for a change, run this file with ISOLARM_UPDATE_SCHEMA=1.
"""

import os
import re
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from isolarm.cluster.agent import Agent
from isolarm.cluster.broker import Subjects
from isolarm.cluster.checkpoint import Manifest
from isolarm.cluster.messages import NotifierMessage, PartitionMessage
from isolarm.cluster.notifier import Notifier
from isolarm.cluster.partition import Partition
from isolarm.cluster.wire import MessageEnvelope, decode_message
from isolarm.config.loading import load_config
from isolarm.daemon.state import DaemonState
from isolarm.state import Changes, Record, State, Table
from isolarm.state.scopes import SEPARATOR, merge_changes
from isolarm.store.incidents import INCIDENT_COLUMNS, Incident
from isolarm.store.migrations import migrate_rows
from support.engine import START
from support.stored_state import allocate_ports, extract_fixture

SCHEMA_PATH = Path(__file__).with_name("schema.txt")


def describe_type(info, definitions):
    """Return a description of the type `info`, and add its structs to `definitions`."""

    def describe_all(infos):
        return [describe_type(item, definitions) for item in infos]

    match info:
        case inspect.StructType() | inspect.NamedTupleType() | inspect.DataclassType():
            is_array = getattr(info, "array_like", isinstance(info, inspect.NamedTupleType))
            header = f"{info.cls.__name__} as {'array' if is_array else 'map'}"
            if tag := getattr(info, "tag", None):
                header += f", tagged {tag}"
            fields = [
                f"    {field.encode_name}: {describe_type(field.type, definitions)}"
                for field in info.fields
            ]
            definitions.add("\n".join([header, *fields]))
            return info.cls.__name__
        case inspect.UnionType():
            return " | ".join(sorted(describe_all(info.types)))
        case inspect.TupleType():
            return f"({', '.join(describe_all(info.item_types))})"
        case inspect.CollectionType():
            return f"[{describe_type(info.item_type, definitions)}]"
        case inspect.DictType():
            return "{" + ": ".join(describe_all([info.key_type, info.value_type])) + "}"
        case inspect.LiteralType():
            return " | ".join(map(repr, info.values))
        case inspect.EnumType():
            return " | ".join(repr(member.value) for member in info.cls)
        case inspect.CustomType():
            return "ndarray"
    return type(info).__name__.removesuffix("Type").lower()


def restore_checkpoint(messages, role):
    """Return the migrated state of `role`, from the fixture's dump of the checkpoint bucket."""
    prefix = f"$KV.isolarm_checkpoints.{role}"
    layers = []
    for layer in msgspec.json.decode(messages[prefix], type=Manifest).layers:
        keys = sorted(key for key in messages if key.startswith(f"{prefix}.{layer.name}."))
        layers.append(decode_message(b"".join(map(messages.get, keys)), Changes))
    stored = merge_changes(layers)
    return State(merge_changes([stored, migrate_rows(stored.to_rows())]).to_rows())


def load_fixtures(directory, monkeypatch):
    """Construct a daemon, an agent, a notifier and the partitions from the format 1 fixtures."""
    for name, value in (allocate_ports() | {"NATS_ADDRESS": "127.0.0.1:1"}).items():
        monkeypatch.setenv(name, value)  # no socket is opened
    extract_fixture("daemon", directory / "daemon")
    extract_fixture("cluster", directory)
    for name, state_class in (("daemon", DaemonState), ("agent", Agent)):
        config = load_config(directory / name / "isolarm.yaml")
        windows_path = directory / "windows.csv" if name == "daemon" else None
        state_class(config, windows_path, START).close(START)
    config = load_config(directory / "worker/isolarm.yaml")
    messages = dict(msgspec.msgpack.decode((directory / "messages.msgpack").read_bytes()))
    for index in range(config.cluster.partitions):
        state = restore_checkpoint(messages, f"partition-{index}")
        Partition(index, config, Subjects(config.cluster), state)
    state = restore_checkpoint(messages, "notifier")
    Notifier(config, directory / "notifier", state, START).database.close()


@pytest.fixture(scope="module")
def declarations(tmp_path_factory):
    """The scope, key and type of each record and table that loading the fixtures declares."""
    declared = []
    init_record, init_table = Record.__init__, Table.__init__

    def declare_record(record, state, key, value_type, default):
        declared.append((state, key, value_type))
        init_record(record, state, key, value_type, default)

    def declare_table(table, state, key_type, value_type, **options):
        declared.append((state, "*", dict[key_type, value_type]))
        init_table(table, state, key_type, value_type, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Record, "__init__", declare_record)
        monkeypatch.setattr(Table, "__init__", declare_table)
        load_fixtures(tmp_path_factory.mktemp("fixtures"), monkeypatch)
    return declared


def list_unloaded_keys(state):
    keys = [state.scope + key for key in state.unloaded]
    for name in state.list_children():
        keys += list_unloaded_keys(state.get_child(name))
    return keys


def test_every_format1_row_is_loaded(declarations):
    """Unlike `State.check_all_loaded`, this includes the scopes that have no schema."""
    roots = {state for state, _, _ in declarations if not state.scope}
    assert len(roots) == 5
    assert [key for root in roots for key in list_unloaded_keys(root)] == []


def test_schema_is_unchanged(declarations):
    types = {
        "checkpoint manifest": Manifest,
        "message envelope": MessageEnvelope,
        "message to a partition": PartitionMessage,
        "message to the notifier": NotifierMessage,
        "incidents.body": Incident,
    }
    entries = set(types.items())
    for state, key, value_type in declarations:
        scope = re.sub(
            r"\b(sources|sinks|feeds)/[^/]+", r"\1/*", state.scope.replace(SEPARATOR, "/")
        )
        entries.add((f"/{scope}{key}", value_type))
    definitions = set()
    lines = {
        f"{name}: {describe_type(inspect.type_info(value_type), definitions)}"
        for name, value_type in entries
    }
    lines.add(f"incidents: {' '.join(INCIDENT_COLUMNS.split())}")
    schema = "\n".join([*sorted(lines), "", *sorted(definitions), ""])
    if os.environ.get("ISOLARM_UPDATE_SCHEMA"):
        SCHEMA_PATH.write_text(schema)
    assert schema == SCHEMA_PATH.read_text()
