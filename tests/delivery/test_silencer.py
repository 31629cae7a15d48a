import random

import numpy as np

from isolarm.delivery.settings import StreamMatch
from isolarm.delivery.silencer import Silence, Silencer
from isolarm.state import State

VALUES = ["web-1", "web-12", "db", "a[0]", "a0", "", "x" * 40 + "y"]
PATTERNS = [*VALUES, "*", "web-*", "*-1*", "?b", "[dw]*", "[!w]b", "a[", "*]", "x" * 39 + "*"]


def test_results_equal_those_of_testing_each_silence():
    rng, starts = random.Random(1), np.arange(0.0, 200, 7)
    for _ in range(60):
        silencer, silences = Silencer([], None, State()), []
        for _ in range(12):
            names = rng.sample(["host", "zone"], rng.choice([0, 1, 1, 1, 1, 2]))
            match = StreamMatch(
                source=rng.sample(["app", "a*", "db"], rng.randrange(3)),
                labels={name: rng.sample(PATTERNS, rng.randrange(3)) for name in names},
            )
            silences.append(silencer.add(match, rng.uniform(1, 50), "", rng.uniform(0, 150)))
            source, now = rng.choice(["app", "db"]), rng.uniform(0, 200)
            labels = {name: rng.choice(VALUES) for name in rng.sample(["host", "zone", "x"], 2)}
            matching = [item for item in silences if item.matches_stream(source, labels)]
            periods = [(item.starts_at.timestamp(), item.ends_at.timestamp()) for item in matching]
            expected = [not any(low <= start < high for low, high in periods) for start in starts]
            assert silencer.get_learnable_mask(source, labels, starts).tolist() == expected
            suppression = silencer.find_suppression(source, labels, now)
            assert (suppression is not None) == any(high > now for _, high in periods)


def test_only_candidate_silences_are_tested(monkeypatch):
    silencer, calls = Silencer([], None, State()), []
    for index in range(300):
        host = ("web-{:03}", "web-{:03}*", "*-{:03}*")[index % 3].format(index)
        silencer.add(
            StreamMatch(source="app", labels={"env": "production", "host": host}), 9, "", 0
        )
    monkeypatch.setattr(Silence, "matches_stream", lambda *arguments: calls.append(arguments))
    for index in range(600):
        labels = {"env": "production", "host": f"web-{index:03}"}
        silencer.get_learnable_mask("app", labels, np.zeros(1))
    assert len(calls) == 300


def test_masked_label_silences_only_its_own_stream():
    silencer = Silencer([], None, State())
    silencer.add(StreamMatch(labels={"url": "/a?***"}), 9, "", 0)
    assert silencer.find_suppression("app", {"url": "/a?***"}, 1)
    assert not silencer.find_suppression("app", {"url": "/a?*** #2"}, 1)
