import random

import msgspec
import numpy as np
import pytest

from isolarm.api import Floats, Labels
from isolarm.state import Record, SavedArray, SavedDict, State, Table
from isolarm.state.scopes import SchemaError


class Position(msgspec.Struct, array_like=True):
    offset: int
    line: int = 0


class Cursor(msgspec.Struct):
    path: str
    positions: list[Position] = []


def reload_state(state):
    return State(state.get_changes().to_rows())


@pytest.mark.parametrize(
    ("stored", "value_type", "message"),
    [
        ({"path": "a"}, Cursor, "missing field `positions`"),
        ({"positions": []}, Cursor, "missing required field `path`"),
        ({"path": "a", "positions": [], "size": 1}, Cursor, "unknown field `size`"),
        ({"path": "a", "positions": [[1]]}, Cursor, r"1 fields, expected 2 - at `\$.positions\[0]"),
        ({"path": "a", "positions": [[1, 2, 3]]}, Cursor, "3 fields, expected 2"),
        ("1", int, "Expected `int`, got `str`"),
        ([1.0], Floats, "got `list`"),
        (np.arange(2), Floats, "Expected dtype `float64`, got `int64`"),
    ],
)
def test_schema_mismatch_names_key_and_field(stored, value_type, message):
    state = State()
    state.get_child("source").set_value("cursor", stored)
    with pytest.raises(SchemaError, match=f"'source/cursor': .*{message}"):
        Record(reload_state(state).get_child("source"), "cursor", value_type, None)


def test_undeclared_key_is_an_error():
    state = State()
    Record(state.get_child("source"), "old name", int, 0).save(5)
    state = reload_state(state)
    Record(state.get_child("source"), "new name", int, 0)
    with pytest.raises(SchemaError, match="'source/old name': unknown key"):
        state.check_all_loaded()
    assert Record(state.get_child("source"), "old name", int, 0).value == 5
    state.check_all_loaded()


def test_values_are_encoded_at_the_transaction():
    state, counts = State(), [1]
    mutated = Record(state, "mutated", Cursor, Cursor("a"))
    mutated.mark_changed()
    Record(state, "lazy", int, 0).save_lazily(lambda: sum(counts))
    mutated.value.path = "b"
    counts.append(2)
    state = reload_state(state)
    assert Record(state, "mutated", Cursor, None).value == Cursor("b")
    assert Record(state, "lazy", int, 0).value == 3


@pytest.mark.parametrize("seed", range(5))
def test_saved_dict_stores_every_mutation(seed):
    state, rng = State(), random.Random(seed)
    values = SavedDict(state, Labels, float)
    mutations = [
        lambda key, value: values.__setitem__(key, value),
        lambda key, value: values.setdefault(key, value),
        lambda key, value: values.update({key: value}),
        lambda key, value: values.pop(key, None),
        lambda key, value: values and values.popitem(),
        lambda key, value: value < 10 and values.clear(),
    ]
    for _ in range(100):
        rng.choice(mutations)((("host", rng.choice('ab"é')),), rng.randrange(100))
        assert SavedDict(reload_state(state), Labels, float) == values


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("shape", [(0, 2), (1,), (128, 3), (7, 2)])
def test_array_round_trip(shape, compress):
    state, array = State(), np.random.default_rng(0).normal(size=shape)
    Table(state, int, Floats, compress=compress).save(3, array)
    assert np.array_equal(Table(reload_state(state), int, Floats).load()[3], array)


def test_saved_array_writes_only_changed_blocks():
    state = State()
    array = SavedArray(state, np.zeros(2))
    array.reserve(300)
    array.save()
    state.mark_committed()
    array.rows[200] = 1
    array.save()
    assert list(state.get_changes().values) == [("", "1")]
    assert np.array_equal(SavedArray(reload_state(state), np.zeros(2)).rows, array.rows[:256])
