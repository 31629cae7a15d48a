import pytest
from pydantic import ValidationError

from isolarm.api import Options
from isolarm.registry import Registry


class Recipients(Options):
    names: list[str] = []
    ports: tuple[int, ...] | None = None
    tags: frozenset[str] = frozenset()


def test_collection_option_accepts_single_value():
    options = Recipients.model_validate({"names": "ops", "ports": 80, "tags": "a"})
    assert (options.names, options.ports, options.tags) == (["ops"], (80,), {"a"})
    with pytest.raises(ValidationError, match="should be a list"):
        Recipients.model_validate({"names": "ops, dev"})
    with pytest.raises(ValidationError, match="should be a whole number"):
        Recipients.model_validate({"ports": "http"})


_MODULE = """
from isolarm.api import Sink

class First(Sink):
    def send(self, notification): ...

class Second(First): ...

def create_sink(): ...
"""
_ENTRY_POINTS = "[isolarm]\npager = two_sinks:First\nfactory = two_sinks:create_sink\n"


def test_entry_point_may_name_a_class(tmp_path, monkeypatch):
    (tmp_path / "two_sinks.py").write_text(_MODULE)
    metadata = tmp_path / "two_sinks-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: two_sinks\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(_ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    registry = Registry()
    assert registry.load("sink", "pager").__name__ == "First"
    with pytest.raises(ValueError, match=r"create_sink failed to load.*expected a module"):
        registry.load("sink", "factory")
